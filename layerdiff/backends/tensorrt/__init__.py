"""TensorRT or TensorRT-RTX, whichever is installed."""
