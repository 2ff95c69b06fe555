"""What is done with a model between training and serving: compare it with the last, calibrate it, make it small."""
