"""Checking samples against a model's inputs. Names match exactly, and nothing is reshaped or truncated to fit."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from layerdiff.core.errors import InputError
from layerdiff.core.text import dims, listing, near_miss
from layerdiff.data.decode import from_lists
from layerdiff.data.inputs import Sample
from layerdiff.data.spec import Spec
from layerdiff.numerics.formats import Array, is_float


def conform(
    samples: Iterable[Sample], specs: Sequence[Spec], model: str, may_lack: Collection[str] = ()
) -> Iterator[dict[str, Array]]:
    """An optional input is in all samples or in none, unless it is one that any sample `may_lack`."""
    by_name = {spec.name: spec for spec in specs}
    first: set[str] | None = None
    optional = {spec.name for spec in specs if spec.optional}
    for where, given in samples:
        values = {name: value for name, value in given.items() if value is not None or name not in optional}
        _check_names(where, [str(name) for name in values], by_name, model)
        first = set(values) if first is None else first
        if odd := sorted((first ^ set(values)).difference(may_lack)):
            raise InputError(f'{where}: "{odd[0]}" is in some samples only. Give it in all of them, or in none.')
        sample = {}
        for spec in specs:
            if spec.name in values:
                label = f'"{spec.name}" in {where}'
                array = from_lists(values[spec.name], label)
                _check_shape(array.shape, spec, label, model)
                sample[spec.name] = _typed(array, spec, label, model)
        yield sample


def _check_names(where: str, names: list[str], specs: dict[str, Spec], model: str) -> None:
    missing = [spec for name, spec in specs.items() if not spec.optional and name not in names]
    unknown = [name for name in names if name not in specs]
    if unknown and missing:
        hint = near_miss(unknown[0], [spec.name for spec in missing]) if len(missing) > 1 else ""
        raise InputError(
            f'{where} has "{unknown[0]}", but {model} takes {listing(map(str, missing))}. Rename the key.{hint}'
        )
    if unknown:
        takes = listing(f'"{name}"' for name, spec in specs.items() if not spec.optional) or "nothing"
        raise InputError(f'{where} has "{unknown[0]}", but {model} takes only {takes}. Remove the key.')
    if missing:
        raise InputError(f"{where} lacks {listing(map(str, missing))}, which {model} takes. Add it to every sample.")


def _check_shape(shape: tuple[int, ...], spec: Spec, label: str, model: str) -> None:
    if spec.admits(shape):
        return
    fix = "Give it in that shape."
    if spec.admits((1, *shape)):
        fix = "Add the batch axis."
    elif shape and spec.admits(shape[1:]):
        fix = "If the first axis counts samples, give them as a list of objects, or one file each."
    elif len(shape) > 2 and spec.admits((shape[0], shape[-1], *shape[1:-1])):
        fix = f"The data seems to be channels-last: transpose it by {(0, len(shape) - 1, *range(1, len(shape) - 1))}."
    elif len(shape) > 2 and spec.admits((shape[0], *shape[2:], shape[1])):
        fix = f"The data seems to be channels-first: transpose it by {(0, *range(2, len(shape)), 1)}."
    raise InputError(f"{label} has the shape {dims(shape)}, but {model} takes {dims(spec.shape)}. {fix}")


def _typed(array: Array, spec: Spec, label: str, model: str) -> Array:
    if spec.dtype is None or array.dtype == spec.dtype:
        return array
    textual = spec.dtype.kind in "OUS"
    numeric = array.dtype.kind in "biu" or is_float(array) or array.dtype.kind == spec.dtype.kind == "c"
    if array.size and not (array.dtype.kind in "US" if textual else numeric):
        found = "text" if array.dtype.kind in "US" else f"{array.dtype} values"
        takes = "strings" if textual else spec.dtype
        raise InputError(f"{label} holds {found}, but {model} takes {takes}. Save it as {takes}.")
    if textual:
        return array.astype(str)
    with np.errstate(all="ignore"):
        typed = array.astype(spec.dtype)
        if is_float(typed) or typed.dtype.kind == "c":
            lost = np.isfinite(array) & ~np.isfinite(typed)
        else:
            lost = (typed.astype(array.dtype) != array) | ((typed.astype(np.float64) < 0) != (array < 0))
    if lost.any():
        index = np.unravel_index(lost.argmax(), lost.shape)
        value = array[index]
        fix = "Give whole numbers." if is_float(array) and value != np.rint(value) else "Keep within its range."
        raise InputError(
            f"{label} holds {value} at {[int(i) for i in index]}, but {model} takes {spec.dtype}, "
            f"which cannot hold it. {fix}"
        )
    return typed
