"""Matrix products and convolutions."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np

from layerdiff.numerics.formats import FP32, Array, is_unquantized_float, repetitive, widen
from layerdiff.numerics.ops import stalling
from layerdiff.numerics.ops.base import FP32_UNIT, IEEE_UNIT, Algorithm, Call, Computed, Kernel, Unsupported
from layerdiff.numerics.ops.reductions import summed
from layerdiff.numerics.ops.windows import Windows, trailing
from layerdiff.numerics.stats import squares

_STREAMED = 1 << 21  # elements of a weight that are in float64 at one time: 16 MiB
_FEWEST_COLUMNS = 256  # of a block; narrower ones would read the other factor again for little work
_MANY_CHANNELS = 256  # from here, one position's product outweighs the pass that adds it to the result
STREAMING = ("MatMul", "Gemm")  # the operators that take their second operand as it is stored, if it `is_streamed`


def is_streamed(factor: Any) -> bool:
    """Whether it is a large matrix in a narrower type, which goes into float64 some columns at a time."""
    return is_unquantized_float(factor) and factor.ndim == 2 and factor.size > _STREAMED and factor.itemsize < 8


def _bilinear(
    multiply: Callable[[Array, Array], Array],
    a: Array,
    b: Array,
    bias: Array | None,
    terms: int,
    terms_at: Callable[[Array, Array, Array], Array],
) -> Computed:
    """Independent roundings of the products add in squares, so their spread is the root of the summed squares.

    `terms_at` takes both factors and flat indices into the result, and gives a row of terms for each index.
    """

    def product_of(change: Callable[[Array], Array]) -> Array:
        if not is_streamed(b):
            return multiply(change(a), change(b))
        left, width = change(a), max(_STREAMED // max(len(b), 1), _FEWEST_COLUMNS)
        blocks = (widen(b[:, start : start + width]) for start in range(0, b.shape[1], width))
        return np.concatenate([multiply(left, change(block)) for block in blocks], axis=-1)

    y = product_of(np.asarray)
    if bias is not None:
        y = y + bias

    @functools.cache
    def spread() -> Array:
        total = np.sqrt(np.abs(product_of(np.square))) + np.abs(y)
        return total if bias is None else total + np.abs(bias)

    def long_sum(rate: float) -> Callable[[float], Array]:
        """Errors that all lean one way grow with the length of a sum, and not with its root."""
        return lambda u: (u + FP32_UNIT + terms * rate * FP32.unit) * spread()

    # Tensor cores truncate their FP32 sum once in 8 terms, and TensorRT-RTX errs by 12 units even in a sum of 12.
    # On any hardware, equal terms may each lose half a unit.
    equal = repetitive(b, zeros_count=False) and repetitive(a, zeros_count=False)
    algorithm = Algorithm("long sum", long_sum(1 / 2 if equal else 1 / 8), on_cpu=equal, leans=1.0)
    return Computed(
        [y],
        spread,
        drift=lambda: 2 * np.abs(y) + (0 if bias is None else 2 * np.abs(bias)),
        parts=() if bias is None else (bias,),
        fp32_unit=IEEE_UNIT,
        summed_sizes=lambda: product_of(np.abs),
        terms=terms,
        equal_terms=equal,
        stalled=lambda at: stalling.lost(terms_at(a, b, at), stalling.IN_A_PRODUCT),
        peak=lambda: 2 * spread(),
        algorithms=[algorithm],
    )


def _flat_matmul(a: Array, b: Array) -> Array:
    if a.ndim > 2 and b.ndim == 2 and a.size:  # one large product beats a batch of small ones
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[-1])
    return np.asarray(a @ b)


def _matmul(call: Call) -> Computed:
    a, b = call.inputs
    return _bilinear(_flat_matmul, a, b, None, a.shape[-1], stalling.matmul_terms)


def _gemm(call: Call) -> Computed:
    a, b, c = call.inputs[0], call.inputs[1], call.optional(2)
    a, b = a.T if call.get("transA") else a, b.T if call.get("transB") else b
    alpha = call.get("alpha", 1.0)
    bias = None if c is None else c * call.get("beta", 1.0)
    return _bilinear(np.matmul, a if alpha == 1 else a * alpha, b, bias, a.shape[-1], stalling.matmul_terms)


def _einsum(call: Call) -> Computed:
    operands, equation = call.inputs, call.get("equation").replace(" ", "")

    def contract(*factors: Array) -> Array:
        return np.asarray(np.einsum(equation, *factors, optimize=True))

    terms = int(contract(*map(np.ones_like, operands)).max(initial=1))
    if len(operands) == 1:
        return summed(contract, operands[0], terms, 1) if terms > 1 else Computed([contract(*operands)])
    if len(operands) == 2:
        terms_at = functools.partial(stalling.einsum_terms, *_subscripts(equation))
        return _bilinear(contract, operands[0], operands[1], None, terms, terms_at)
    y = contract(*operands)

    @functools.cache
    def spread() -> Array:
        of_operands = np.sqrt(len(operands) * contract(*(x * x for x in operands)))
        return sum(_of_partial_products(equation, operands), of_operands + np.abs(y))

    longest = min(terms, max(x.size for x in operands))  # they are multiplied two at a time
    long_sum = Algorithm("long sum", lambda u: (u + FP32_UNIT + longest * FP32.unit / 8) * spread(), False, leans=1.0)
    return Computed([y], spread, fp32_unit=IEEE_UNIT, terms=longest, peak=lambda: 2 * spread(), algorithms=[long_sum])


def _subscripts(equation: str) -> tuple[list[str], str]:
    """Those of the operands, and of the result."""
    left, arrow, output = equation.partition("->")
    if not arrow:
        output = "..." * ("." in left) + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    return left.split(","), output


def _of_partial_products(equation: str, operands: Sequence[Array]) -> Iterator[Array]:
    """The spread that comes of rounding the product of two operands, for each two that have a sum to themselves."""
    subscripts, output = _subscripts(equation)
    for pair in combinations(range(len(operands)), 2):
        first, second = (subscripts[index] for index in pair)
        rest = [index for index in range(len(operands)) if index not in pair]
        others = [subscripts[index] for index in rest]
        letters, needed = set(first + second) - {"."}, set("".join([*others, output]))
        if set(first) & set(second) & letters - needed:
            kept = "..." * ("." in first + second) + "".join(sorted(letters & needed))
            partial = np.einsum(f"{first},{second}->{kept}", *(operands[index] for index in pair), optimize=True)
            squares = [partial**2, *(operands[index] ** 2 for index in rest)]
            yield np.sqrt(np.einsum(f"{','.join([kept, *others])}->{output}", *squares, optimize=True))


def _channel_bias(call: Call) -> Array | None:
    bias = call.optional(2)
    return None if bias is None else bias.reshape(-1, *[1] * (call.inputs[0].ndim - 2))


def _unfolded(windows: Windows, groups: int, images: Array, filters: Array) -> Array:
    """A convolution as one product with a copy of every window, some rows of them at a time."""
    rows = filters.reshape(groups, len(filters) // groups, -1)
    y = np.empty((len(images), len(filters), *windows.counts))
    for image, out in zip(images, y, strict=True):
        taps = [tap[0] for tap in windows.taps(image[None])]
        band = max(1, _STREAMED // max(1, taps[0][:, 0].size * len(taps)))
        for top in range(0, windows.counts[0], band):
            columns = np.stack([tap[:, top : top + band] for tap in taps], axis=1)
            part = out[:, top : top + band]
            part[...] = (rows @ columns.reshape(groups, rows.shape[-1], -1)).reshape(part.shape)
    return y


def _by_position(windows: Windows, images: Array, filters: Array) -> Array:
    """A convolution as a product for each position in its kernel. It spends nothing on the padding."""
    y = np.zeros((len(images), len(filters), *windows.counts))
    for offsets, written, read in windows.overlaps(images.shape[2:]):
        weights = np.ascontiguousarray(trailing(filters, offsets))
        for image, out in zip(trailing(images, read), trailing(y, written), strict=True):
            out += (weights @ image.reshape(len(image), -1)).reshape(out.shape)
    return y


def _conv(call: Call) -> Computed:
    x, w = call.inputs[:2]
    groups = call.get("group", 1)
    windows = Windows(call, x.shape[2:], w.shape[2:])

    def convolve(images: Array, filters: Array) -> Array:
        # An infinite weight makes NaN of the padding, which only the unfolded product reads.
        if groups == 1 and filters.shape[1] >= _MANY_CHANNELS and math.isfinite(squares(filters)):
            return _by_position(windows, images, filters)
        return _unfolded(windows, groups, images, filters)

    terms_at = functools.partial(stalling.conv_terms, windows, groups)
    result = _bilinear(convolve, x, w, _channel_bias(call), math.prod(w.shape[1:]), terms_at)
    spread = result.spread
    if spread and max(w.shape[2:]) > 1 and w.shape[1] > 1 and set(windows.strides) == set(windows.dilations) == {1}:

        def transformed(unit: float) -> Array:
            # As in cuDNN. The transforms mix a whole tile, so a quiet pixel takes on the error of its loud neighbours.
            loud = np.sqrt(np.mean(spread() ** 2, axis=tuple(range(2, x.ndim)), keepdims=True))
            return (2 * unit + 8 * FP32_UNIT) * (spread() + loud)

        result.algorithms.append(Algorithm("Winograd or FFT", transformed, on_cpu=False))
    return result


def _transposed_crop(call: Call, full: Sequence[int], strides: Sequence[int]) -> list[slice]:
    """What the padding leaves of all that the filters reach. A stated shape may go on past that, with zeros."""
    rank, mode, wanted = len(full), call.get("auto_pad", "NOTSET"), call.get("output_shape")
    if not wanted and mode.startswith("SAME"):
        wanted = np.multiply(call.inputs[0].shape[2:], strides).tolist()
        if np.greater(wanted, full).any():  # ONNX gives the larger size, and ONNX Runtime the smaller
            raise Unsupported
    if not wanted:
        pads = call.get("pads") or [0] * 2 * rank
        return [slice(pads[axis], full[axis] - pads[axis + rank]) for axis in range(rank)]
    spare = np.maximum(np.subtract(full, wanted[-rank:]), 0)
    starts = spare // 2 if mode == "SAME_UPPER" else spare - spare // 2
    return [slice(start, start + size) for start, size in zip(starts, wanted[-rank:], strict=True)]


def _conv_transpose(call: Call) -> Computed:
    x, w = call.inputs[:2]
    rank, groups = x.ndim - 2, call.get("group", 1)
    strides, dilations = call.get("strides") or [1] * rank, call.get("dilations") or [1] * rank
    extra = call.get("output_padding") or [0] * rank
    full = [
        (size - 1) * stride + (width - 1) * dilation + 1 + more
        for size, stride, width, dilation, more in zip(x.shape[2:], strides, w.shape[2:], dilations, extra, strict=True)
    ]

    kept = _transposed_crop(call, full, strides)

    def scatter(images: Array, filters: Array) -> Array:
        y = np.zeros(
            (len(x), w.shape[1] * groups, *(max(size, part.stop) for size, part in zip(full, kept, strict=True)))
        )
        flat = images.reshape(len(x), groups, x.shape[1] // groups, -1)
        for offsets in product(*map(range, w.shape[2:])):
            tap = trailing(filters, offsets).reshape(groups, -1, w.shape[1]).transpose(0, 2, 1)
            steps = zip(offsets, dilations, strides, x.shape[2:], strict=True)
            target = trailing(y, (slice(o * d, o * d + (n - 1) * s + 1, s) for o, d, s, n in steps))
            target += (np.ascontiguousarray(tap) @ flat).reshape(target.shape)
        return trailing(y, kept)

    terms_at = functools.partial(stalling.conv_transpose_terms, kept, strides, dilations, groups)
    return _bilinear(scatter, x, w, _channel_bias(call), len(w) // groups * math.prod(w.shape[2:]), terms_at)


KERNELS: dict[str, Kernel] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
}
