"""Float64 operators that also know their conditioning.

They are independent of every runtime under test. Only operators whose conditioning matters, or that
`onnx.reference` computes slowly, are here.
"""

from layerdiff.numerics.ops import norms, pointwise, products, recurrent, reductions
from layerdiff.numerics.ops.base import Kernel

KERNELS: dict[str, Kernel] = (
    pointwise.KERNELS | products.KERNELS | reductions.KERNELS | norms.KERNELS | recurrent.KERNELS
)
