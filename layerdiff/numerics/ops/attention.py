"""Kernels."""

from layerdiff.numerics.ops.base import Kernel

KERNELS: dict[str, Kernel] = {}
