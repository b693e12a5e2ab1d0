"""Import of other programs' checkpoints, and export to ONNX."""
