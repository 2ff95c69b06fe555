"""A model as an ONNX graph: raw columns in, the prediction out."""
