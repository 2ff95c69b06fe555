"""One coder for each column kind."""
