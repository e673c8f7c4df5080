"""Fourier transforms, and the windows and filter banks that go with them."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto

from layerdiff.numerics.formats import FP16, FP32, Array
from layerdiff.numerics.ops.base import DIVISION_UNIT, FP32_UNIT, Algorithm, Call, Computed, Kernel, Unsupported

# The figures are ONNX Runtime's, in roundings of a row's norm, on noise, tones, constants and clicks of 20 to 16,384.
_ROUNDINGS_PER_STAGE = 2  # where the length is a power of two, it errs by up to 1 for each halving
# For any other length it uses Bluestein's algorithm, whose angles grow to pi times the length and are held in FP32.
# OpenVINO errs as much at those lengths.
_ANGLE_ROUNDINGS = 5  # times the length; it errs by 1.3 on noise, and by up to 2.9 on a click
_LEAK = 1 / 16  # of the loudest frequency; rounded twiddle factors put its error into a few others
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def _signal(x: Array) -> Array:
    if x.shape[-1] not in (1, 2):
        raise Unsupported
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _transformed(spectrum: Array, axis: int, length: int, *, onesided: bool = False) -> Computed:
    """The stages mix a whole row, so a quiet frequency errs as much as a typical one."""
    kept = spectrum.take(range(length // 2 + 1), axis) if onesided else spectrum
    y = np.stack([kept.real, kept.imag], -1) if np.iscomplexobj(kept) else kept[..., None]

    @functools.cache
    def spread() -> Array:
        sizes = np.abs(spectrum)
        row = np.sqrt(np.mean(sizes**2, axis, keepdims=True)) + _LEAK * sizes.max(axis, keepdims=True)
        return np.broadcast_to((np.abs(kept) + row)[..., None], y.shape)

    computed = Computed([y], spread, fp32_unit=FP32.unit * _ROUNDINGS_PER_STAGE * (1 + math.log2(length)))
    if length & (length - 1):
        lost = _ANGLE_ROUNDINGS * length * FP32.unit
        as_narrow_formats = lost > FP16.unit / 2
        computed.algorithms.append(
            Algorithm(
                "rounded angles", lambda u: (u + lost) * spread(), leans=1.0, coarse=as_narrow_formats, usual=True
            )
        )
    return computed


def _dft(call: Call) -> Computed:
    x, given = call.inputs[0], call.optional(1)
    axis = call.get("axis", 1) if call.opset < 20 else -2 if call.optional(2) is None else call.inputs[2].item()
    axis, signal = range(x.ndim)[axis], _signal(x)
    inverse, onesided = bool(call.get("inverse")), bool(call.get("onesided"))
    if inverse and onesided:
        length = 2 * (signal.shape[axis] - 1) if given is None else given.item()
        return _transformed(np.fft.irfft(signal, length, axis), axis, length)
    length = signal.shape[axis] if given is None else given.item()
    return _transformed((np.fft.ifft if inverse else np.fft.fft)(signal, length, axis), axis, length, onesided=onesided)


def _stft(call: Call) -> Computed:
    x, window, given = call.inputs[0], call.optional(2), call.optional(3)
    step = call.inputs[1].item()
    x = x[..., None] if x.ndim == 2 else x  # PyTorch exports a real signal without its last axis, and runtimes take it
    if x.ndim != 3 or step < 1:
        raise Unsupported
    length = given.item() if given is not None else x.shape[1] if window is None else len(window)
    frames = sliding_window_view(_signal(x), length, axis=1)[:, ::step]
    spectrum = np.fft.fft(frames if window is None else frames * window)
    return _transformed(spectrum, 2, length, onesided=bool(call.get("onesided", 1)))


def _hamming(call: Call) -> tuple[float, ...]:
    return (call.get("alpha", 0.54), -call.get("beta", 0.46)) if call.opset >= 29 else (25 / 46, -21 / 46)


_COSINE_WEIGHTS: dict[str, Callable[[Call], tuple[float, ...]]] = {
    "HannWindow": lambda _: (0.5, -0.5),
    "HammingWindow": _hamming,
    "BlackmanWindow": lambda _: (0.42, -0.5, 0.08),
}


def _window(call: Call) -> Computed:
    size = call.inputs[0].item()
    period = size if call.get("periodic", 1) else size - 1
    if period < 1 or call.get("output_datatype", TensorProto.FLOAT) not in _FLOATS:
        raise Unsupported
    angles = 2 * math.pi / period * np.arange(size)
    y = sum((weight * np.cos(k * angles) for k, weight in enumerate(_COSINE_WEIGHTS[call.op](call))), np.zeros(size))
    return Computed([y], lambda: 1 + angles * np.abs(np.sin(angles)), fp32_unit=DIVISION_UNIT)


def _mel_weights(call: Call) -> Computed:
    """Triangles between whole frequency bins, which are evenly spaced in mels."""
    bands, length, rate, lowest, highest = (operand.item() for operand in call.inputs)
    pitches = np.linspace(math.log1p(lowest / 700), math.log1p(highest / 700), bands + 2, endpoint=False)
    places = 700 * np.expm1(pitches) * (length + 1) / rate
    near_tie = np.abs(places - np.rint(places)) < FP32_UNIT * places  # FP32 may put such a corner in another bin
    if near_tie.any() or places.max() >= length // 2 + 1 or call.get("output_datatype", 1) not in _FLOATS:
        raise Unsupported
    corners, bins = np.floor(places), np.arange(length // 2 + 1)[:, None]
    left, middle, right = corners[:-2], corners[1:-1], corners[2:]
    sides = np.where(bins < middle, middle - left, right - middle)
    y = np.maximum(1 - np.abs(bins - middle) / np.maximum(sides, 1), 0)
    return Computed([y], lambda: 2 * y, fp32_unit=DIVISION_UNIT)


KERNELS: dict[str, Kernel] = {"DFT": _dft, "STFT": _stft}
FROM_SIZES: dict[str, Kernel] = {**dict.fromkeys(_COSINE_WEIGHTS, _window), "MelWeightMatrix": _mel_weights}
