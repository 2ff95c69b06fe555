"""One package for each way of fitting parameters."""
