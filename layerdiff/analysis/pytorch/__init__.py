"""PyTorch as the reference: which of its tensors is which in the ONNX model, and why an export differs."""
