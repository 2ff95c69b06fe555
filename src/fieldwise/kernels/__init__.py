"""Numba kernels: arrays in, arrays out. Callers check indices; kernels do not."""
