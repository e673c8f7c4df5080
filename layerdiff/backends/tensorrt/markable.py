"""The types of the tensors that TensorRT can return."""

RETURNABLE = ("float32", "float16", "bfloat16", "int32", "int64", "bool")
RETURNABLE_EVERYWHERE = ("float32", "float16", "int32")  # older versions and their tools too
# TensorRT 10 and RTX return these. Version 8 returns INT64 as INT32, and fails to build with some bool outputs.
RETURNABLE_MOSTLY = ("int64", "bool")
