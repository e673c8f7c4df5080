"""OpenVINO, inside a worker."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerdiff.backends.samples import run_announced
from layerdiff.data.dtypes import dtype_named
from layerdiff.data.feedback import Feedback
from layerdiff.data.store import Store

# Importing OpenVINO imports its model converter, which reports each import to its makers. Neither is needed here.
sys.modules["openvino_telemetry"] = sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
ov: Any = __import__("openvino")
_ops = ov.opset13 if hasattr(ov, "opset13") else ov.runtime.opset13  # where they were before 2025

_DEVICE = "CPU"
_PRECISION = "INFERENCE_PRECISION_HINT"
# The types that NumPy lacks. OpenVINO hands their bits over as another type of the same width.
_EXOTIC = {"bf16": "bfloat16", "f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2", "f8e8m0": "float8_e8m0fnu"}


def _has_bf16(core: Any) -> bool:
    """Without kernels, OpenVINO falls back without a word, or takes the hint and then fails on a product."""
    ones = np.ones((8, 8), np.float32)
    x = _ops.parameter(ones.shape, ov.Type.f32)
    product = ov.Model([_ops.matmul(x, ones, False, False)], [x])
    try:
        trial = core.compile_model(product, _DEVICE, {_PRECISION: "bf16"})
        trial(ones)
    except RuntimeError:
        return False
    return bool(trial.get_property(_PRECISION) == ov.Type.bf16)


def describe() -> dict[str, Any]:
    core = ov.Core()
    return {
        "version": ov.get_version().partition("-")[0],
        "device": core.get_property(_DEVICE, "FULL_DEVICE_NAME").strip(),
        "default": core.get_property(_DEVICE, _PRECISION).get_type_name(),
        "has_bf16": _has_bf16(core),
    }


def _compile(model: bytes, folder: Path, hint: str | None) -> Any:
    config = {} if hint is None else {_PRECISION: hint}
    if hint == "f32":
        config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"  # or operands of quantized weights are rounded to 8 bits
    core, home = ov.Core(), os.getcwd()
    os.chdir(folder)  # where it looks for the external weights of a model that is given as bytes
    try:
        return core.compile_model(core.read_model(model), _DEVICE, config)
    finally:
        os.chdir(home)


def _check_width(port: Any) -> None:
    if port.element_type.bitwidth < 8:
        raise TypeError(f'"{port.any_name}" has {port.element_type.bitwidth}-bit values, which OpenVINO packs.')


def _to_tensor(port: Any, value: Any) -> Any:
    if value.dtype.kind in "US":
        return ov.Tensor(value)
    _check_width(port)
    tensor = ov.Tensor(port.element_type, list(value.shape))
    kind = port.element_type.get_type_name()
    tensor.data[...] = value.view(tensor.data.dtype) if kind in _EXOTIC else value
    return tensor


def _from_tensor(port: Any, tensor: Any) -> Any:
    kind = tensor.element_type.get_type_name()
    if kind == "string":
        return tensor.str_data
    _check_width(port)
    return tensor.data.view(dtype_named(_EXOTIC[kind])) if kind in _EXOTIC else np.asarray(tensor.data)


def _infer(compiled: Any, request: Any, sample: Mapping[str, Any], outputs: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Where OpenVINO drops a node that changes nothing, one tensor has the names of two."""
    for port in compiled.inputs:
        [name] = port.get_names() & sample.keys()
        request.set_tensor(port, _to_tensor(port, sample[name]))
    request.start_async()  # `infer` would also copy every output
    request.wait()
    for index, (name, port) in enumerate(zip(outputs, compiled.outputs)):
        yield name, _from_tensor(port, request.get_output_tensor(index))


def run(
    model: bytes,
    folder: Path,
    outputs: Sequence[str],
    hint: str | None,
    inputs: Path,
    target: Path,
    feedback: Feedback | None,
) -> None:
    """`outputs` names the model's outputs in their order."""
    compiled, samples = _compile(model, folder, hint), Store.open(inputs)
    request = compiled.create_infer_request()
    run_announced(lambda feed: _infer(compiled, request, feed, outputs), samples, target, feedback)
