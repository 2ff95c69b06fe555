"""Training of the PyTorch models. docs/internals/networks.md states the objective."""
