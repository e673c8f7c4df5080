"""Loading, marking, cutting and retyping ONNX graphs, with graphsurgeon. Runs nothing."""
