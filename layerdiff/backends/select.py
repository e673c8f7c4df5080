"""From what the user typed to a backend. One that was named never gives way to another."""

import os
from pathlib import Path
from typing import Any

from layerdiff.backends import trt
from layerdiff.backends.base import Backend
from layerdiff.backends.emulate import Emulator
from layerdiff.backends.ort import OnnxRuntime
from layerdiff.core.errors import BackendError, InputError
from layerdiff.core.options import Options
from layerdiff.core.text import near_miss
from layerdiff.data.files import existing, head
from layerdiff.data.scratch import Scratch

NAMES = ("trt", "ort", "ort:plain", "ort:cuda", "ort:tensorrt", "emulate")


def is_engine(path: Path) -> bool:
    return path.is_file() and (path.suffix in (".engine", ".plan", ".trt") or head(path).startswith((b"ptrt", b"ftrt")))


def is_name(choice: Any) -> bool:
    return isinstance(choice, str) and choice in NAMES


def named(name: str, options: Options, scratch: Scratch, precision: str | None) -> Backend:
    if precision == "int8":
        raise InputError(
            "--precision int8 describes saved outputs or an engine; layerdiff does not calibrate. "
            "Give a quantized model as --candidate-model instead."
        )
    if name == "trt":
        return trt.TensorRT(options, scratch, precision)
    return (
        Emulator(options, scratch, precision) if name == "emulate" else OnnxRuntime(name, options, scratch, precision)
    )


def default(options: Options, scratch: Scratch, precision: str | None, *, emulate: bool = False) -> tuple[Backend, str]:
    """The candidate when none is named, and a sentence on why if it is not TensorRT."""
    reason = "TensorRT is not installed"
    if trt.installed():
        backend = named("trt", options, scratch, precision)
        try:
            backend.traits()
        except BackendError as error:
            backend.close()
            reason = "There is no NVIDIA GPU" if isinstance(error, trt.NoTensorRT) else "TensorRT cannot be imported"
        else:
            return backend, ""
    if emulate or precision in ("tf32", "fp16", "bf16"):
        said = (
            f"{reason}, so the candidate is an emulation on the CPU. "
            "It shows what rounding costs, not TensorRT's faults."
        )
        return named("emulate", options, scratch, precision), said
    return named(
        "ort", options, scratch, precision
    ), f"{reason}, so the candidate is ONNX Runtime with its optimizations."


def file_of(choice: Any, role: str) -> Path:
    if isinstance(choice, str) and not os.path.exists(choice) and not Path(choice).suffix:
        raise InputError(
            f'The {role} "{choice}" is neither a file nor one of {", ".join(NAMES)}.{near_miss(choice, NAMES)}'
        )
    path = existing(choice, role)
    if path.suffix == ".onnx":
        raise InputError(f"The {role} {path} is a model, not a runtime or its outputs. Give it as --candidate-model.")
    return path
