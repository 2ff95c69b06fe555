"""Several kinds of model, trained and measured on the same rows."""
