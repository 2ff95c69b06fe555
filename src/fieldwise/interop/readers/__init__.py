"""Readers of the model files of libFM, LIBFFM and xLearn."""
