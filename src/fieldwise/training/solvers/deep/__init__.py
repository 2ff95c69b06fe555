"""Training of the PyTorch models. docs/deep.md states the objective."""
