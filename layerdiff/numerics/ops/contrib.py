"""Kernels."""

from layerdiff.numerics.ops.base import Kernel

KERNELS: dict[tuple[str, str], Kernel] = {}
