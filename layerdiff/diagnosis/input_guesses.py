"""What an application may have fed in place of the given inputs: the usual mistakes, alone and together."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from layerdiff.data.store import Store
from layerdiff.numerics.formats import Array, is_unquantized_float

_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])  # ImageNet's, in RGB
_BRIGHTEST_NORMALIZED = 2.7  # white, after ImageNet's mean and deviation, is 2.64
_CHANNELS = (3, 1, 4)  # of an image, the likeliest first


class Mistake(Enum):
    """One way in which what was fed differs from what was given."""

    NHWC = auto()
    NCHW = auto()
    WIDTH_FIRST = auto()
    TRANSPOSED = auto()  # the last two axes of what is no image
    BGR = auto()
    BGR_BEFORE_NORMALIZING = auto()
    TIMES_255 = auto()
    OVER_255 = auto()
    # These four come before a normalization that the given inputs have had too.
    UNDIVIDED_BEFORE_IMAGENET = auto()
    DIVIDED_TWICE_BEFORE_IMAGENET = auto()
    UNDIVIDED_BEFORE_HALVES = auto()
    DIVIDED_TWICE_BEFORE_HALVES = auto()
    WITHOUT_IMAGENET = auto()
    WITH_IMAGENET = auto()
    IMAGENET_TWICE = auto()
    # A mean and a deviation of 0.5, which take 0..1 to -1..1.
    WITHOUT_HALVES = auto()
    WITH_HALVES = auto()
    HALVES_TWICE = auto()
    TRUNCATED = auto()
    ZEROS = auto()
    # These move whole inputs or rows.
    SWAPPED = auto()
    SAMPLE_ORDER = auto()
    ROW_ORDER = auto()


@dataclass(frozen=True)
class Misread:
    """The buffer was written in one type and read in another. What it did not fill is zero."""

    written: str
    read: str


Step = Mistake | Misread
Steps = tuple[Step, ...]


@dataclass(frozen=True)
class Guess:
    """These mistakes, one after another, in each of these inputs.

    `orders` says which given sample stood in each place or, with one order for each sample, which row.
    """

    inputs: tuple[str, ...]
    steps: Steps
    orders: tuple[tuple[int, ...], ...] = ()

    def fed(self, given: Store, sample: int) -> dict[str, Array]:
        """All inputs of one sample."""
        if self.steps == (Mistake.SAMPLE_ORDER,):
            return given.sample(self.orders[0][sample])
        values = given.sample(sample)
        if self.steps == (Mistake.ROW_ORDER,):
            return values | {name: values[name][list(self.orders[sample])] for name in self.inputs}
        if self.steps == (Mistake.SWAPPED,):
            first, second = self.inputs
            return values | {first: values[second], second: values[first]}
        return values | {name: changed(values[name], self.steps) for name in self.inputs}


def changed(given: Array, steps: Steps) -> Array:
    """In the shape and the type of `given`."""
    axis = _channel_axis(given.shape)
    values = given.astype(np.float64) if is_unquantized_float(given) else given
    with np.errstate(all="ignore"):
        for step in steps:
            values = _misread(values, step) if isinstance(step, Misread) else _CHANGES[step](values, axis)
        return values.astype(given.dtype)


def single_mistakes(given: Store, names: Sequence[str], sample: int) -> Iterator[Guess]:
    """In these inputs, as this sample has them."""
    yield from _for_each_group(given, names, sample, _alone)
    for first, second in itertools.combinations(names, 2):
        if given.get(first).dtype == given.get(second).dtype and _same_shapes(given, first, second):
            yield Guess((first, second), (Mistake.SWAPPED,))


def combined_mistakes(given: Store, names: Sequence[str], sample: int) -> Iterator[Guess]:
    """An image's values, its colours and its layout are three steps of preparing it, and each can go wrong."""
    return _for_each_group(given, names, sample, _together)


def _same_shapes(given: Store, first: str, second: str) -> bool:
    return all(given.shape(first, sample) == given.shape(second, sample) for sample in range(len(given)))


def _for_each_group(
    given: Store, names: Sequence[str], sample: int, mistakes: Callable[[Array], Iterator[Steps]]
) -> Iterator[Guess]:
    """Inputs of one kind pass through the same code, so they are changed together first, and then each alone."""
    kinds: dict[object, list[str]] = {}
    for name in names:
        forms = {_form(given.shape(name, each)) for each in range(len(given))}
        if len(forms) == 1:
            kinds.setdefault((given.get(name).dtype, *forms), []).append(name)
    for group in dict.fromkeys([*map(tuple, kinds.values()), *((name,) for each in kinds.values() for name in each)]):
        values = given.get(group[0], sample)
        if values.size and (values.dtype.kind in "iub" or is_unquantized_float(values)):
            yield from (Guess(group, steps) for steps in mistakes(values))


def _form(shape: Sequence[int]) -> tuple[int, int, int]:
    """All that decides which mistakes an input can have."""
    return len(shape), _channel_axis(shape), _channels(shape)


def _channel_axis(shape: Sequence[int]) -> int:
    """-3 or -1. Without a sign of either, ONNX's own order is taken."""
    found = (axis for size in _CHANNELS for axis in (-3, -1) if len(shape) >= 3 and shape[axis] == size)
    return next(found, -3)


def _channels(shape: Sequence[int]) -> int:
    """Zero for what is no image. With three axes, a leading 1 is more often a batch."""
    size = shape[_channel_axis(shape)] if len(shape) >= 3 else 0
    return size if size in _CHANNELS and (len(shape) > 3 or size == 3) else 0


def _alone(values: Array) -> Iterator[Steps]:
    yield from ((each,) for each in (*_layouts(values), *_colours(values)))
    yield from _rescalings(values)
    yield from _other_types(values)
    yield (Mistake.ZEROS,)


def _together(values: Array) -> Iterator[Steps]:
    layouts, colours = _layouts(values)[:1], _colours(values)
    recoloured: list[Steps] = []
    for rescaling in _rescalings(values) if colours else ():
        before = colours[0] if rescaling[0] in _UNDOING_IMAGENET else Mistake.BGR
        recoloured += [(before, *rescaling), (*rescaling, Mistake.BGR)]
    yield from recoloured
    for steps in (*((each,) for each in colours), *_rescalings(values), *recoloured):
        yield from ((*steps, layout) for layout in layouts)


def _layouts(values: Array) -> list[Mistake]:
    """The likeliest first. The second is for given inputs that are themselves in the wrong order."""
    if not _channels(values.shape) and values.ndim != 4:
        return [Mistake.TRANSPOSED] if values.ndim == 3 else []
    orders = [Mistake.NHWC, Mistake.NCHW] if _channel_axis(values.shape) == -3 else [Mistake.NCHW, Mistake.NHWC]
    return [*orders, Mistake.WIDTH_FIRST]


def _colours(values: Array) -> list[Mistake]:
    if _may_be_imagenet(values):
        return [Mistake.BGR_BEFORE_NORMALIZING, Mistake.BGR]
    return [Mistake.BGR] if _channels(values.shape) >= 3 else []


def _may_be_imagenet(values: Array) -> bool:
    """Whether these look normalized already: they are neither 0..1 nor 0..255."""
    if _channels(values.shape) != 3 or not is_unquantized_float(values):
        return False
    return bool(values.min() < 0 or 1 < values.max() < _BRIGHTEST_NORMALIZED)


def _rescalings(values: Array) -> Iterator[Steps]:
    """Those that suit the range of the given values."""
    if not is_unquantized_float(values):
        return
    yield from ((Mistake.TIMES_255,), (Mistake.OVER_255,))
    if not (channels := _channels(values.shape)):
        return
    imagenet, halves = _may_be_imagenet(values), -1 <= values.min() < 0 and values.max() <= 1
    if imagenet:
        yield from ((Mistake.UNDIVIDED_BEFORE_IMAGENET,), (Mistake.DIVIDED_TWICE_BEFORE_IMAGENET,))
        yield from ((Mistake.WITHOUT_IMAGENET, *more) for more in ((), (Mistake.TIMES_255,), (Mistake.WITH_HALVES,)))
    if halves:
        yield from ((Mistake.UNDIVIDED_BEFORE_HALVES,), (Mistake.DIVIDED_TWICE_BEFORE_HALVES,))
        yield from ((Mistake.WITHOUT_HALVES, *more) for more in ((), (Mistake.TIMES_255,)))
    if halves and channels == 3:
        yield (Mistake.WITHOUT_HALVES, Mistake.WITH_IMAGENET)
    normalizations = [Mistake.HALVES_TWICE if halves else Mistake.WITH_HALVES]
    if channels == 3:
        normalizations.append(Mistake.IMAGENET_TWICE if imagenet and not halves else Mistake.WITH_IMAGENET)
    yield from ((each,) for each in normalizations)
    if values.min() >= 0 and values.max() > _BRIGHTEST_NORMALIZED:
        yield from ((Mistake.OVER_255, each) for each in normalizations)
    elif not imagenet and not halves:
        yield from ((Mistake.TIMES_255, each) for each in normalizations)


def _other_types(values: Array) -> Iterator[Steps]:
    own = values.dtype.name
    if own in ("int64", "int32"):  # TensorRT before 10 reads an int64 input as int32, so either may be on either side
        yield from ((Misread("int64", "int32"),), (Misread("int32", "int64"),))
    elif not is_unquantized_float(values):
        yield from ((Misread(other, own),) for other in ("float32", "int32", "int64"))
    else:
        yield from ((Misread(other, own),) for other in ("float64", "float32", "float16") if other != own)
        yield (*_to_bytes(values), Misread("uint8", own))
        yield (Mistake.TRUNCATED,)


def _to_bytes(values: Array) -> Steps:
    """The way back to an image's own pixels."""
    if _may_be_imagenet(values):
        return Mistake.WITHOUT_IMAGENET, Mistake.TIMES_255
    return (Mistake.TIMES_255,) if values.max() <= 1 else ()


def _misread(values: Array, types: Misread) -> Array:
    whole = np.dtype(types.written).kind in "iu" and values.dtype.kind == "f"
    written = (np.rint(values) if whole else values).astype(types.written).tobytes()
    needed = values.size * np.dtype(types.read).itemsize
    return np.frombuffer(written[:needed].ljust(needed, b"\0"), types.read).reshape(values.shape)


def _in_order(values: Array, axis: int, wanted: int) -> Array:
    """The buffer with its channels at `wanted`. If the shape has them there already, it is read from the other end."""
    if axis != wanted:
        return np.moveaxis(values, axis, wanted).reshape(values.shape)
    other = -1 if axis == -3 else -3
    return np.moveaxis(values.reshape(np.moveaxis(values, axis, other).shape), other, axis)


def _width_first(values: Array, axis: int) -> Array:
    height = -2 if axis == -3 else -3
    return values.swapaxes(height, height + 1).reshape(values.shape)


def _bgr(values: Array, axis: int) -> Array:
    return np.take(values, [2, 1, 0, 3][: values.shape[axis]], axis)


def _along(constants: Array, axis: int) -> Array:
    return constants.reshape(-1, *[1] * (-1 - axis))


def _normalized(values: Array, axis: int) -> Any:
    return (values - _along(_MEAN, axis)) / _along(_DEVIATION, axis)


def _restored(values: Array, axis: int) -> Any:
    return values * _along(_DEVIATION, axis) + _along(_MEAN, axis)


_UNDOING_IMAGENET = (
    Mistake.UNDIVIDED_BEFORE_IMAGENET,
    Mistake.DIVIDED_TWICE_BEFORE_IMAGENET,
    Mistake.WITHOUT_IMAGENET,
    Mistake.IMAGENET_TWICE,
)
# Each takes the values and their channel axis.
_CHANGES: dict[Mistake, Callable[[Array, int], Array]] = {
    Mistake.NHWC: lambda x, axis: _in_order(x, axis, -1),
    Mistake.NCHW: lambda x, axis: _in_order(x, axis, -3),
    Mistake.WIDTH_FIRST: _width_first,
    Mistake.TRANSPOSED: lambda x, _: x.swapaxes(-1, -2).reshape(x.shape),
    Mistake.BGR: _bgr,
    Mistake.BGR_BEFORE_NORMALIZING: lambda x, axis: _normalized(_bgr(_restored(x, axis), axis), axis),
    Mistake.TIMES_255: lambda x, _: x * 255,
    Mistake.OVER_255: lambda x, _: x / 255,
    Mistake.UNDIVIDED_BEFORE_IMAGENET: lambda x, axis: _normalized(_restored(x, axis) * 255, axis),
    Mistake.DIVIDED_TWICE_BEFORE_IMAGENET: lambda x, axis: _normalized(_restored(x, axis) / 255, axis),
    Mistake.UNDIVIDED_BEFORE_HALVES: lambda x, _: (x + 1) * 255 - 1,
    Mistake.DIVIDED_TWICE_BEFORE_HALVES: lambda x, _: (x + 1) / 255 - 1,
    Mistake.WITHOUT_IMAGENET: _restored,
    Mistake.WITH_IMAGENET: _normalized,
    Mistake.IMAGENET_TWICE: _normalized,
    Mistake.WITHOUT_HALVES: lambda x, _: (x + 1) / 2,
    Mistake.WITH_HALVES: lambda x, _: 2 * x - 1,
    Mistake.HALVES_TWICE: lambda x, _: 2 * x - 1,
    Mistake.TRUNCATED: lambda x, _: np.trunc(x),
    Mistake.ZEROS: lambda x, _: np.zeros_like(x),
}
