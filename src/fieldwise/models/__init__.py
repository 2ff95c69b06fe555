"""Fitted parameters, how they score rows, and the model file."""
