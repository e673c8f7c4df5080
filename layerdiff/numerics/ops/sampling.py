"""The operators that read between pixels."""

from layerdiff.numerics.ops.base import Kernel
from layerdiff.numerics.ops.deformable import deformable_conv
from layerdiff.numerics.ops.grid_sample import grid_sample
from layerdiff.numerics.ops.resize import resize
from layerdiff.numerics.ops.roi_align import roi_align

KERNELS: dict[str, Kernel] = {
    "Resize": resize,
    "Upsample": resize,
    "GridSample": grid_sample,
    "RoiAlign": roi_align,
    "DeformConv": deformable_conv,
}
