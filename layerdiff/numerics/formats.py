"""Floating-point formats: rounding to them, and reading them off values."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np

from layerdiff.core.vocabulary import Precision
from layerdiff.numerics.parallel import cores

Array = np.ndarray[Any, Any]
# Elements. A few arrays of so many stay in the processor's cache. Each step on a piece gives up the interpreter's
# lock, so with a quarter of this, 16 threads take a third longer.
CHUNK = 1 << 19
_WORTH_STEPS = 2048  # elements; for fewer, one slow call of NumPy beats several quick ones
_EXPONENT = np.uint32(0x7F800000)  # its bits in FP32
FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Format:
    """A binary floating-point format: its digits and its range."""

    name: Precision
    bits: int  # of the significand, the hidden one included
    largest: float
    smallest: float  # normal; below it a kernel may flush to zero

    @property
    def unit(self) -> float:
        """The largest relative error of one rounding to nearest."""
        return 2.0**-self.bits


FP32 = Format(Precision.FP32, 24, FLOAT32_MAX, 2.0**-126)
TF32 = Format(Precision.TF32, 11, FLOAT32_MAX, 2.0**-126)
FP16 = Format(Precision.FP16, 11, 65504.0, 2.0**-14)
BF16 = Format(Precision.BF16, 8, 3.3895313892515355e38, 2.0**-126)
FP16_STEP = 2.0**-24  # between two subnormals
FORMATS: dict[str, Format] = {fmt.name: fmt for fmt in (FP32, TF32, FP16, BF16)}
DTYPES: dict[Precision, np.dtype[Any]] = {
    Precision.FP16: np.dtype(np.float16),
    Precision.BF16: np.dtype(ml_dtypes.bfloat16),
}

# FP16 ranks below TF32, whose significand it shares, for its range.
COARSENESS: dict[str, int] = {
    Precision.FP32: 0,
    Precision.TF32: 1,
    Precision.FP16: 2,
    Precision.BF16: 3,
    Precision.FP8: 4,
    Precision.INT8: 4,
}


class Mode(str, Enum):
    """A way to round."""

    EVEN = "even"
    AWAY = "away"  # to nearest too, but ties away from zero
    ZERO = "zero"  # truncation
    CLAMP = "clamp"  # as EVEN, but stopping at the largest value
    CONVERTER = "converter"
    CAUTIOUS_CONVERTER = "cautious converter"


# The least and the greatest size that a converter to FP16 leaves a weight other than 0: the defaults of
# onnxruntime.transformers.float16, and of onnxconverter-common.
CONVERTED_SIZES = {Mode.CONVERTER: (5.96e-8, 65504.0), Mode.CAUTIOUS_CONVERTER: (1e-7, 1e4)}


def is_coarser(name: str | None, than: Precision) -> bool:
    """False for a format that is unknown."""
    return COARSENESS.get(name or "", 0) > COARSENESS[than]


def is_float(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return dtype is not None and "float" in dtype.type.__name__


def is_unquantized_float(value: Any) -> bool:
    """A float of 16 bits or more. Narrower ones are quantized values, judged in steps."""
    return is_float(value) and value.dtype.itemsize > 1


def chunks(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """Matching flat pieces of equally shaped arrays, small enough to stay in the cache."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, CHUNK):
        yield tuple(array[start : start + CHUNK] for array in flat)


def widen(value: Any) -> Any:
    return np.asarray(value, np.float64) if is_unquantized_float(value) else value


def round_to(values: Array, fmt: Format, mode: Mode = Mode.EVEN) -> Array:
    """Round as hardware does, or as a converter does. The result is in FP32."""
    if np.size(values) <= CHUNK or fmt is FP32:
        return _rounded(values, fmt, mode)
    result = np.empty(values.shape, np.float32)
    for part, rounded in chunks(values, result):
        rounded[...] = _rounded(part, fmt, mode)
    return result


def stored_in(values: Array, precision: Precision) -> Array:
    """In that format's own type. Finite values past its range stop at its largest. A large array takes all cores."""
    fmt, dtype = FORMATS[precision], DTYPES.get(precision, np.dtype(np.float32))
    if values.dtype == dtype:
        return values
    result = np.empty(values.shape, dtype)

    def convert(pair: tuple[Array, ...]) -> None:
        with np.errstate(all="ignore"):
            pair[1][...] = _limited(np.asarray(pair[0], np.float32), 0.0, fmt.largest)

    if values.size <= CHUNK:
        convert((values, result))
    else:
        with ThreadPoolExecutor(cores()) as pool:
            list(pool.map(convert, chunks(values, result)))
    return result


def _limited(single: Array, least: float, greatest: float) -> Array:
    """Each finite value but 0 gets a size between these."""
    if not least and max(single.max(initial=0), -single.min(initial=0)) <= greatest:
        return single
    return np.where(np.isfinite(single), np.sign(single) * np.clip(np.abs(single), least, greatest), single)


def _rounded(values: Array, fmt: Format, mode: Mode) -> Array:
    with np.errstate(all="ignore"):
        single = np.asarray(values, np.float32)
        if fmt is FP32:
            return single
        if mode == Mode.CLAMP or mode in CONVERTED_SIZES:
            single = _limited(single, *CONVERTED_SIZES.get(mode, (0.0, fmt.largest)))
        if fmt is FP16:
            return _to_fp16(single)
        dropped = FP32.bits - fmt.bits
        bits: Array = single.view(np.uint32)
        if mode == Mode.AWAY:
            bits = bits + np.uint32(1 << (dropped - 1))
        elif mode != Mode.ZERO:
            bits = bits + (np.uint32((1 << (dropped - 1)) - 1) + ((bits >> np.uint32(dropped)) & np.uint32(1)))
        rounded = np.asarray(bits & np.uint32(0xFFFFFFFF ^ ((1 << dropped) - 1))).view(np.float32)
        return np.where(np.isnan(single), single, rounded)


def _to_fp16(single: Array) -> Array:
    """What a cast there and back gives, in a fifth of its time: NumPy casts one element at a time."""
    if single.size < _WORTH_STEPS:
        return single.astype(np.float16).astype(np.float32)
    sizes = np.abs(single)
    # The last place of this addend is one step of FP16 at that size, so the sum rounds as FP16 does.
    addend = (sizes.view(np.uint32) & _EXPONENT).view(np.float32)
    np.clip(addend, FP16.smallest, 2.0**15, out=addend)
    addend *= 2.0 ** (FP32.bits - FP16.bits)
    sizes += addend
    sizes -= addend
    sizes[sizes > FP16.largest] = np.inf
    return np.copysign(sizes, single, out=sizes)


def extreme_sizes(values: Array) -> tuple[float, float]:
    """The least and the greatest, among those that are finite and not 0.

    Floats without their sign are in the order of their bits, which are far quicker to compare.
    """
    dtype = values.dtype.newbyteorder("=")
    unsigned = np.dtype(f"u{dtype.itemsize}")
    infinity = np.array(np.inf, dtype).view(unsigned)[()]
    least, greatest = infinity, unsigned.type(0)
    for (part,) in chunks(values):
        bits = part.astype(dtype, copy=False).view(unsigned) & unsigned.type(np.iinfo(unsigned).max >> 1)
        if (largest := bits.max()) >= infinity:
            largest = bits[bits < infinity].max(initial=0)
        if largest:
            bits -= unsigned.type(1)  # which makes 0 the greatest
            least, greatest = min(least, bits.min() + unsigned.type(1)), max(greatest, largest)
    return float(least.view(dtype)), float(greatest.view(dtype))


def storage(values: Array) -> list[Format]:
    """The 16-bit formats that hold every one of these values, coarsest first."""
    for name, dtype in DTYPES.items():
        if values.dtype == dtype:
            return [FORMATS[name]]
    with np.errstate(over="ignore"):
        flat = np.asarray(values, np.float32).reshape(-1)
    for part in (flat[:: max(1, flat.size // 61)], flat):
        finite = part if np.isfinite(part).all() else part[np.isfinite(part)]
        used = int(np.bitwise_or.reduce(finite.view(np.uint32)))
        if used & 0x1FFF:
            return []
    in_range = not finite.size or max(finite.max(), -finite.min()) <= FP16.largest
    return [fmt for fmt, fits in ((BF16, not used & 0xFFFF), (FP16, in_range)) if fits]


def varied(values: Array, least: int = 8) -> bool:
    """Whether there are enough different values for their storage format to be no accident."""
    flat = values.reshape(-1)
    return any(np.unique(part.astype(np.float32)).size > least for part in (flat[:256], flat[:: 1 + flat.size // 4099]))


def repetitive(values: Array, *, zeros_count: bool) -> bool:
    """Whether a tenth of these are one value. Equal terms are all rounded the same way, so their errors add up."""
    picked = widen(values.flat[:: 1 + values.size // 251])
    counts = np.unique(picked if zeros_count else picked[picked != 0], return_counts=True)[1]
    return bool(counts.max(initial=0) > max(1, picked.size // 10))


def whole(values: Array) -> bool:
    return all(np.array_equal(part, np.rint(part)) for part in (values.flat[:16], values))  # most fail at once


def past_whole_numbers(values: Array, fmt: Format) -> bool:
    """Whether these are whole numbers, some too large for the format to count to. Past 2**53, every float is whole."""
    return whole(values) and bool(2.0**fmt.bits < np.abs(values[np.isfinite(values)]).max(initial=0) < 2.0**53)


def out_of_integer_range(values: Array, dtype: np.dtype[Any]) -> Array:
    """The floats that this type cannot hold, if it is one of integers."""
    if not is_float(values) or "int" not in dtype.name:
        return np.zeros(np.shape(values), bool)
    limits, truncated = ml_dtypes.iinfo(dtype), np.trunc(values.astype(np.float64))
    return ~((truncated >= limits.min) & (truncated < limits.max + 1))


def half_step(values: Array, fmt: Format) -> Array:
    """The most that rounding to the format can have moved each of these values."""
    sizes = np.maximum(np.nan_to_num(np.abs(widen(values)), posinf=0), fmt.smallest)
    return np.ldexp(fmt.unit, np.frexp(sizes)[1] - 1)


def coarsest(names: Iterable[str | None]) -> Format:
    return FORMATS[
        max((name for name in names if name and name in FORMATS), key=COARSENESS.__getitem__, default=Precision.FP32)
    ]
