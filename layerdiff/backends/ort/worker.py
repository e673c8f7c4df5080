"""ONNX Runtime, inside a worker."""

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from polygraphy.backend.onnxrt import OnnxrtRunner

from layerdiff.backends.samples import run_announced
from layerdiff.core.errors import InputError, Unavailable
from layerdiff.data.feedback import Feed, Feedback
from layerdiff.data.store import Store, dtype_named

sys.modules["torch"] = None  # type: ignore[assignment]  # or Polygraphy imports it, for seconds, to test each array

Providers = Sequence[tuple[str, dict[str, str]]]
_CPU: Providers = (("CPUExecutionProvider", {}),)
_FLOATS = {"tensor(float16)": np.float16, "tensor(float)": np.float32}
# The types that NumPy lacks: ONNX Runtime's name, then ours, ONNX's number and the bits of one element.
_EXOTIC = {
    "tensor(bfloat16)": ("bfloat16", 16, 16),
    "tensor(float8e4m3fn)": ("float8_e4m3fn", 17, 8),
    "tensor(float8e4m3fnuz)": ("float8_e4m3fnuz", 18, 8),
    "tensor(float8e5m2)": ("float8_e5m2", 19, 8),
    "tensor(float8e5m2fnuz)": ("float8_e5m2fnuz", 20, 8),
    "tensor(uint4)": ("uint4", 21, 4),
    "tensor(int4)": ("int4", 22, 4),
    "tensor(float4e2m1)": ("float4_e2m1fn", 23, 4),
    "tensor(float8e8m0)": ("float8_e8m0fnu", 24, 8),
    "tensor(uint2)": ("uint2", 25, 2),
    "tensor(int2)": ("int2", 26, 2),
}


def describe() -> dict[str, Any]:
    return {"version": ort.__version__, "providers": ort.get_available_providers()}


def _register(options: Any, library: str) -> None:
    try:
        options.register_custom_ops_library(library)
    except Exception as error:
        words = str(error).rpartition("with error: ")[2].strip()[:300]
        raise InputError(
            f"ONNX Runtime cannot load the --ops file {library}: {words}\n"
            "Give a library of custom operators for it, or a .py file. A TensorRT plugin goes in --plugins."
        ) from None


def _session(
    model: bytes,
    folder: str = "",
    level: str = "ORT_DISABLE_ALL",
    disabled: Sequence[str] = (),
    providers: Providers = _CPU,
    verbose: bool = False,
    exact_integers: bool = False,
    repeated: bool = False,
    libraries: Sequence[str] = (),
) -> Any:
    options = ort.SessionOptions()
    for library in libraries:
        _register(options, library)
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.log_severity_level = 1 if verbose else 4
    options.enable_cpu_mem_arena = repeated  # an arena never gives back what a marked run took
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(repeated)))  # else others are at work
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if exact_integers:
        options.add_session_config_entry("session.x64quantprecision", "1")
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    wanted = providers[0][0]
    if wanted != _CPU[0][0]:
        with contextlib.suppress(Exception):  # finds CUDA in NVIDIA's wheels; the check below covers any failure
            ort.preload_dlls()
    try:
        session = ort.InferenceSession(
            model, options, list(providers), disabled_optimizers=set(disabled), enable_fallback=0
        )
    except Exception as error:
        if wanted != _CPU[0][0] and (cause := re.search(r"(CUDA failure|Failed to load|Please install).*", str(error))):
            raise Unavailable(f"{wanted} cannot start:", "Run `layerdiff doctor`.", cause[0][:300]) from None
        raise
    if session.get_providers()[0] != wanted:
        raise Unavailable(
            f"ONNX Runtime could not start {wanted} and fell back to {session.get_providers()[0]}, whose numbers "
            "would say nothing about it.",
            "Run `layerdiff doctor` to see what is missing, or use --candidate ort.",
        )
    return session


def _to_value(array: Any, kind: str) -> Any:
    if kind not in _EXOTIC:
        return ort.OrtValue.ortvalue_from_numpy(np.require(array, requirements="C"))
    _, number, bits = _EXOTIC[kind]
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if bits < 8:
        fields = np.resize(data, (-(-data.size * bits // 8), 8 // bits)) & (2**bits - 1)
        data = np.bitwise_or.reduce(fields << np.arange(0, 8, bits, dtype=np.uint8), axis=1)
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), number)
    ctypes.memmove(value.data_ptr(), data.ctypes.data, data.size)
    return value


def _from_value(value: Any, kind: str) -> Any:
    if kind not in _EXOTIC:
        return value.numpy()
    name, _, bits = _EXOTIC[kind]
    count = int(np.prod(value.shape()))
    data = np.frombuffer(ctypes.string_at(value.data_ptr(), -(-count * bits // 8)), np.uint8)
    if bits < 8:
        data = ((data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)).reshape(-1)[:count]
    return data.view(dtype_named(name)).reshape(value.shape())


def _infer(session: Any, feeds: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {node.name: node.type for node in (*session.get_inputs(), *session.get_overridable_initializers())}
    feeds = {name: value for name, value in feeds.items() if name in kinds}
    outputs = session.get_outputs()
    if any(kind in _EXOTIC for kind in (*kinds.values(), *(node.type for node in outputs))):
        values = session.run_with_ort_values(None, {name: _to_value(x, kinds[name]) for name, x in feeds.items()})
        results = {node.name: _from_value(value, node.type) for node, value in zip(outputs, values, strict=True)}
        # An input that is also an output comes back as a view of memory that nothing would keep alive.
        return {name: feeds.get(name, value) for name, value in results.items()}
    if any(isinstance(value, list) for value in feeds.values()):  # Polygraphy's runner takes no sequences
        return dict(zip((node.name for node in outputs), session.run(None, feeds), strict=True))
    with OnnxrtRunner(session) as runner:
        return runner.infer(feeds, check_inputs=False)


_kept: list[tuple[Mapping[str, Any], Any]] = []  # the last session with its settings, if it was to be repeated


def _new_or_kept(settings: Mapping[str, Any]) -> Any:
    if _kept and _kept[0][0] == settings:
        return _kept[0][1]
    _kept.clear()
    session = _session(**settings)
    if settings.get("repeated"):
        _kept.append((settings, session))
    return session


def run(inputs: Path, target: Path, feedback: Feedback | None, **settings: Any) -> None:
    session = _new_or_kept(settings)
    # A candidate's model that was converted with its inputs takes them in its own float type.
    floats = {node.name: _FLOATS[node.type] for node in session.get_inputs() if node.type in _FLOATS}

    def results(feed: Feed) -> Iterator[tuple[str, Any]]:
        retyped = {name: feed[name].astype(kind, copy=False) for name, kind in floats.items() if name in feed}
        outputs = _infer(session, {**feed, **retyped})
        while outputs:
            yield outputs.popitem()

    run_announced(results, Store.open(inputs), target, feedback)


def load(**settings: Any) -> None:
    _session(**settings)


_small_session = functools.lru_cache(maxsize=16)(_session)


def evaluate(model: bytes, feeds: Mapping[str, Any], libraries: tuple[str, ...] = ()) -> dict[str, Any]:
    return dict(_infer(_small_session(model, libraries=libraries), feeds))
