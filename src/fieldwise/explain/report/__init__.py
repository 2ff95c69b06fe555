"""One HTML page of a model's metrics and plots."""
