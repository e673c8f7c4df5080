"""Products of unsigned and signed bytes on x86 without VNNI, which adds each two in 16 bits and clamps that."""

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import Call
from layerdiff.numerics.ops.windows import Windows

_LOW, _HIGH = -(2**15), 2**15 - 1
_LARGEST_CODE = 255


def lost_in_matmul(unsigned: Array, signed: Array) -> Array:
    """What the clamping adds to each sum of `unsigned @ signed`. Zero points play no part in it."""
    if signed.ndim > 2:
        batch = np.broadcast_shapes(unsigned.shape[:-2], signed.shape[:-2])
        first, second = (np.broadcast_to(each, batch + each.shape[-2:]) for each in (unsigned, signed))
        lost = [lost_in_matmul(first[at], second[at]) for at in np.ndindex(batch)]
        return np.reshape(lost, (*batch, unsigned.shape[-2], signed.shape[-1]))
    terms = len(signed) // 2 * 2  # a last term alone cannot overflow
    rows = unsigned.reshape(-1, len(signed))[:, :terms].astype(np.int32)
    pairs = signed.reshape(len(signed), -1)[:terms].astype(np.int32).reshape(terms // 2, 2, -1)
    risky = _LARGEST_CODE * np.abs(pairs.sum(1)) > _HIGH
    total = np.zeros((len(rows), pairs.shape[-1]), np.int64)
    for pair in np.flatnonzero(risky.any(1)):
        sums = rows[:, 2 * pair : 2 * pair + 2] @ pairs[pair][:, risky[pair]]
        total[:, risky[pair]] += np.clip(sums, _LOW, _HIGH) - sums
    return total.reshape(*unsigned.shape[:-1], *signed.shape[1:])


def lost_in_conv(call: Call, zero: int) -> Array:
    """The same for a convolution of the call's two operands, padded with `zero`. Its sums pair up channels."""
    image, weights = call.inputs[:2]
    taps = list(Windows(call, image.shape[2:], weights.shape[2:]).taps(image, zero))
    groups = call.get("group", 1)
    if weights.shape[:2] == (groups, 1):  # a depthwise kernel widens each product
        return np.zeros((len(image), groups, *taps[0].shape[2:]), np.int64)
    patches = np.moveaxis(np.stack(taps, 1), (1, 2), (-2, -1))
    filters = np.moveaxis(weights.reshape(*weights.shape[:2], -1), 2, 1)
    lost = [
        lost_in_matmul(part.reshape(*part.shape[:-2], -1), own.reshape(len(own), -1).T)
        for part, own in zip(np.split(patches, groups, -1), np.split(filters, groups), strict=True)
    ]
    return np.moveaxis(np.concatenate(lost, -1), -1, 1)
