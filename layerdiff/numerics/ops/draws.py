"""What the random operators give once their noise is fixed. `graph/draws.py` spells out the same in ONNX.

Each node has a pool of numbers, which is repeated to fill its result.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import Call, Computed

POOL = 16381  # numbers; a prime, so that no two rows of a tensor begin at the same place in it
DEFAULT_RATIO = 0.5  # of Dropout


def pool_of(op: str, attributes: Mapping[str, Any], seed: int, key: str) -> Array:
    """In FP32. `key` tells the nodes of one model apart."""
    random = np.random.default_rng([seed, zlib.crc32(key.encode())])
    if op.startswith("RandomNormal"):
        values = attributes.get("mean", 0.0) + attributes.get("scale", 1.0) * random.standard_normal(POOL)
    elif op == "Multinomial":  # the largest of the logits, each plus such a number, is a fair draw
        values = random.gumbel(size=POOL)
    else:
        low, high = attributes.get("low", 0.0), attributes.get("high", 1.0)
        values = low + (high - low) * (random.permutation(POOL) + 0.5) / POOL  # neither end, where a Log would fail
    return values.astype(np.float32)


def draw(call: Call, pool: Array, dtype: np.dtype[Any] | None) -> Computed:
    """`dtype` is the one that the node asks for."""

    def noise(shape: Sequence[int]) -> Array:
        return np.resize(pool, shape).astype(np.float64)

    x = call.optional(0)
    if call.op == "Multinomial":
        scores = x[:, None] + noise((len(x), call.get("sample_size", 1), x.shape[1]))
        return Computed([scores.argmax(2).astype(dtype or np.int32)])
    if call.op == "Bernoulli":
        return Computed([np.asarray(noise(x.shape) < x, dtype if dtype and dtype.kind in "biu" else np.float64)])
    if call.op == "Dropout":
        ratio = float(DEFAULT_RATIO if call.optional(1) is None else call.inputs[1].item()) * call.inputs[2].item()
        kept = np.asarray(noise(x.shape) >= ratio)
        y = np.asarray(x * kept / (1 - ratio))
        return Computed([y, kept][: call.outputs], lambda: 2 * np.abs(y))
    y = noise(call.get("shape", ()) if x is None else x.shape)
    return Computed([y], lambda: np.abs(y))
