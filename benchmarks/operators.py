"""Operators that runtimes have kernels of their own for, at the sizes of real models. None has a fault.

python -m benchmarks.operators [--candidate trt] [--precisions tf32 fp16 bf16] [--jobs 2]

Each is a model of its own, since a runtime may lack one.
"""

import argparse
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.graphs import Builder
from benchmarks.tangles import alarms
from layerdiff import LayerdiffError, compare

IMAGE, HEADS, SIGNAL = (1, 8, 45, 60), (1, 8, 128, 64), (1, 16000, 1)
_TWICE, _SIZES = np.float32([1, 1, 2, 2]), np.int64([1, 8, 100, 77])


def _rois(b):
    corners = b.random.uniform(0, 25, (20, 2))
    return np.float32(np.hstack([corners, corners + b.random.uniform(2, 19, (20, 2))])), np.zeros(20, np.int64)


def _grid(b):
    return np.float32(b.random.uniform(-1.1, 1.1, (1, 40, 40, 2)))


def _angles():
    angles = np.arange(128)[None, :, None] * 1e4 ** -np.linspace(0, 1, 32)
    return np.float32(np.cos(angles)), np.float32(np.sin(angles))


def _fewer_heads(b, x):
    return b("Slice", x, [0], [2], [1])


# The shape of the input, and the nodes that work on it.
MODELS = {
    "resize nearest": (IMAGE, lambda b, x: b("Resize", x, "", "", _SIZES, nearest_mode="floor")),
    "resize nearest, twice": (IMAGE, lambda b, x: b("Resize", x, "", _TWICE)),
    "resize linear": (IMAGE, lambda b, x: b("Resize", x, "", "", _SIZES, mode="linear")),
    "resize corners": (
        IMAGE,
        lambda b, x: b("Resize", x, "", _TWICE, mode="linear", coordinate_transformation_mode="align_corners"),
    ),
    "resize cubic": (IMAGE, lambda b, x: b("Resize", x, "", "", _SIZES, mode="cubic")),
    "grid sample": (IMAGE, lambda b, x: b("GridSample", x, _grid(b), align_corners=1)),
    "grid sample, nearest": (IMAGE, lambda b, x: b("GridSample", x, _grid(b), mode="nearest", padding_mode="border")),
    "grid sample, cubic": (IMAGE, lambda b, x: b("GridSample", x, _grid(b), mode="cubic", padding_mode="reflection")),
    "roi align": (IMAGE, lambda b, x: b("RoiAlign", x, *_rois(b), output_height=7, output_width=7, sampling_ratio=2)),
    "attention": (HEADS, lambda b, x: b("Attention", x, b("Sin", x), b("Neg", x))),
    "attention, causal and grouped": (
        HEADS,
        lambda b, x: b("Attention", x, _fewer_heads(b, b("Sin", x)), _fewer_heads(b, x), is_causal=1),
    ),
    "rotary": (HEADS, lambda b, x: b("RotaryEmbedding", x, *_angles())),
    "einsum": (HEADS, lambda b, x: b("Einsum", x, b("Sin", x), equation="bhqd,bhkd->bhqk")),
    "stft": (SIGNAL, lambda b, x: b("STFT", x, np.int64(160), np.float32(np.hanning(400)))),
    "dft": ((8, 512, 1), lambda b, x: b("DFT", x)),
    "running sum": (SIGNAL, lambda b, x: b("CumSum", b("Abs", x), np.int64(1))),
    "scatter": (HEADS, lambda b, x: b("ScatterND", x, np.int64([[0, 3], [0, 5]]), b.normal(2, 128, 64))),
    "scatter, adding": (
        (64, 64),
        lambda b, x: b("ScatterElements", x, b.random.integers(0, 4, (64, 64)), x, reduction="add"),
    ),
    "norms of rows": (HEADS, lambda b, x: b("Add", b("ReduceL2", x, [-1]), b("ReduceSumSquare", x, [-1]))),
    "angles": (HEADS, lambda b, x: b("Tan", b("Atan", b("Sinh", b("Asin", b("Tanh", x)))))),
    "noise": (HEADS, lambda b, x: b("Mul", b("Add", x, b("RandomNormalLike", x)), b("RandomUniformLike", x))),
    "dropout": (HEADS, lambda b, x: b("Dropout", x, 0.25, np.array(True))),
}


def model_of(name):
    """ONNX Runtime has no RoiAlign of a later opset than 21."""
    b, (shape, build) = Builder(opset=21 if name == "roi align" else 23), MODELS[name]
    return b.model(b("Neg", build(b, b("Mul", b.input("x", shape), 1.5)))), {"x": b.normal(*shape)}


def trial(name, candidate, precision):
    try:
        report = compare(*model_of(name), candidate=candidate, precision=precision)
    except LayerdiffError as error:
        return "did not run", [" ".join(str(error).split())]
    unseen = [f"unjudged or unverified: {each}" for each in (*report.unjudged, *report.unverified)]
    return report.verdict, alarms(report) + unseen + [report.summary] * (report.verdict == "inconclusive")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidate", default="ort")
    parser.add_argument("--precisions", nargs="+", default=["fp32"])
    parser.add_argument("--jobs", type=int, default=2)
    arguments, counts = parser.parse_args(), Counter()
    cases = [(name, arguments.candidate, precision) for precision in arguments.precisions for name in MODELS]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(trial, *zip(*cases, strict=True))
        for (name, _, precision), (verdict, words) in zip(cases, results, strict=True):
            counts["with an alarm" if words and verdict != "did not run" else verdict] += 1
            print(name, precision, verdict, *(f"\n  {each[:400]}" for each in words), flush=True)
    print(dict(counts))
