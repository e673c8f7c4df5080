"""Single operators on values that strain their kernels: long sums, flat images, large means. None has a fault.

python -m benchmarks.extremes [--candidate trt] [--precisions fp32 fp16]
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.graphs import Builder
from benchmarks.tangles import alarms
from layerdiff import LayerdiffError, compare


def _flat(b, *shape):
    """An image with a plain background, in pixels."""
    return np.where(b.random.random(shape) < 0.9, 114, b.random.integers(0, 256, shape)).astype(np.float32)


VALUES = {
    "positive": lambda b, *shape: np.abs(b.normal(*shape)),
    "constant": lambda b, *shape: np.full(shape, 0.1, np.float32),
    "offset": lambda b, *shape: b.normal(*shape, scale=0.1, mean=5),
    "flat": lambda b, *shape: _flat(b, *shape) / 255,
    "outliers": lambda b, *shape: b.normal(*shape) * np.where(b.random.random(shape) < 0.002, np.float32(100), 1),
    "tiny": lambda b, *shape: b.normal(*shape, scale=1e-4),
}
_IMAGE, _ROWS = (1, 8, 128, 128), (8, 16384)


def model_of(values):
    """The operators stand side by side, so that each is judged on just those values."""
    b = Builder()
    image, rows, ones = b.input("image", _IMAGE), b.input("rows", _ROWS), np.ones(8, np.float32)
    results = [
        b("MatMul", rows, b.normal(_ROWS[1], 16, scale=0.01)),
        b("MatMul", rows, np.abs(b.normal(_ROWS[1], 16, scale=1e-4))),
        b("Conv", image, b.normal(8, 8, 7, 7, scale=0.05), b.normal(8)),
        b("Conv", image, np.full((8, 1, 9, 9), 1 / 81, np.float32), group=8),
        b("GlobalAveragePool", image),
        b("AveragePool", image, kernel_shape=[16, 16], strides=[8, 8]),
        b("ReduceMean", rows, [1]),
        b("ReduceMean", image, [1]),
        b("InstanceNormalization", image, ones, 0 * ones),
        b("LayerNormalization", rows, b.normal(_ROWS[1], mean=1, scale=0.3), b.normal(_ROWS[1])),
        b("LayerNormalization", image, np.ones(_IMAGE[-1], np.float32)),
        b("Softmax", rows),
        b("Softmax", image, axis=1),
        b("LogSoftmax", image),
        b("Div", image, 0.229),
        b("Pow", image, 3.0),
        *(
            b(op, image)
            for op in ("Sigmoid", "Tanh", "Erf", "Gelu", "HardSwish", "Softplus", "Mish", "Elu", "Sin", "Cos")
        ),
        *(b(op, b("Add", b("Abs", image), 1e-3)) for op in ("Log", "Sqrt", "Reciprocal")),
        b("Exp", b("Neg", b("Abs", image))),
    ]
    return b.model(*results), {"image": VALUES[values](b, *_IMAGE), "rows": VALUES[values](b, *_ROWS)}


def trial(values, candidate, precision):
    try:
        report = compare(*model_of(values), candidate=candidate, precision=precision)
    except LayerdiffError as error:
        return "did not run", [str(error)]
    return report.verdict, alarms(report) or [report.summary] * (report.verdict == "inconclusive")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidate", default="ort")
    parser.add_argument("--precisions", nargs="+", default=["fp32"])
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    cases = [(values, arguments.candidate, precision) for precision in arguments.precisions for values in VALUES]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for (values, _, precision), (verdict, words) in zip(
            cases, pool.map(trial, *zip(*cases, strict=True)), strict=True
        ):
            print(values, precision, verdict, *(f"\n  {each[:300]}" for each in words), flush=True)
