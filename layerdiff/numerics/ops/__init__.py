"""Float64 operators that also know their conditioning.

They are independent of every runtime under test. An operator that only moves values, and that `onnx.reference`
computes quickly, needs none.
"""

from layerdiff.numerics.ops import (
    attention,
    contrib,
    indexing,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    sampling,
    signal,
)
from layerdiff.numerics.ops.base import Kernel

_FAMILIES = (pointwise, products, reductions, norms, recurrent, sampling, signal, indexing, attention)
KERNELS: dict[str, Kernel] = {op: kernel for family in _FAMILIES for op, kernel in family.KERNELS.items()}
ANY_TYPE = frozenset(indexing.KERNELS)  # the other kernels are for a first operand that is a float
CONTRIB: dict[tuple[str, str], Kernel] = contrib.KERNELS  # ONNX Runtime's own operators, by domain and name
