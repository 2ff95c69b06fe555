"""PyTorch only: layers, and one short module for each network. `architecture` alone needs no PyTorch."""
