"""Samples from the user's own code: a loader script, or an iterable or a function in Python."""

import contextlib
import difflib
import inspect
import itertools
import operator
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from layerdiff.core.errors import InputError
from layerdiff.core.text import count, listing, near_miss, quoted, size
from layerdiff.data.decode import from_lists, is_array
from layerdiff.data.naming import Sample, input_for, required, sole_input
from layerdiff.data.scripts import Script, failure
from layerdiff.data.spec import Spec
from layerdiff.numerics.formats import Array

# Where a loader without a length counts as endless. Calibration sets have hundreds of samples, and COCO's
# validation set 5,000; small samples reach this in seconds.
ENDLESS_SAMPLES = 10_000
# Room for 800 images of 3x640x640 in FP32. Large samples reach this first.
ENDLESS_BYTES = 4 << 30
# On a small disk, both sides' tensors need the rest.
_SHARE_OF_FREE_DISK = 0.25
# By difflib's ratio, one slip in a name of five letters. Unrelated names with the same ending score about 0.5.
_MISSPELT = 0.8


@dataclass(frozen=True)
class Adjustment:
    """Something that was done to a loader's feeds to fit them to the model. No value changes."""


@dataclass(frozen=True)
class DroppedKeys(Adjustment):
    """Keys that are no input of the model, such as labels."""

    keys: tuple[str, ...]


@dataclass(frozen=True)
class RenamedKey(Adjustment):
    """A feed's only key was taken as the model's only input."""

    key: str
    name: str


@dataclass(frozen=True)
class UnitAxis(Adjustment):
    """An axis of size 1 was added to an input, or else removed from it."""

    name: str
    axis: int
    added: bool


def _is_feed(value: Any) -> bool:
    return isinstance(value, Mapping) or (callable(getattr(value, "items", None)) and not is_array(value))


def is_iterable(value: Any) -> bool:
    """Of feeds. An array, a text or a single feed is none."""
    if is_array(value) or isinstance(value, str | bytes) or _is_feed(value):
        return False
    return hasattr(type(value), "__iter__") or hasattr(type(value), "__getitem__")


class Loader:
    """Pulls at most `most` feeds from the user's code, and fits them to the model where that is beyond doubt."""

    def __init__(self, where: str, specs: Sequence[Spec], most: int | None, tell: Callable[[Adjustment], None]) -> None:
        self._where, self._specs, self._most, self._tell = where, specs, most, tell
        self._told: set[Adjustment] = set()
        self._script: Script | None = None

    def from_script(self, path: Path, function: str) -> Iterator[Sample]:
        self._script = Script(path)
        with self._users_code("does not load"):
            names = self._script.load()
        if function not in names:
            own = [name for name, each in names.items() if getattr(each, "__module__", None) == names["__name__"]]
            hint = near_miss(function, own) or (f" It defines {quoted(own)}." if own else "")
            raise InputError(f'{path} has no "{function}".{hint} Name the function that yields feeds: {path}:NAME.')
        found = names[function]
        yield from self.from_function(found if callable(found) else lambda: found)

    def from_function(self, function: Callable[[], Any]) -> Iterator[Sample]:
        with self._users_code("failed"):
            source = function()
        if is_array(source) or _is_feed(source):
            source = [source]
        if not is_iterable(source):
            raise InputError(f"{self._where} gives {_kind(source)}. Yield a dict of arrays for each sample.")
        try:
            yield from self._samples(source, may_be_array=False)
        finally:
            if inspect.isgenerator(source):
                with self._users_code("failed as it was closed"):
                    source.close()

    def from_iterable(self, source: Any) -> Iterator[Sample]:
        """To NumPy, a sequence of rows is one array. It stays one here, if the model takes that array."""
        indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
        return self._samples(source, may_be_array=isinstance(source, Sequence) or (indexed and self._most is None))

    @contextlib.contextmanager
    def _users_code(self, outcome: str) -> Iterator[None]:
        try:
            with self._script.running() if self._script else contextlib.nullcontext():
                yield
        except (Exception, SystemExit) as error:
            raise InputError(failure(error, f"the loader {outcome}", self._where)) from error

    def _samples(self, source: Any, may_be_array: bool) -> Iterator[Sample]:
        if hasattr(source, "input_metadata") or (self._script and hasattr(source, "__dict__")):
            with contextlib.suppress(AttributeError):
                source.input_metadata = _polygraphy_metadata(self._specs)
        with self._users_code("failed"):
            length, items = operator.length_hint(source), iter(source)
        if length and not hasattr(source, "__iter__"):  # a data set need not refuse an index past its end
            items = itertools.islice(items, length)
        room = min(ENDLESS_BYTES, _SHARE_OF_FREE_DISK * shutil.disk_usage(tempfile.gettempdir()).free)
        nbytes, end = 0, object()
        for number in itertools.islice(itertools.count(1), self._most):
            with self._users_code(f"failed at sample {number}"):
                item: Any = next(items, end)
                if _is_feed(item):
                    item = dict(item.items())
                elif number == 1 and may_be_array and item is not end and self._is_row(item, length):
                    item = np.asarray([item, *items])
            if item is end:
                return
            where = f"{self._where} (sample {number})"
            feed = self._fitted(item, where)
            nbytes += sum(array.nbytes for array in feed.values())
            if self._most is None and number > max(length, 1) and (number > ENDLESS_SAMPLES or nbytes > room):
                raise InputError(
                    f"{self._where} has given {count(number, 'sample')} ({size(nbytes)}) and may never end. "
                    "Say how many to take with --samples."
                )
            yield where, feed

    def _is_row(self, item: Any, rows: int) -> bool:
        spec = sole_input(self._specs)
        return spec is not None and not _holds_arrays(item) and spec.admits((rows, *np.shape(item)))

    def _fitted(self, item: Any, where: str) -> dict[str, Array]:
        feed = self._named(item, where)
        fitted = {}
        for spec in self._specs:
            if spec.name in feed and not (spec.optional and feed[spec.name] is None):
                array = from_lists(feed[spec.name], f'"{spec.name}" in {where}').copy()  # its buffer may be reused
                if change := _unit_axis(array.shape, spec):
                    self._adjust(change)
                    array = np.expand_dims(array, change.axis) if change.added else array.squeeze(change.axis)
                fitted[spec.name] = array
        return fitted

    def _named(self, item: Any, where: str) -> dict[str, Any]:
        as_dict = "Yield a dict, such as {" + ", ".join(f"{each.name!r}: ..." for each in required(self._specs)) + "}."
        if not isinstance(item, dict):
            if _holds_arrays(item) or not (is_array(item) or isinstance(item, list | tuple | int | float)):
                raise InputError(f"{where} is {_kind(item)}, which does not say what each input gets. {as_dict}")
            return {input_for(where, self._specs, as_dict).name: item}
        names = [spec.name for spec in self._specs]
        others = [str(key) for key in item if key not in names]
        if len(item) == len(others) == 1 and (spec := sole_input(self._specs)):
            self._adjust(RenamedKey(others[0], spec.name))
            return {spec.name: next(iter(item.values()))}
        if missing := [str(spec) for spec in required(self._specs) if spec.name not in item]:
            held = quoted(map(str, item), 6) or "no key"
            raise InputError(f"{where} has {held}, but lacks {listing(missing)}. Names must match. {as_dict}")
        for key in others:
            if meant := difflib.get_close_matches(key, [name for name in names if name not in item], 1, _MISSPELT):
                raise InputError(f'{where} has "{key}", but the model takes "{meant[0]}". Rename or remove the key.')
        if others:
            self._adjust(DroppedKeys(tuple(sorted(others))))
        return item

    def _adjust(self, adjustment: Adjustment) -> None:
        if adjustment not in self._told:
            self._told.add(adjustment)
            self._tell(adjustment)


def _kind(value: Any) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _holds_arrays(item: Any) -> bool:
    """As (images, labels) does."""
    return isinstance(item, list | tuple) and any(getattr(part, "ndim", 0) or _is_feed(part) for part in item)


def _unit_axis(shape: tuple[int, ...], spec: Spec) -> UnitAxis | None:
    """The axis of size 1 that keeps a shape from fitting, if there is just one way to fit it."""
    if spec.shape is None or spec.admits(shape):
        return None
    added = len(shape) < len(spec.shape)
    if added:
        shapes = {axis: (*shape[:axis], 1, *shape[axis:]) for axis in range(len(shape) + 1)}
    else:
        shapes = {axis: shape[:axis] + shape[axis + 1 :] for axis in range(len(shape)) if shape[axis] == 1}
    axes = [axis for axis in shapes if spec.admits(shapes[axis])]
    if not axes:
        return None
    certain = len({shapes[axis] for axis in axes}) == 1
    if added and sum(not isinstance(length, int) for length in spec.shape) > 1:
        # Open axes take almost anything: 28x28x1 would pass for Nx1xHxW as 28x1x28x1. Only a batch axis is safe.
        certain = axes[0] == 0 and (certain or "batch" in str(spec.shape[0]).lower())
    return UnitAxis(spec.name, axes[0], added) if certain else None


def _polygraphy_metadata(specs: Sequence[Spec]) -> Any:
    """The model's inputs, as Polygraphy tells them to a loader object."""
    from onnx.helper import np_dtype_to_tensor_dtype
    from polygraphy.common import TensorMetadata
    from polygraphy.datatype import DataType

    metadata = TensorMetadata()
    for spec in required(specs):
        dtype = None if spec.dtype is None else DataType.from_dtype(np_dtype_to_tensor_dtype(spec.dtype), "onnx")
        metadata.add(spec.name, dtype, spec.shape)
    return metadata
