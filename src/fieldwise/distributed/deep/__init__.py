"""The PyTorch models on workers that add up their gradients at every step."""
