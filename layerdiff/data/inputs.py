"""Samples from whatever form the user has them in."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerdiff.core.errors import InputError
from layerdiff.core.text import count, listing
from layerdiff.data import decode
from layerdiff.data.files import entries, existing, safe_name
from layerdiff.data.loaders import Adjustment
from layerdiff.data.spec import Spec

MAX_SAMPLES = 100_000
_MAX_FOLDER_DEPTH = 4
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".npz", ".npy", ".pb")
Sample = tuple[str, Mapping[str, Any]]  # where it came from, and its values as found


def file_of(source: Any) -> Any:
    """The file of "FILE.py:FUNCTION", and any other source as it is."""
    match = isinstance(source, str) and re.fullmatch(r"(.+\.py):\w+", source)
    return match[1] if match else source


def read_samples(
    source: Any, specs: Sequence[Spec], most: int | None = None, tell: Callable[[Adjustment], None] = lambda _: None
) -> Iterator[Sample]:
    """Samples one by one, not yet checked against the model."""
    named = isinstance(source, str | os.PathLike)
    where = os.fspath(source) if named else "`inputs`"
    found = _from_path(existing(source, "inputs file"), specs, 0) if named else _from_value(source, where, specs)
    number = 0
    for number, sample in enumerate(found, 1):
        if number > MAX_SAMPLES:
            raise InputError(f"{where} holds more than the limit of {MAX_SAMPLES:,} samples. Keep fewer.")
        yield sample
    if not number:
        raise InputError(f"{where} holds no sample. Give at least one, as JSON, .npz, .npy or .pb.")


def _required(specs: Sequence[Spec]) -> list[Spec]:
    return [spec for spec in specs if not spec.optional]


def _bare(value: Any, where: str, specs: Sequence[Spec]) -> Sample:
    required = _required(specs) or list(specs)
    if len(required) != 1:
        raise InputError(
            f"{where} is an array without a name, but the model takes {count(len(required), 'input')}: "
            f"{listing(map(str, required))}. Name each, in a JSON object or an .npz file."
        )
    return where, {required[0].name: value}


def _from_value(value: Any, where: str, specs: Sequence[Spec]) -> Iterator[Sample]:
    if isinstance(value, Mapping):
        if "lst" in value and all(spec.name != "lst" for spec in specs):
            raise InputError(f"{where} holds saved outputs. Give it as --candidate, and what was fed as --inputs.")
        yield where, value
    elif isinstance(value, list | tuple) and all(isinstance(item, Mapping | np.ndarray) for item in value):
        for number, item in enumerate(value, 1):
            yield from _from_value(item, f"{where} (sample {number})" if len(value) > 1 else where, specs)
    else:
        yield _bare(value, where, specs)


def _from_path(path: Path, specs: Sequence[Spec], depth: int) -> Iterator[Sample]:
    where = str(path)
    if path.is_dir():
        yield from _from_folder(path, specs, depth)
    elif (kind := decode.kind(path)) == "json":
        for number, document in enumerate(decode.json_documents(path), 1):
            yield from _from_value(document, f"{where} (sample {number})" if number > 1 else where, specs)
    elif kind == "pb":
        name, array = decode.onnx_tensor(path)
        yield (where, {name: array}) if name else _bare(array, where, specs)
    else:
        arrays = dict(decode.numpy_arrays(path))
        if list(arrays) in ([None], ["arr_0"]) and all(spec.name != "arr_0" for spec in specs):
            yield _bare(arrays.popitem()[1], where, specs)
        else:
            yield where, {str(name): array for name, array in arrays.items()}


def _from_folder(folder: Path, specs: Sequence[Spec], depth: int) -> Iterator[Sample]:
    """Each entry is one sample or more, except for single tensors that together make one."""
    if depth > _MAX_FOLDER_DEPTH:
        raise InputError(f"{folder} lies more than {_MAX_FOLDER_DEPTH} folders down. Name a folder nearer the samples.")
    paths = [path for path in entries(folder) if path.is_dir() or path.suffix.lower() in _SUFFIXES]
    paths = [path for path in paths if not re.fullmatch(r"output_\d+\.pb", path.name)]
    required = _required(specs)
    by_stem = {safe_name(spec.name): spec.name for spec in specs} | {spec.name: spec.name for spec in specs}
    pieces = [path for path in paths if path.suffix.lower() in (".npy", ".pb")]
    if len(required) == 1 and not all(path.stem in by_stem for path in pieces):
        pieces = []
    sample = {}
    for path in pieces:
        if path.suffix.lower() == ".pb":
            name, array = decode.onnx_tensor(path)
        else:
            name, array = "", next(decode.numpy_arrays(path))[1]
        position = re.fullmatch(r"input_(\d+)", path.stem)
        if not name and position and path.stem not in by_stem and int(position[1]) < len(required):
            name = required[int(position[1])].name  # ONNX's test data goes by position
        name = name or by_stem.get(path.stem, path.stem)
        if name in sample:
            raise InputError(f'{folder} holds "{name}" twice. Put each sample in a folder of its own.')
        sample[name] = array
    if sample:
        yield str(folder), sample
    for path in paths:
        if path not in pieces:
            yield from _from_path(path, specs, depth + 1)
