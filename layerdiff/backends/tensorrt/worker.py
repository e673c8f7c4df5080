"""TensorRT, inside a worker: the calls that layerdiff makes."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from polygraphy.backend import trt as loaders

from layerdiff.backends import cuda
from layerdiff.backends.samples import run_announced
from layerdiff.backends.tensorrt import builder
from layerdiff.backends.tensorrt.bindings import features, trt
from layerdiff.backends.tensorrt.plan_file import read_engine
from layerdiff.backends.tensorrt.runner import Runner, layers_of, usual_sample
from layerdiff.data.feedback import Feedback
from layerdiff.data.store import Store

_NEEDS_A_CONTEXT = "due to dynamic shapes"


def describe() -> dict[str, Any]:
    return {**features(), "gpu": cuda.describe(), "cudart": cuda.find_runtime() if sys.platform == "linux" else ""}


def parse(model: bytes, folder: Path) -> None:
    builder.parse(model, folder, strongly_typed=True)


def _load(path: Path) -> Any:
    """Polygraphy's loader lets an engine run host code of its own, which looking at one should never do."""
    logger = loaders.get_trt_logger()
    trt.init_libnvinfer_plugins(logger, "")
    engine = trt.Runtime(logger).deserialize_cuda_engine(read_engine(path))
    if engine is None:
        raise RuntimeError("The engine could not be deserialized.")
    return engine


def _facts(runner: Runner, describe: bool, timed: bool, profiled: bool) -> dict[str, Any]:
    return {
        "layers": layers_of(runner.engine, runner.context) if describe else None,
        "latency": runner.latency() if timed else None,
        "times": runner.layer_times() if profiled else None,
    }


def run(
    inputs: Path,
    target: Path,
    describe: bool,
    timed: bool,
    profiled: bool,
    feedback: Feedback | None,
    plugins: Sequence[Path],
    engine: Path | None = None,
    scales: Mapping[str, float | None] | None = None,
    **building: Any,
) -> dict[str, Any]:
    """Of the engine in that file, or else of one that is built now."""
    samples = Store.open(inputs)
    loaders.load_plugins(list(map(str, plugins)))
    with loaders.TrtRunner(builder.build_engine(samples, **building) if engine is None else _load(engine)) as active:
        runner = Runner(active, scales or {}, is_ours=engine is None)
        run_announced(runner.results, samples, target, feedback)
        return _facts(runner, describe, timed, profiled)


def examine(engine: Path, profiled: bool, plugins: Sequence[Path]) -> dict[str, Any]:
    """An engine's description and, on zeros of its best shapes, its timing."""
    loaders.load_plugins(list(map(str, plugins)))
    loaded = _load(engine)
    if not profiled and _NEEDS_A_CONTEXT not in (layers := layers_of(loaded)):  # which takes seconds, and memory
        return {"layers": layers, "latency": None, "times": None}
    with loaders.TrtRunner(loaded) as active:
        runner = Runner(active, {}, is_ours=False)
        if profiled:
            list(runner.results(usual_sample(loaded)))
        else:
            runner.set_shapes(usual_sample(loaded))
        return _facts(runner, True, profiled, profiled)
