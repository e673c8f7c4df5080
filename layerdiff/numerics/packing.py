"""Weights that ONNX Runtime's operators hold as packed codes, laid out as each operator's definition says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerdiff.numerics.formats import Array, is_float
from layerdiff.numerics.quantize import Grid

PACKABLE_BITS = (2, 4, 8)
Attributes = Mapping[str, Any]
# The sixteen levels of bitsandbytes, by its `quant_type`. Those of NF4 are quantiles of a normal distribution.
_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
_NF4_NEGATIVE = [-1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004]
_NF4_POSITIVE = [0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1]
_LEVELS = {0: ("fp4", np.concatenate([_FP4, -_FP4])), 1: ("nf4", np.array([*_NF4_NEGATIVE, 0, *_NF4_POSITIVE]))}


@dataclass(frozen=True)
class Stored:
    """Codes in the shape of the weights, and the grid that restores them."""

    codes: Array
    grid: Grid

    @property
    def values(self) -> Array:
        return self.grid.restore(self.codes)


def unpacked(packed: Array, bits: int) -> Array:
    """The codes along the last axis. The first of each byte is in its low bits."""
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return codes.reshape(*packed.shape[:-1], -1)


def _padded(operands: Sequence[Any], count: int) -> list[Any]:
    return [*operands, *[None] * count][:count]


class NBits:
    """MatMulNBits. `codes` are (column, term), `scales` and `zeros` (column, block), and `blocks` has each term's."""

    def __init__(self, operands: Sequence[Any], attributes: Attributes) -> None:
        packed, scales, zeros, groups = _padded(operands, 4)
        columns, terms, self.bits = attributes["N"], attributes["K"], attributes.get("bits", 4)
        self.scales = scales.reshape(columns, -1).astype(np.float64)
        if zeros is None:
            zeros = np.full(self.scales.shape, 2.0 ** (self.bits - 1))
        elif not is_float(zeros):
            zeros = unpacked(zeros.reshape(columns, -1), self.bits)[:, : self.scales.shape[1]]
        self.zeros = zeros.reshape(self.scales.shape).astype(np.float64)
        self.blocks = np.arange(terms) // attributes["block_size"] if groups is None else groups[:terms]
        self.codes = unpacked(packed.reshape(columns, -1), self.bits)[:, :terms]

    def stored(self) -> Stored:
        """As the second factor of a MatMul."""
        scales, zeros = (each.T[self.blocks] for each in (self.scales, self.zeros))
        return Stored(self.codes.T, _unsigned(scales, zeros, self.bits))


def _unsigned(scales: Array, zeros: Array, bits: int) -> Grid:
    return Grid(scales, zeros, np.dtype(np.uint8), (0, 2**bits - 1), f"uint{bits}")


def bnb4(operands: Sequence[Any], attributes: Attributes) -> Stored:
    """MatMulBnb4, as the second factor of a MatMul. Its blocks run on from one column into the next."""
    packed, largest = operands[:2]
    label, levels = _LEVELS[attributes["quant_type"]]
    shape = attributes["N"], attributes["K"]
    halves = np.stack([packed >> 4, packed & 15], -1).reshape(-1)
    flat = levels[halves], np.repeat(largest.astype(np.float64), attributes["block_size"])
    codes, scales = (each[: shape[0] * shape[1]].reshape(shape) for each in flat)
    if attributes.get("transB", 1):
        codes, scales = codes.T, scales.T
    return Stored(codes, Grid(scales, np.zeros(()), codes.dtype, (-1, 1), label))


def gathered(operands: Sequence[Any], attributes: Attributes) -> Stored:
    """GatherBlockQuantized's table, or any rows of it. Codes that come in bytes are packed along the last axis."""
    codes, scales, zeros = _padded(operands, 3)
    bits, axis = attributes.get("bits", 4), attributes.get("quantize_axis", 1) % codes.ndim
    in_bytes = codes.dtype == np.uint8
    if in_bytes:
        codes, zeros = unpacked(codes, bits), None if zeros is None else unpacked(zeros, bits)[..., : scales.shape[-1]]
    blocks = np.arange(codes.shape[axis]) // attributes.get("block_size", 128)
    scale = np.take(scales.astype(np.float64), blocks, axis)
    zero = np.array(2.0 ** (bits - 1) * in_bytes) if zeros is None else np.take(zeros.astype(np.float64), blocks, axis)
    return Stored(codes, _unsigned(scale, zero, bits) if in_bytes else Grid(scale, zero, codes.dtype))
