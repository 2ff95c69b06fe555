"""The kernels that score the FM and FFM, and step them by AdaGrad, SGD or FTRL."""
