"""Models in from other tools, and out to ONNX, Parquet and text."""
