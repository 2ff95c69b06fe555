"""Files and frames, read as batches of columns."""
