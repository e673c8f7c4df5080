"""Patterns on a 16x16 tensor that some version of ONNX Runtime optimizes wrongly. Their nodes start with `bad`."""

import numpy as np
from onnx import TensorProto


def norm(b, x):
    """The means lose their axis, so they broadcast along the other one: no layer norm, but fused as one."""
    centred = b("Sub", x, b("ReduceMean", x, [-1], keepdims=0, name="bad_mean"), name="bad_sub")
    variance = b("ReduceMean", b("Pow", centred, 2.0, name="bad_pow"), [-1], keepdims=0, name="bad_var")
    unit = b("Div", centred, b("Sqrt", b("Add", variance, 1e-5, name="bad_eps"), name="bad_sqrt"), name="bad_div")
    return b("Add", b("Mul", unit, b.normal(16, scale=0.1, mean=1), name="bad_gain"), b.normal(16), name="bad_shift")


def matvec(b, x):
    vector = b("ReduceMax", x, [1], keepdims=0)
    return b("Add", x, b("MatMul", b("Transpose", x, perm=[1, 0], name="bad_transpose"), vector, name="bad_matvec"))


def idle_cast(b, x):
    """Does not load."""
    same = b("Cast", x, to=TensorProto.FLOAT, name="bad_cast")
    return b("Mul", same, b("Div", 1.0, 1.0, name="bad_div"), name="bad_mul")


def idle_transpose(b, x):
    same = b("Transpose", x, perm=[0, 1], name="bad_transpose")
    product = b("MatMul", same, b.normal(16, 16, scale=0.25), name="bad_matmul")
    return b("Tanh", b("Add", product, b.normal(16), name="bad_add"))


def zero_pad(b, x):
    negative = b("Reshape", b("Sub", b("Tanh", x), 2.0), [1, 1, 16, 16])
    padded = b("Pad", negative, np.array([0, 0, 1, 1, 0, 0, 1, 1]), name="bad_pad")
    # 1.19.2 fuses only into a pool that has `pads`, as exporters write it.
    return b("Reshape", b("MaxPool", padded, kernel_shape=[3, 3], pads=[0] * 4, name="bad_pool"), [16, 16])


PATTERNS = (norm, matvec, idle_cast, idle_transpose, zero_pad)
