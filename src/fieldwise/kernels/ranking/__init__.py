"""The kernels that train a ranker and pick its lists."""
