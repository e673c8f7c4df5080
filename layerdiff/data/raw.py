"""Files of bare bytes, as trtexec loads and dumps them. The model or the file's name must tell type and shape."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from layerdiff.core.errors import InputError
from layerdiff.core.text import near_miss, quoted
from layerdiff.data import decode
from layerdiff.data.dtypes import dtype_named
from layerdiff.data.files import LONGEST_FILE_NAME, existing, safe_characters, safe_name
from layerdiff.data.naming import Sample, sole_input
from layerdiff.data.spec import Spec
from layerdiff.numerics.formats import Array

SUFFIXES = (".bin", ".raw")
_NARROWED = ".int32"  # ends the stem of an int64 input that is written for TensorRT before 10
_DUMPED = re.compile(r"(.*)\.(input|output)\.((?:\d+\.)*)\.?([A-Za-z]\w*)")
_LISTED_FILE = re.compile(r"(?<=:)(?:[A-Za-z]:\\)?[^:,]+(?=,|$)")
_TYPES = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_TYPES |= {name: name for name in ("bfloat16", "int8", "uint8", "int32", "int64", "bool")}


@dataclass(frozen=True)
class Dumped:
    """What the name of a file from trtexec's --dumpRawBindingsToFile says."""

    stem: str
    is_input: bool
    dtype: np.dtype[Any] | None
    shape: tuple[int, ...]
    ending: str  # all that follows the stem

    @property
    def may_be_shortened(self) -> bool:
        return "..." in self.stem or len(self.stem) > LONGEST_FILE_NAME

    def is_of(self, tensor: str) -> bool:
        """From 10.13 on, a long name loses its middle, and its ending counts towards the length."""
        return self.stem + self.ending in (safe_name(tensor + self.ending), safe_characters(tensor) + self.ending)


def dumped(file: Path) -> Dumped | None:
    if not (match := _DUMPED.fullmatch(file.stem)):
        return None
    dtype = dtype_named(_TYPES[match[4].lower()]) if match[4].lower() in _TYPES else None
    shape = tuple(int(size) for size in re.findall(r"\d+", match[3]))
    return Dumped(match[1], match[2] == "input", dtype, shape, file.name[len(match[1]) :])


def read_input(file: Path, spec: Spec) -> Array:
    if decode.has_own_format(file):
        if decode.kind(file) != "npy":
            raise InputError(f"{file} holds no raw data. Give it by itself as --inputs, or write it with tofile().")
        return next(decode.numpy_arrays(file))[1]
    if (described := dumped(file)) and described.dtype is not None:
        spec = Spec(spec.name, described.dtype, described.shape)
    elif spec.dtype == np.int64 and file.stem.endswith(_NARROWED):
        spec = Spec(spec.name, np.dtype(np.int32), spec.shape)
    sizes = [size if isinstance(size, int) else -1 for size in spec.shape or ()]
    whole_bytes = spec.dtype is not None and (spec.dtype.kind in "biufc" or spec.dtype.name == "bfloat16")
    if spec.dtype is None or not whole_bytes or spec.shape is None or sizes.count(-1) > 1:
        raise InputError(f"{file} is raw data, and {spec} does not tell its type and shape. Save it as .npy.")
    data, is_open = file.read_bytes(), -1 in sizes
    step = abs(math.prod(sizes)) * spec.dtype.itemsize
    narrowed = f" If it holds int32, end its name in {_NARROWED}{file.suffix}." if spec.dtype == np.int64 else ""
    if not step or (len(data) % step if is_open else len(data) != step):
        raise InputError(
            f"{file} has {len(data):,} bytes, but {spec} takes {'a multiple of ' if is_open else ''}{step:,}. "
            f"Write one sample to a file, as {spec.dtype}.{narrowed}"
        )
    array = np.frombuffer(data, spec.dtype).reshape(sizes)
    two_in_one = is_open and spec.dtype == np.int64 and (array != array.astype(np.int32)).any()
    if two_in_one or (spec.dtype == np.bool_ and max(data) > 1):
        raise InputError(f"{file} seems to hold another type than {spec}. Save it as .npy.{narrowed}")
    return array


def is_listing(source: str, specs: Sequence[Spec]) -> bool:
    """Whether this is trtexec's NAME:FILE,NAME:FILE, and no path."""
    if os.path.exists(os.path.expanduser(source)):
        return False
    named = any(source.startswith((f"{spec.name}:", f"'{spec.name}':")) for spec in specs)
    return named or (":" in os.path.splitdrive(source)[1] and source.lower().endswith((*SUFFIXES, ".npy")))


def listed_files(listing: str) -> list[str]:
    return _LISTED_FILE.findall(listing)


def with_listed_files(listing: str, change: Callable[[str], str]) -> str:
    return _LISTED_FILE.sub(lambda file: change(file[0]), listing)


def from_listing(source: str, specs: Sequence[Spec]) -> dict[str, Array]:
    sample = {}
    starts = {start: spec for spec in specs for start in (f"{spec.name}:", f"'{spec.name}':")}
    for item in re.findall(r"(?:'[^']*'|[^,])+", source):
        start = max(filter(item.startswith, starts), key=len, default=None)  # a name may hold a colon
        if start is None:
            names = [spec.name for spec in specs]
            hint = near_miss(item.partition(":")[0], names) or f" The model takes {quoted(names)}."
            raise InputError(f'"{item}" in --inputs starts with no input\'s name.{hint} Write NAME:FILE,NAME:FILE.')
        spec = starts[start]
        if spec.name in sample:
            raise InputError(f'--inputs names "{spec.name}" twice. For several samples, give a folder.')
        sample[spec.name] = read_input(existing(item.removeprefix(start), "inputs file"), spec)
    return sample


def from_folder(folder: Path, files: Sequence[Path], specs: Sequence[Spec]) -> Iterator[Sample]:
    """Files named after the inputs make one sample. For a model with one input, each file is one."""
    stems = {file.stem for file in files}
    owners = {}
    for file in files:
        is_copy = file.stem.endswith(_NARROWED) and file.stem.removesuffix(_NARROWED) in stems
        if not is_copy and not ((described := dumped(file)) and not described.is_input):
            owners[file] = _named_after(file, specs)
    sole, found = sole_input(specs), set(owners.values())
    if sole and found in ({None}, {sole}):
        for file in owners:
            yield str(file), {sole.name: read_input(file, sole)}
        return
    sample = {}
    for file, spec in owners.items():
        if spec is None:
            names = quoted(f"{safe_name(each.name)}{file.suffix}" for each in specs)
            raise InputError(f"{file} is not named after one input, as in {names}. Rename it, or move it away.")
        if spec.name in sample:
            raise InputError(f'{folder} holds "{spec.name}" twice. Put each sample in a folder of its own.')
        sample[spec.name] = read_input(file, spec)
    if sample:
        yield str(folder), sample


def _named_after(file: Path, specs: Sequence[Spec]) -> Spec | None:
    """By its own name, by trtexec's for it, or by that of `layerdiff mark`, which puts a number first."""
    described = dumped(file)
    stem = described.stem if described else file.stem.removesuffix(_NARROWED)
    meant = (
        [spec for spec in specs if spec.name == stem]
        or [spec for spec in specs if (described.is_of(spec.name) if described else safe_name(spec.name) == stem)]
        or [spec for spec in specs if re.fullmatch(r"\d+-" + re.escape(safe_name(spec.name).replace(",", "_")), stem)]
    )
    return meant[0] if len(meant) == 1 else None
