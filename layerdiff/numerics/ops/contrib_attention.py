"""ONNX Runtime's three attention operators."""

import functools

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import Call, Computed, Convention, Unsupported
from layerdiff.numerics.ops.composing import refuse_unknown, step, with_results
from layerdiff.numerics.ops.dot_product import Attention
from layerdiff.numerics.ops.heads import Operand, split_heads
from layerdiff.numerics.ops.rotary import rotated, rows_at

_MASKED_ATTRIBUTES = ("num_heads", "scale", "unidirectional", "mask_filter_value")
_GROUPED_ATTRIBUTES = (
    "causal",
    "do_rotary",
    "kv_num_heads",
    "local_window_size",
    "num_heads",
    "rotary_interleaved",
    "scale",
    "smooth_softmax",
    "softcap",
)


def _refuse_unless_off(call: Call, **switches: int | str) -> tuple[str, ...]:
    """Exporters write out the defaults of features that have no kernel here. It returns their names."""
    if any(call.get(name, off) != off for name, off in switches.items()):
        raise Unsupported
    return tuple(switches)


def _columns(x: Operand, widths: list[int]) -> list[Operand]:
    def part(index: int) -> Operand:
        return x.moved(lambda values: np.split(values, np.cumsum(widths)[:-1], axis=-1)[index])

    return [part(index) for index in range(len(widths))]


def _kept_keys(mask: Array, batch: int, keys: int) -> Array:
    """As (batch, query or 1, key), from a mask of ones, from lengths, or from ends that are followed by starts."""
    if mask.ndim == 1 and len(mask) in (batch, 2 * batch):
        starts = mask[batch:, None, None] if len(mask) > batch else 0
        return (np.arange(keys) < mask[:batch, None, None]) & (np.arange(keys) >= starts)
    if mask.ndim in (2, 3) and mask.shape[-1] == keys:
        return mask.reshape(len(mask), -1, keys) > 0
    raise Unsupported


def _masked(call: Call, q: Operand, k: Operand, v: Operand, mask: Array | None, terms: int = 1) -> Computed:
    """What Attention and MultiHeadAttention share. The queries are the last of the keys."""
    batch, _, queries, _ = q.values.shape
    keys, bias = k.values.shape[2], call.optional(5)
    attention = Attention(q, k, v, call.get("scale"), biases=[] if bias is None else [bias], joined=True, terms=terms)
    positions = np.arange(keys - queries, keys)
    if call.get("unidirectional"):
        attention.last = positions
    if mask is not None:
        kept = _kept_keys(mask, batch, keys)
        attention.biases = [*attention.biases, np.where(kept, 0.0, call.get("mask_filter_value", -10000.0))[:, None]]
        # Some kernels add the filter value, and others skip the keys. They differ for a query that has none left.
        attention.padded = ~kept.any(-1) | (kept.argmax(-1) > (positions if call.get("unidirectional") else keys))
    return attention.computed()


def packed(call: Call) -> Computed:
    """Attention, which projects its input to queries, keys and values."""
    off = _refuse_unless_off(call, do_rotary=0, past_present_share_buffer=0)
    refuse_unknown(call, *_MASKED_ATTRIBUTES, *off, "qkv_hidden_sizes", "rotary_embedding_dim", inputs=6)
    x, weights, past = call.inputs[0], call.inputs[1], call.optional(4)
    product = step("Gemm", x.reshape(-1, x.shape[-1]), weights, call.optional(2))
    projected = Operand.of(product).moved(lambda values: values.reshape(*x.shape[:2], -1))
    widths = call.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    q, k, v = (each.in_heads(call.get("num_heads")) for each in _columns(projected, widths))
    if past is not None:
        k, v = k.after(past[0]), v.after(past[1])
    result = _masked(call, q, k, v, call.optional(3), terms=len(weights))
    if call.outputs == 1:
        return result
    present = Operand(np.stack([k.values, v.values]), lambda: np.stack([k.inherited(), v.inherited()])).as_result()
    present.terms = len(weights)
    return with_results(call, result, present)


def _separate(call: Call) -> list[Operand]:
    """MultiHeadAttention's queries, keys and values in heads, with their bias."""
    query, key, value, bias = map(call.optional, range(4))
    if query.ndim == 5:
        query, key, value = (query[:, :, :, index].reshape(*query.shape[:2], -1) for index in range(3))
    elif key.ndim == 5:
        key, value = (key[:, :, :, index].reshape(*key.shape[:2], -1) for index in range(2))
    heads, operands, start = call.get("num_heads"), [], 0
    for x in (query, key, value):
        if x.ndim == 4:  # a cache for cross-attention, which has its bias already
            operands.append(Operand(x))
            continue
        operand = Operand(x) if bias is None else Operand.of(step("Add", x, bias[start : start + x.shape[-1]]))
        operands.append(operand.in_heads(heads))
        start += x.shape[-1]
    return operands


def multi_head(call: Call) -> Computed:
    refuse_unknown(call, *_MASKED_ATTRIBUTES, inputs=8)
    q, k, v = _separate(call)
    if call.get("unidirectional") and k.values.shape[2] != q.values.shape[2]:
        raise Unsupported  # nothing says where such queries stand among the keys
    k, v = k.after(call.optional(6)), v.after(call.optional(7))
    return with_results(call, _masked(call, q, k, v, call.optional(4)), k.as_result(), v.as_result())


class _Cache:
    """Where GroupQueryAttention's new tokens go. Each sample has a length of its own in a buffer that they share."""

    def __init__(self, call: Call) -> None:
        queries, past = call.inputs[0].shape[1], call.optional(3)
        total, held = int(call.inputs[6].item()), 0 if past is None else past.shape[2]
        self.lengths = call.inputs[5].reshape(-1).astype(np.int64) + 1
        self.is_prompt = queries == total
        self.starts = np.zeros_like(self.lengths) if self.is_prompt else self.lengths - queries
        self.size = max(total, held)
        self.positions = self.starts[:, None] + np.arange(queries)
        if (self.starts < 0).any() or (self.starts > held).any() or (self.lengths > total).any():
            raise Unsupported
        if past is not None and past.dtype != np.float64:  # it is quantized
            raise Unsupported

    def _filled(self, past: Array | None, new: Array, rest: float) -> Array:
        cache = np.full((*new.shape[:2], self.size, new.shape[3]), rest)
        for sample, (start, length) in enumerate(zip(self.starts, self.lengths, strict=True)):
            cache[sample, :, :start] = 0 if past is None else past[sample, :, :start]
            cache[sample, :, start:length] = new[sample, :, : length - start]
        return cache

    def holding(self, past: Array | None, new: Operand, rest: float) -> Operand:
        """`rest` lies past each sample's length. What the past had there, be it NaN, is never read."""
        spread = functools.cache(lambda: self._filled(None, new.inherited(), 0.0))
        return Operand(self._filled(past, new.values, rest), spread if new.spread else None)


def _grouped_operands(call: Call, cache: _Cache) -> list[Operand]:
    heads, shared = call.get("num_heads"), call.get("kv_num_heads")
    if call.optional(1) is None:
        q, k, v = np.split(split_heads(call.inputs[0], heads + 2 * shared), [heads, heads + shared], axis=1)
    else:
        q, k, v = map(split_heads, call.inputs[:3], (heads, shared, shared))
    if k.shape[2] != q.shape[2]:
        raise Unsupported
    if not call.get("do_rotary"):
        return [Operand(q), Operand(k), Operand(v)]
    positions = cache.positions if call.optional(9) is None else call.inputs[9]
    if cache.is_prompt and (positions != positions.flat[0] + cache.positions).any():
        raise Unsupported  # the schema says that a prompt counts on from the first of them, and not all kernels do
    cos, sin = (rows_at(table, positions) for table in call.inputs[7:9])
    interleaved = bool(call.get("rotary_interleaved"))
    return [rotated(q, cos, sin, interleaved), rotated(k, cos, sin, interleaved), Operand(v)]


def grouped(call: Call) -> Computed:
    """GroupQueryAttention. Its caches are NaN where they are undefined, since only this operator reads them.

    The rows of padding in its result stay numbers, or a masked sum further on would be NaN, and excuse anything.
    """
    off = _refuse_unless_off(call, qk_output=0, sliding_window_cache=0, k_quant_type="NONE", v_quant_type="NONE")
    refuse_unknown(call, *_GROUPED_ATTRIBUTES, *off, inputs=12)
    cache = _Cache(call)
    q, k, v = _grouped_operands(call, cache)
    pasts, last = (call.optional(3), call.optional(4)), cache.lengths[:, None] - 1
    used = int(cache.lengths.max())
    keys, values = (
        cache.holding(past, new, 0.0).moved(lambda x: x[:, :, :used]) for past, new in zip(pasts, (k, v), strict=True)
    )
    window, bias, sinks = call.get("local_window_size", -1), call.optional(10), call.optional(11)
    if window == 0:
        raise Unsupported
    has_window = 0 < window < used
    if has_window and Convention.WINDOW_BESIDE_THE_QUERY in call.conventions:
        window += 1
    if sinks is None and call.get("smooth_softmax") == 1:
        sinks = np.zeros(call.get("num_heads"))
    attention = Attention(
        q,
        keys,
        values,
        scale=call.get("scale"),
        softcap=call.get("softcap", 0.0),
        biases=[] if bias is None else [bias[..., :used]],
        first=cache.positions - window + 1 if window > 0 else 0,
        last=np.minimum(cache.positions, last) if call.get("causal", 1) else last,
        sinks=sinks,
        padded=cache.positions > last,
        joined=True,
    )
    presents = (cache.holding(past, new, np.nan).as_result() for past, new in zip(pasts, (k, v), strict=True))
    computed = with_results(call, attention.computed(), *presents)
    computed.conventions = [Convention.WINDOW_BESIDE_THE_QUERY] if has_window else []
    return computed
