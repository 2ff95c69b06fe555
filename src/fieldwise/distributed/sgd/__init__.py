"""The linear model, the FM and the FFM on workers that each train a copy, and merge them after every round."""
