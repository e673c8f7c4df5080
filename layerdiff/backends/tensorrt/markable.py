"""The types of the tensors that TensorRT can return."""

RETURNABLE = ("float32", "float16", "bfloat16", "int32", "int64", "bool")
RETURNABLE_EVERYWHERE = ("float32", "float16", "int32")  # older versions and their tools too
