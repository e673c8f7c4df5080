"""Which runtime does which job. One that was named never gives way to another."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, cast

from layerdiff.backends import registry
from layerdiff.backends.base import Runtime, Settings
from layerdiff.backends.capabilities import EngineBuilder, Loader, Oracle, PrebuiltEngine
from layerdiff.backends.recipes import Expectation, LayerdiffRecipe, Recipe
from layerdiff.core.errors import Absent, InputError, Unavailable
from layerdiff.core.options import Options
from layerdiff.core.report import Side
from layerdiff.core.text import near_miss
from layerdiff.core.vocabulary import COARSE_FLOATS, Precision
from layerdiff.data.files import existing
from layerdiff.data.scratch import Scratch
from layerdiff.hosts.host import Host

DEFAULT_REFERENCE = _ORACLE = "ort:plain"
ESSENTIAL, _PREFERRED, EMULATOR = "ort", "trt", "emulate"


class Lack(Enum):
    """Why TensorRT cannot be used here."""

    NOT_INSTALLED = auto()
    NO_GPU = auto()
    BROKEN = auto()


@dataclass(frozen=True)
class Substitute:
    """No candidate was named, and TensorRT could not be it: the emulator was taken, or else the CPU runtime."""

    lack: Lack
    emulated: bool
    for_fp16_file: bool = False  # the emulator was taken because the CPU runtime would not round it


def open_runtime(settings: Settings) -> Runtime:
    runtime, options = registry.load(settings.name), settings.options
    builds_engines = issubclass(runtime, EngineBuilder)
    if options.like_trtexec and not builds_engines:
        raise InputError(
            f'--like-trtexec describes a TensorRT build, and "{settings.name}" makes none. Use --candidate '
            f"{_PREFERRED}, or give --precision in its place."
        )
    if settings.precision is Precision.INT8 and not (builds_engines and options.calibration_cache):
        raise InputError(
            "--precision int8 describes saved outputs or an engine; layerdiff does not calibrate. "
            "Give a quantized model as --candidate-model instead, or TensorRT's --calibration-cache."
        )
    if settings.host.is_far and not runtime.runs_far:
        raise InputError(f"{runtime.label} runs only in layerdiff's own interpreter. Leave out the other one.")
    if settings.provider_options and not runtime.takes_options:
        raise InputError(f'"{settings.name}" takes no provider options. They go with a provider, as in ort:cuda.')
    return runtime(settings)


def open_reference(name: str, options: Options, scratch: Scratch, host: Host) -> Runtime:
    precision = registry.load(name).reference_precision
    options = options.for_reference()
    return open_runtime(Settings(name, options, scratch, precision, None, host, options.reference_provider_options))


def open_candidate(
    name: str, options: Options, scratch: Scratch, host: Host, converted_to: Precision | None = None
) -> Runtime:
    # Whoever converts the models chooses their precision, and keeps of the user's only that TF32 is off.
    precision = None if converted_to and options.precision is not Precision.FP32 else options.precision
    return open_runtime(Settings(name, options, scratch, precision, converted_to, host, options.provider_options))


def open_default(
    options: Options, scratch: Scratch, host: Host, converted_to: Precision | None = None
) -> tuple[Runtime, Substitute | None]:
    """The candidate when none is named."""

    def opened(name: str) -> Runtime:
        return open_candidate(name, options, scratch, host, converted_to)

    if options.like_trtexec:  # that names it
        return opened(_PREFERRED), None
    try:
        preferred = opened(_PREFERRED)
    except Absent:
        lack = Lack.NOT_INSTALLED
    else:
        try:
            preferred.describe()
        except Unavailable as error:
            preferred.close()
            lack = Lack.NO_GPU if isinstance(error, Absent) else Lack.BROKEN
        else:
            return preferred, None
    emulated = (options.precision or converted_to) in COARSE_FLOATS
    if emulated and host.is_far:
        raise Absent(
            f"TensorRT cannot be used{host.where}, and an emulation would say nothing of that interpreter.",
            f"Name a runtime with --candidate. `{host.doctor}` lists them.",
        )
    return opened(EMULATOR if emulated else ESSENTIAL), Substitute(lack, emulated)


def open_for_fp16_file(options: Options, scratch: Scratch, substitute: Substitute) -> tuple[Runtime, Substitute]:
    """In place of the CPU runtime, which would approve a file that overflows on a GPU."""
    runtime = open_runtime(Settings(EMULATOR, options, scratch, converted_to=Precision.FP16))
    return runtime, Substitute(substitute.lack, emulated=True, for_fp16_file=True)


def open_oracle(options: Options, scratch: Scratch) -> Oracle:
    oracle = open_runtime(Settings(_ORACLE, options.for_reference(), scratch))
    assert isinstance(oracle, Oracle)
    return oracle


def open_loaders(options: Options, scratch: Scratch, host: Host) -> Iterator[Loader]:
    """The runtimes that `check` asks: first the one that must be there, then TensorRT if it is installed.

    A far interpreter need not have the first, which is then asked here.
    """
    try:
        essential = open_runtime(Settings(ESSENTIAL, options, scratch, host=host))
    except Absent:
        essential = open_runtime(Settings(ESSENTIAL, options, scratch))
    yield cast(Loader, essential)
    with contextlib.suppress(Absent):
        yield cast(Loader, open_runtime(Settings(_PREFERRED, options, scratch, host=host)))


def _engine_builder() -> type[EngineBuilder]:
    builder = registry.load(_PREFERRED)
    assert issubclass(builder, EngineBuilder)
    return builder


def open_engine_builder(options: Options, scratch: Scratch, host: Host, precision: Precision | None) -> EngineBuilder:
    return _engine_builder()(Settings(_PREFERRED, options, scratch, precision, host=host))


def is_engine(path: Path) -> bool:
    return _engine_builder().is_engine(path)


def open_engine(
    path: Path, options: Options, scratch: Scratch, host: Host, believed: Precision | None
) -> PrebuiltEngine:
    return _engine_builder().open_engine(path, Settings("engine", options, scratch, believed, host=host))


def recipe_for(side: Side, expectation: Expectation) -> Recipe:
    """From a report's description of a side, so it works for a saved run too."""
    if side.backend in ("file", "engine", "pytorch"):  # no runtime of their own; TensorRT is the likeliest one meant
        return _engine_builder().recipe(side, expectation)
    if registry.is_registered(side.backend) or registry.name_of_own(side.backend) or side.backend == registry.CALLABLE:
        return registry.load(side.backend).recipe(side, expectation)
    return LayerdiffRecipe(side, expectation)


def file_of(choice: Any, role: str) -> Path:
    """The file or folder that was given as a side, since it names no runtime."""
    if isinstance(choice, str) and not os.path.exists(choice) and not Path(choice).suffix:
        known = registry.names()
        raise InputError(
            f'The {role} "{choice}" is neither a file nor one of {", ".join(known)}.{near_miss(choice, known)}'
        )
    path = existing(choice, role)
    if path.suffix == ".onnx":
        raise InputError(f"The {role} {path} is a model, not a runtime or its outputs. Give it as --candidate-model.")
    return path
