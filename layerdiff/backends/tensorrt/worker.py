"""TensorRT, inside a worker. Every difference between its versions is here, found by feature and not by number."""

from __future__ import annotations

import glob
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from polygraphy import config as polygraphy_config
from polygraphy.backend import trt as loaders
from polygraphy.backend.trt.loader import BaseNetworkFromOnnx
from polygraphy.logger import G_LOGGER

from layerdiff.backends import cuda
from layerdiff.backends.samples import run_announced
from layerdiff.backends.tensorrt.corners import corners
from layerdiff.core.errors import InputError
from layerdiff.core.text import dims, near_miss
from layerdiff.data.dtypes import converted, dtype_named, is_foreign
from layerdiff.data.feedback import Feedback
from layerdiff.data.store import Store

if TYPE_CHECKING:
    from layerdiff.core.options import Shapes

sys.modules["torch"] = None  # type: ignore[assignment]  # or Polygraphy imports it, for seconds, to test each array
G_LOGGER.module_severity = G_LOGGER.ERROR
cuda.expose_runtime()

RTX = bool(polygraphy_config.USE_TENSORRT_RTX)
trt: Any = __import__("tensorrt_rtx" if RTX else "tensorrt")
_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}
_TIMED_RUNS = 50  # after as many to warm up


def _has_flag(name: str) -> bool:
    return not RTX and hasattr(trt.BuilderFlag, name)


def describe() -> dict[str, Any]:
    return {
        "version": trt.__version__,
        "rtx": RTX,
        "gpu": cuda.describe(),
        "cudart": cuda.find_runtime() if sys.platform == "linux" else "",
        "flags": [name.lower() for name in ("FP16", "BF16") if _has_flag(name)],
        "debug_tensors": hasattr(trt.INetworkDefinition, "mark_unfused_tensors_as_debug_tensors"),
    }


def _can_type_strongly() -> bool:
    return hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")


def _parse(model: bytes, folder: Path, typed: bool, debug: bool, plugins: Sequence[Path]) -> tuple[Any, Any, Any]:
    loaders.load_plugins(list(map(str, plugins)))
    strongly = _can_type_strongly() and (typed or not _has_flag("FP16"))
    builder, network, parser = BaseNetworkFromOnnx(strongly_typed=strongly)()
    # The path only tells the parser where external weights lie.
    loaders.util.check_onnx_parser_errors(parser, parser.parse(model, str(Path(folder, "model.onnx"))))
    if debug:
        network.mark_unfused_tensors_as_debug_tensors()
    return builder, network, parser


def parse(model: bytes, folder: Path) -> None:
    _parse(model, folder, True, False, ())


def _profile(network: Any, samples: Store | None, given: Mapping[str, Shapes]) -> Any:
    """Each input's least, usual and greatest shape: as given, else as the samples have them."""
    inputs = {tensor.name: tensor for tensor in map(network.get_input, range(network.num_inputs))}
    for bound, shapes in given.items():
        for name in shapes.keys() - inputs.keys():
            raise InputError(f'--{bound}-shapes names "{name}", which is no input.{near_miss(name, inputs)}')
    profile = loaders.Profile()
    if samples is None:
        return profile
    seen = {
        name: [
            np.atleast_1d(samples.get(name, each)).tolist() if tensor.is_shape_tensor else samples.shape(name, each)
            for each in range(len(samples))
        ]
        for name, tensor in inputs.items()
        if name in samples
    }
    for name, (least, most) in corners(seen, keep_sums=not any(given.values())).items():
        usual: Any = given["opt"].get(name)
        if any(len(shapes.get(name, least)) != len(least) for shapes in given.values()):
            raise InputError(f'A shape given for "{name}" has another rank than its samples, {dims(most)}. Match it.')
        low: Any = given["min"].get(name, least if usual is None else np.minimum(least, usual))
        high: Any = given["max"].get(name, most if usual is None else np.maximum(most, usual))
        usual = most if usual is None else usual
        if (np.minimum(least, usual) < low).any() or (np.maximum(most, usual) > high).any():
            raise InputError(
                f'The shapes of "{name}", {dims(least)} to {dims(most)} and best at {dims(usual)}, do not lie '
                f"between {dims(low)} and {dims(high)}. Widen --min-shapes or --max-shapes."
            )
        profile.add(glob.escape(name), *([int(size) for size in shape] for shape in (low, usual, high)))
    return profile


def _build(
    samples: Store | None,
    model: bytes,
    folder: Path,
    precision: str | None,
    narrow: Sequence[str],
    quantized: bool,
    shapes: Mapping[str, Shapes],
    workspace: int | None,
    plugins: Sequence[Path],
    cache: Path | None,
    debug: bool,
) -> Any:
    """`narrow` lists the 16-bit types in the graph; `precision` is a builder flag to set."""
    typed = bool(narrow) and precision not in ("fp16", "bf16")
    parsed = _parse(model, folder, typed, debug, plugins)
    timings = str(cache) if cache and not RTX and hasattr(trt.IBuilderConfig, "create_timing_cache") else None
    common = {
        "profiles": [_profile(parsed[1], samples, shapes)],
        "memory_pool_limits": {trt.MemoryPoolType.WORKSPACE: workspace} if workspace else None,
        "profiling_verbosity": trt.ProfilingVerbosity.DETAILED,
        "load_timing_cache": timings,
    }
    if RTX:
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        config = CreateConfigRTX(use_gpu=True, **common)
    elif not _has_flag("FP16") or (typed and _can_type_strongly()):
        config = loaders.CreateConfig(tf32=precision != "fp32", **common)
    else:
        config = loaders.CreateConfig(
            tf32=precision != "fp32",
            fp16=precision == "fp16" or "fp16" in narrow,
            bf16=precision == "bf16",
            int8=quantized,
            precision_constraints="obey" if typed else None,
            **common,
        )
    return loaders.engine_from_network(parsed, config, save_timing_cache=timings)


def _engine(samples: Store | None, engine: Path | None = None, **settings: Any) -> Any:
    if engine is None:
        return _build(samples, **settings)
    loaders.load_plugins(list(map(str, settings["plugins"])))
    # Polygraphy's loader lets an engine run host code of its own, which looking at one should never do.
    logger = loaders.get_trt_logger()
    trt.init_libnvinfer_plugins(logger, "")
    loaded = trt.Runtime(logger).deserialize_cuda_engine(engine.read_bytes())
    if loaded is None:
        raise RuntimeError("The engine could not be deserialized.")
    return loaded


def _dtype(engine: Any, name: str) -> np.dtype[Any]:
    kind = engine.get_tensor_dtype(name).name
    return dtype_named(_DTYPES.get(kind, kind.lower()))


def _names(engine: Any, mode: Any) -> list[str]:
    return [
        name
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        if engine.get_tensor_mode(name) == mode
    ]


def _feeds(engine: Any, sample: Mapping[str, Any]) -> dict[str, Any]:
    feeds = {}
    for name in _names(engine, trt.TensorIOMode.INPUT):
        if name not in sample:
            raise InputError(
                f'The engine takes "{name}", which the model does not. Give the model that it was built from.'
            )
        array = np.array(converted(sample[name], _dtype(engine, name)), order="C")  # before version 10, int64 is int32
        feeds[name] = array.view(f"int{8 * array.itemsize}") if is_foreign(array.dtype) else array
    return feeds


def _results(runner: Any, sample: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    engine = runner.engine
    dtypes = {name: _dtype(engine, name) for name in _names(engine, trt.TensorIOMode.OUTPUT)}
    raw = any(map(is_foreign, dtypes.values()))  # Polygraphy has no NumPy type for these
    for name, value in runner.infer(_feeds(engine, sample), check_inputs=False, return_raw_buffers=raw).items():
        if not isinstance(value, np.ndarray):
            if not raw:
                raise InputError(f'The engine returns "{name}" in a vectorized layout. Build it with linear outputs.')
            value = (
                value.array[: int(np.prod(value.shape)) * dtypes[name].itemsize]
                .view(dtypes[name])
                .reshape(tuple(value.shape))
            )
        yield name, value


def _layers(engine: Any) -> str:
    return engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)


def _latency(runner: Any) -> float:
    """Milliseconds for one inference on inputs that are already on the device."""
    times = []
    for _ in range(2 * _TIMED_RUNS):
        start = time.perf_counter()
        runner.context.execute_async_v3(runner.stream.ptr)
        runner.stream.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[_TIMED_RUNS:])


def _layer_times(runner: Any) -> dict[str, float]:
    times: dict[str, list[float]] = defaultdict(list)

    class Profiler(trt.IProfiler):
        def report_layer_time(self, name: str, milliseconds: float) -> None:
            times[name].append(milliseconds)

    runner.context.profiler = Profiler()
    _latency(runner)
    return {name: statistics.median(values) for name, values in times.items()}


def run(
    inputs: Path, target: Path, describe: bool, timed: bool, profiled: bool, feedback: Feedback | None, **settings: Any
) -> dict[str, Any]:
    samples = Store.open(inputs)
    engine = _engine(samples, **settings)
    with loaders.TrtRunner(engine) as runner:
        run_announced(lambda feed: _results(runner, feed), samples, target, feedback)
        return {
            "layers": _layers(engine) if describe else None,
            "latency": _latency(runner) if timed else None,
            "times": _layer_times(runner) if profiled else None,
        }


def examine(profiled: bool, **settings: Any) -> dict[str, Any]:
    """An engine's description and, on zeros of its best shapes, its timing."""
    engine = _engine(None, **settings)
    facts: dict[str, Any] = {"layers": _layers(engine), "latency": None, "times": None}
    if profiled:
        sample = {}
        for name in _names(engine, trt.TensorIOMode.INPUT):
            shape = tuple(engine.get_tensor_shape(name))
            sample[name] = np.zeros(tuple(engine.get_tensor_profile_shape(name, 0)[1]) if -1 in shape else shape)
        with loaders.TrtRunner(engine) as runner:
            list(_results(runner, sample))
            facts["latency"] = _latency(runner)
            facts["times"] = _layer_times(runner)
    return facts
