"""An engine at work, in a worker: its profiles, its bindings' types and formats, its description and its times."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from polygraphy.backend import trt as loaders
from polygraphy.common import FormattedArray

from layerdiff.backends.tensorrt.bindings import numpy_type, trt
from layerdiff.backends.tensorrt.corners import lies_between
from layerdiff.backends.tensorrt.layouts import LAYOUTS, LINEAR, Layout
from layerdiff.core.errors import InputError
from layerdiff.core.text import dims
from layerdiff.data.dtypes import converted, is_foreign

_TIMED_RUNS = 50  # after as many to warm up


def _names(engine: Any, mode: Any) -> list[str]:
    names = map(engine.get_tensor_name, range(engine.num_io_tensors))
    return [name for name in names if engine.get_tensor_mode(name) == mode]


def inputs_of(engine: Any) -> list[str]:
    return _names(engine, trt.TensorIOMode.INPUT)


def _is_open(engine: Any, name: str) -> bool:
    return -1 in tuple(engine.get_tensor_shape(name)) or engine.is_shape_inference_io(name)


def _bounds(engine: Any, name: str, profile: int) -> list[list[int]]:
    """An input's least, usual and greatest shape, or a shape tensor's values. Of those, 8.6 gives only the first."""
    if not engine.is_shape_inference_io(name):
        bounds = engine.get_tensor_profile_shape(name, profile)
    elif hasattr(engine, "get_tensor_profile_values"):
        bounds = engine.get_tensor_profile_values(profile, name)
    else:
        bounds = engine.get_profile_shape_input(profile, name)
    return [list(each) for each in bounds]


def usual_sample(engine: Any) -> dict[str, Any]:
    """Zeros of the shapes that its first profile is best at, in the engine's own types."""
    sample = {}
    for name in inputs_of(engine):
        shape, dtype = tuple(engine.get_tensor_shape(name)), numpy_type(engine.get_tensor_dtype(name))
        if engine.is_shape_inference_io(name):
            sample[name] = np.resize(np.array(_bounds(engine, name, 0)[1], dtype), shape)
        else:
            sample[name] = np.zeros(_bounds(engine, name, 0)[1] if -1 in shape else shape, dtype)
    return sample


def layers_of(engine: Any, context: Any = None) -> str:
    """Where shapes are open, only a context that has been given some shows the tensors' types."""
    inspector = engine.create_engine_inspector()
    if context is not None:
        inspector.execution_context = context
    return inspector.get_engine_information(trt.LayerInformationFormat.JSON)


class Runner:
    """Polygraphy's runner, for samples as the model takes them.

    `scales` has the model's float inputs and outputs, which an engine may hold as INT8: each with its step, if known.
    """

    def __init__(self, runner: Any, scales: Mapping[str, float | None], *, is_ours: bool) -> None:
        self._runner, self._scales = runner, scales
        self._is_ours = is_ours  # built for these samples, so its one profile is not the user's to fix
        self.engine, self.context = runner.engine, runner.context
        self._feeds: dict[str, Any] = {}  # TensorRT reads a shape tensor from where it lies, in each later run too
        self._outputs = _names(self.engine, trt.TensorIOMode.OUTPUT)

    def set_shapes(self, sample: Mapping[str, Any]) -> None:
        """With no run, and in the first profile that admits them."""
        engine = self.engine
        for name in set(inputs_of(engine)).difference(sample):
            raise InputError(
                f'The engine takes "{name}", which the model does not. Give the model that it was built from.'
            )
        self._feeds = {name: self._in_own_type(name, sample[name]) for name in inputs_of(engine)}
        if not self._is_ours and (profile := self._profile()) != self.context.active_optimization_profile:
            self._runner.set_profile(profile)
        for name, array in self._feeds.items():
            if engine.is_shape_inference_io(name):
                self.context.set_tensor_address(name, array.ctypes.data)
            elif _is_open(engine, name):
                self.context.set_input_shape(name, array.shape)

    def results(self, sample: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        self.set_shapes(sample)
        feeds = {name: self._formatted(name, array) for name, array in self._feeds.items()}
        # Polygraphy has no NumPy type for some, and reads only some formats rightly. It then leaves all to us.
        raw = any(is_foreign(self._dtype(name)) or self._format(name) != LINEAR for name in self._outputs)
        results = self._runner.infer(feeds, check_inputs=False, copy_outputs_to_host=not raw, return_raw_buffers=raw)
        for name, value in results.items():
            if name in self._outputs:
                value = self._linear(name, value) if raw else value
                is_codes = value.dtype == np.int8 and name in self._scales
                value = np.asarray(value * np.float32(self._step(name, "returns"))) if is_codes else value
            yield name, value

    def _dtype(self, name: str) -> np.dtype[Any]:
        return numpy_type(self.engine.get_tensor_dtype(name))

    def _format(self, name: str) -> str:
        return loaders.util.get_tensor_format(self.engine, self.context, name).name

    def _layout(self, name: str) -> Layout:
        if (layout := LAYOUTS.get(self._format(name))) is None:
            raise InputError(f'The engine holds "{name}" as {self._format(name)}. Build it with a linear format.')
        return layout

    def _step(self, name: str, verb: str) -> float:
        if (step := self._scales.get(name)) is None:
            raise InputError(
                f'The engine {verb} "{name}" as INT8, and does not tell its scale. Give the --calibration-cache '
                "that it was built with, or build it with float inputs and outputs."
            )
        return step

    def _in_own_type(self, name: str, array: Any) -> Any:
        dtype = self._dtype(name)
        if name in self._scales and dtype == np.int8:
            array = np.clip(np.rint(converted(array, np.float32) / np.float32(self._step(name, "takes"))), -128, 127)
        elif name in self._scales and dtype.kind in "iu" and (converted(array, dtype) != array).any():
            raise InputError(
                f'The engine takes "{name}" as {dtype}, and the samples hold other numbers. '
                "Give the model that it was built from."
            )
        array = np.array(converted(array, dtype), order="C")  # before version 10, int64 is int32
        return array.view(f"int{8 * array.itemsize}") if is_foreign(array.dtype) else array

    def _profile(self) -> int:
        engine, misses = self.engine, []
        for profile in range(engine.num_optimization_profiles):
            miss = next(filter(None, (self._miss(name, profile) for name in self._feeds)), None)
            if miss is None:
                return profile
            misses.append(miss)
        raise InputError(
            f"The engine does not take this sample: {'; '.join(dict.fromkeys(misses))}. "
            "Give samples of such shapes, or --shapes for random ones."
        )

    def _miss(self, name: str, profile: int) -> str | None:
        engine, array = self.engine, self._feeds[name]
        sizes: Sequence[int] = array.reshape(-1).tolist() if engine.is_shape_inference_io(name) else array.shape
        if not _is_open(engine, name):
            shape = tuple(engine.get_tensor_shape(name))
            return None if shape == array.shape else f'"{name}" is {dims(sizes)}, and has to be {dims(shape)}'
        low, _, high = _bounds(engine, name, profile)
        if lies_between(sizes[: len(low)] if engine.is_shape_inference_io(name) else sizes, low, high):
            return None
        return f'"{name}" is {dims(sizes)}, and profile {profile} goes from {dims(low)} to {dims(high)}'

    def _formatted(self, name: str, array: Any) -> Any:
        """Polygraphy packs CHW16 itself, and takes the shape of HWC in that order."""
        kind = self._format(name)
        if kind in (LINEAR, "CHW16"):
            return array
        shape = loaders.util.get_hwc_shape_from_chw(array.shape) if kind == "HWC" else array.shape
        return FormattedArray(self._layout(name).pack(array), shape)

    def _linear(self, name: str, value: Any) -> Any:
        kind, dtype, shape = self._format(name), self._dtype(name), tuple(value.shape)
        memory = value.array.numpy()
        memory = memory[: memory.size - memory.size % dtype.itemsize].view(dtype)
        if kind == LINEAR:
            return memory[: int(np.prod(shape))].reshape(shape)
        return self._layout(name).unpack(memory, loaders.util.get_chw_shape_from_hwc(shape) if kind == "HWC" else shape)

    def latency(self) -> float:
        """Milliseconds for one inference on the last sample, which is already on the device."""
        times, stream = [], self._runner.stream
        for _ in range(2 * _TIMED_RUNS):
            start = time.perf_counter()
            if not self.context.execute_async_v3(stream.ptr):
                raise RuntimeError("The engine ran once, and failed when it was run again to be timed.")
            stream.synchronize()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times[_TIMED_RUNS:])

    def layer_times(self) -> dict[str, float]:
        times: dict[str, list[float]] = defaultdict(list)

        class Profiler(trt.IProfiler):
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                times[name].append(milliseconds)

        self.context.profiler = Profiler()
        self.latency()
        return {name: statistics.median(values) for name, values in times.items()}
