"""ONNX Runtime, inside a worker."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from polygraphy.backend.onnxrt import OnnxrtRunner

from layerdiff.backends import cuda
from layerdiff.backends.ort import runner
from layerdiff.backends.samples import run_announced
from layerdiff.core.errors import InputError, Unavailable
from layerdiff.core.text import listing, near_miss, shortened
from layerdiff.data.dtypes import dtype_named
from layerdiff.data.feedback import Feed, Feedback
from layerdiff.data.store import Store
from layerdiff.hosts import machine

sys.modules["torch"] = None  # type: ignore[assignment]  # or Polygraphy imports it, for seconds, to test each array

# Before this version, the weights of a model that comes as bytes are looked for in the working folder. It takes an
# unknown setting without a word, so this cannot be found out by trying.
_IGNORES_WEIGHT_FOLDER = tuple(map(int, ort.__version__.split(".")[:2])) < (1, 23)
_VENDORS = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x8086: "Intel"}  # by PCI number, which is all that Linux tells
_KERNEL = "_kernel_time"  # ends the name of a node's event in a profile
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


def providers() -> list[str]:
    """The names that `ort:NAME` may have here, but for the CPU's. Azure's runs no node itself."""
    built_in = [runner.short(each).lower() for each in ort.get_available_providers()]
    return [name for name in dict.fromkeys([*built_in, *runner.plugin_packages()]) if name not in ("cpu", "azure")]


def describe(provider: str, options: Mapping[str, str]) -> dict[str, Any]:
    try:
        name, device = runner.find(provider, options)
        if runner.short(name) != "CPU":
            runner.check_start(provider, options)
    except runner.CannotStart as error:
        others, advice = providers(), "Run `layerdiff doctor` to see what is missing."
        if provider not in others:
            advice = f"It has {listing(['cpu', *others], 8)}.{near_miss(provider, [*others, 'plain'])} {advice}"
        raise Unavailable(shortened(str(error), 400), advice) from None
    gpu = cuda.describe() if runner.short(name) in ("CUDA", "Tensorrt") else None
    return {
        "version": ort.__version__,
        "provider": runner.short(name),
        "plugin": device and device.ep_metadata.get("version"),
        "device": gpu["name"] if gpu else device and _name_of(device.device),
        "kind": device and device.device.type.name,
        "memory": gpu and gpu["memory"],
        "installation": machine.installation(),
    }


def _name_of(hardware: Any) -> str:
    vendor = hardware.vendor or _VENDORS.get(hardware.vendor_id, "")
    return hardware.metadata.get("Description") or f"{vendor} {hardware.type.name}".strip()


def _register(options: Any, library: Path) -> None:
    try:
        options.register_custom_ops_library(str(library))
    except Exception as error:
        words = shortened(str(error).rpartition("with error: ")[2].strip(), 300)
        raise InputError(
            f"ONNX Runtime cannot load the --ops file {library}: {words}\n"
            "Give a library of custom operators for it, or a .py file. A TensorRT plugin goes in --plugins."
        ) from None


def _session(
    model: bytes,
    folder: Path | None = None,
    level: str = "ORT_DISABLE_ALL",
    disabled: Sequence[str] = (),
    provider: str = "cpu",
    provider_options: Mapping[str, str] | None = None,
    profile: Path | None = None,
    verbose: bool = False,
    exact_integers: bool = False,
    repeated: bool = False,
    packed: bool = True,
    libraries: Sequence[Path] = (),
) -> Any:
    options = ort.SessionOptions()
    for library in libraries:
        _register(options, library)
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.log_severity_level = 1 if verbose else 4
    options.enable_cpu_mem_arena = repeated  # an arena never gives back what a marked run took
    options.enable_mem_pattern = False
    if (level, provider) == ("ORT_DISABLE_ALL", "cpu"):
        # In the file's order. Its default one widens or rounds every weight first, and so holds them all at once.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(repeated)))  # else others are at work
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not packed:
        options.add_session_config_entry("session.disable_prepacking", "1")
    if exact_integers:
        options.add_session_config_entry("session.x64quantprecision", "1")
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    with _inside(folder if _IGNORES_WEIGHT_FOLDER else None):
        return runner.open_session(model, options, provider, provider_options or {}, disabled)


@contextlib.contextmanager
def _inside(folder: Path | None) -> Iterator[None]:
    home = os.getcwd() if folder else None
    try:
        if folder:
            os.chdir(folder)
        yield
    finally:
        if home:
            os.chdir(home)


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
        results = {node.name: _from_value(value, node.type) for node, value in zip(outputs, values)}
        # An input that is also an output comes back as a view of memory that nothing would keep alive.
        return {name: feeds.get(name, value) for name, value in results.items()}
    if any(isinstance(value, list) for value in feeds.values()):  # Polygraphy's runner takes no sequences
        return dict(zip((node.name for node in outputs), session.run(None, feeds)))
    with OnnxrtRunner(session) as active:
        return active.infer(feeds, check_inputs=False)


_kept: list[tuple[Mapping[str, Any], Any]] = []  # the last session with its settings, if it was to be repeated


def _new_or_kept(settings: Mapping[str, Any]) -> Any:
    if _kept and _kept[0][0] == settings:
        return _kept[0][1]
    _kept.clear()
    session = _session(**settings)
    if settings.get("repeated"):
        _kept.append((settings, session))
    return session


def _kernels(session: Any) -> list[tuple[str, str, str]]:
    """Ends the profile. Each kernel that has run, with its operator and its provider."""
    path = Path(session.end_profiling())
    events = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)
    path.unlink()
    ran = [each for each in events if each["cat"] == "Node" and each["name"].endswith(_KERNEL)]
    found = ((each["name"][: -len(_KERNEL)], each["args"]["op_name"], each["args"]["provider"]) for each in ran)
    return [(name, op, runner.short(provider)) for name, op, provider in dict.fromkeys(found)]


def run(inputs: Path, target: Path, feedback: Feedback | None, **settings: Any) -> list[tuple[str, str, str]]:
    """With a `profile`, it returns the kernels of the first sample."""
    session = _new_or_kept(settings)
    profiles: list[list[tuple[str, str, str]]] = []

    def results(feed: Feed) -> Iterator[tuple[str, Any]]:
        outputs = _infer(session, runner.in_input_types(session, feed))
        if settings.get("profile") and not profiles:
            profiles.append(_kernels(session))
        while outputs:
            yield outputs.popitem()

    run_announced(results, Store.open(inputs), target, feedback)
    return profiles[0] if profiles else []


def load(**settings: Any) -> None:
    _session(**settings)


_small_session = functools.lru_cache(maxsize=16)(_session)


def evaluate(model: bytes, feeds: Mapping[str, Any], libraries: tuple[Path, ...] = ()) -> dict[str, Any]:
    return dict(_infer(_small_session(model, libraries=libraries), feeds))
