"""AdaGrad, SGD and FTRL for the linear model, the FM and the FFM."""
