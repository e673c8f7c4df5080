"""ONNX's own operators for transformers."""

import numpy as np

from layerdiff.numerics.formats import BF16, FP16, Array
from layerdiff.numerics.ops import rotary
from layerdiff.numerics.ops.base import Call, Computed, Kernel, Unsupported
from layerdiff.numerics.ops.composing import refuse_unknown, with_results
from layerdiff.numerics.ops.dot_product import Attention, Stage
from layerdiff.numerics.ops.heads import Operand

_ATTRIBUTES = (
    "is_causal",
    "kv_num_heads",
    "left_window_size",
    "q_num_heads",
    "qk_matmul_output_mode",
    "right_window_size",
    "scale",
    "softcap",
    "softmax_precision",
)
_NARROW = {10: FP16, 16: BF16}  # by ONNX's numbers for types


def _as_bias(mask: Array, keys: int) -> Array:
    """A mask that is too short hides the keys that it does not reach."""
    bias = np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask
    if bias.dtype != np.float64 or bias.shape[-1] == 1 < keys:  # one column may be meant to broadcast, or to be padded
        raise Unsupported
    return np.pad(bias, [(0, 0)] * (bias.ndim - 1) + [(0, keys - bias.shape[-1])], constant_values=-np.inf)


def _keys_seen(call: Call, queries: int, keys: int) -> tuple[Array | int, Array]:
    """The first and the last for each query. Without a cache, the first query stands at the first key."""
    past, lengths = call.optional(4), call.optional(6)
    positions, last = np.arange(queries), np.array(keys - 1)
    if past is not None and lengths is not None:
        raise Unsupported
    if past is not None:
        positions = positions + past.shape[2]
    elif lengths is not None:
        positions, last = positions + lengths[:, None] - queries, lengths[:, None] - 1
    left, right = call.get("left_window_size", -1), 0 if call.get("is_causal") else call.get("right_window_size", -1)
    return positions - left if left >= 0 else 0, np.minimum(last, positions + right) if right >= 0 else last


def _attention(call: Call) -> Computed:
    refuse_unknown(call, *_ATTRIBUTES, inputs=7)
    if call.get("scale", 1.0) <= 0 or call.get("softcap", 0.0) < 0:
        raise Unsupported
    q, k, v = map(Operand, call.inputs[:3])
    if joined := q.values.ndim == 3:
        shared = call.get("kv_num_heads")
        q, k, v = q.in_heads(call.get("q_num_heads")), k.in_heads(shared), v.in_heads(shared)
    k, v = k.after(call.optional(4)), v.after(call.optional(5))
    mask, keys = call.optional(3), k.values.shape[2]
    first, last = _keys_seen(call, q.values.shape[2], keys)
    attention = Attention(
        q,
        k,
        v,
        scale=call.get("scale"),
        softcap=call.get("softcap", 0.0),
        biases=[] if mask is None else [_as_bias(mask, keys)],
        first=first,
        last=last,
        joined=joined,
        softmax_format=_NARROW.get(call.get("softmax_precision")),
    )
    further = [k.as_result(), v.as_result()]
    if call.outputs > 3:
        further.append(attention.scores(Stage(call.get("qk_matmul_output_mode", 0))))
    return with_results(call, attention.computed(), *further)


KERNELS: dict[str, Kernel] = {"Attention": _attention, "RotaryEmbedding": rotary.standard}
