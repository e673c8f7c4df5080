"""Loading, marking, cutting and retyping ONNX graphs. Runs nothing."""
