"""Training and scoring on Ray."""
