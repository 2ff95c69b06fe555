"""The choice of whatever the user left open, by short trials on the training rows."""
