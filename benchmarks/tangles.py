"""Random graphs of many operators, wired anyhow, on inputs of any scale. None has a fault, so none may be found.

python -m benchmarks.tangles [--seed 3000] [--graphs 400] [--candidate trt]
"""

import argparse
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from onnx import TensorProto

from benchmarks.graphs import Builder
from layerdiff import LayerdiffError, compare

_SIDE = 12
_SHAPE = [2, _SIDE, _SIDE, _SIDE]
_UNARY = ("Relu", "Tanh", "Sigmoid", "Erf", "Abs", "Neg", "Softplus", "Softsign", "Elu", "Selu", "Gelu", "HardSwish")
_UNARY += ("Mish", "Sin", "Cos", "Atan", "HardSigmoid", "LeakyRelu", "Floor", "Round", "Sign")


def _positive(b, x):
    return b("Add", b("Abs", x), b.pick(1e-3, 0.1, 1.0))


def _axis(b):
    return b.pick(1, 2, 3)


# Each keeps the shape, so any result can go anywhere.
_STEPS = (
    *[lambda b, x, y: b(b.pick(*_UNARY), x)] * 3,
    *[lambda b, x, y: b(b.pick("Add", "Sub", "Mul", "Max", "Min"), x, y)] * 2,
    lambda b, x, y: b(b.pick("Sqrt", "Log", "Reciprocal"), _positive(b, x)),
    lambda b, x, y: b("Div", x, _positive(b, y)),
    lambda b, x, y: b("Pow", _positive(b, x), b.pick(0.5, 2.0, -0.3)),
    lambda b, x, y: b("Exp", b("Clip", x, -8.0, 5.0)),
    lambda b, x, y: b("MatMul", x, b.pick(y, b.normal(_SIDE, _SIDE, scale=0.3))),
    lambda b, x, y: b("Einsum", x, y, equation="bhij,bhkj->bhik"),
    lambda b, x, y: b.conv(x, _SIDE, _SIDE, kernel=b.pick(1, 3, 5), group=b.pick(1, 3, _SIDE)),
    lambda b, x, y: b(b.pick("MaxPool", "AveragePool"), x, kernel_shape=[3, 3], pads=[1] * 4),
    lambda b, x, y: b(b.pick("Softmax", "LogSoftmax"), x, axis=_axis(b)),
    lambda b, x, y: b("LayerNormalization", x, b.normal(_SIDE, mean=1, scale=0.2), b.normal(_SIDE)),
    lambda b, x, y: b("InstanceNormalization", x, b.normal(_SIDE, mean=1, scale=0.2), b.normal(_SIDE)),
    lambda b, x, y: b(
        "Sub", x, b(b.pick("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2", "ReduceLogSumExp"), y, [_axis(b)])
    ),
    lambda b, x, y: b("CumSum", x, np.int64(_axis(b))),
    lambda b, x, y: b("Transpose", x, perm=b.pick([0, 2, 1, 3], [0, 3, 2, 1])),
    lambda b, x, y: b("Where", b(b.pick("Greater", "Less"), x, y), x, b.pick(y, 0.0)),
    lambda b, x, y: b("Gather", x, b.random.permutation(_SIDE), axis=_axis(b)),
    lambda b, x, y: b("Add", y, b("Cast", b("ArgMax", x, axis=_axis(b)), to=TensorProto.FLOAT)),
    lambda b, x, y: b("Resize", b("Slice", x, [0, 0], [5, 7], [2, 3]), "", "", _SHAPE, mode=b.pick("linear", "cubic")),
)


def graph(seed):
    """The model, a sample, and the precision to run it in."""
    b = Builder(seed)
    made = [b.input("x", _SHAPE)]
    for _ in range(12):
        made.append(b.pick(*_STEPS)(b, made[-1], b.pick(*made)))
    precision = ("fp32", "tf32", "fp16", "bf16")[seed % 4]
    feeds = {"x": b.normal(*_SHAPE, scale=b.pick(0.01, 1, 1, 30), mean=b.pick(0, 0, 3))}
    return b.model(made[-1]), feeds, precision


def trial(seed, candidate="emulate"):
    model, feeds, precision = graph(seed)
    candidate = "ort" if (candidate, precision) == ("emulate", "fp32") else candidate
    try:
        return compare(model, feeds, candidate=candidate, precision=precision)
    except LayerdiffError:
        return None


def alarms(report):
    return [each.message for each in report.findings if each.cause in ("fault", "optimization", "lower-precision")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidate", default="emulate")
    for flag, default in (("--seed", 3000), ("--graphs", 400), ("--jobs", 2)):
        parser.add_argument(flag, type=int, default=default)
    arguments, outcomes = parser.parse_args(), Counter()
    seeds = range(arguments.seed, arguments.seed + arguments.graphs)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for seed, report in zip(seeds, pool.map(trial, seeds, [arguments.candidate] * len(seeds)), strict=True):
            outcomes["did not run" if report is None else "alarm" if alarms(report) else report.verdict] += 1
            if report and (alarms(report) or report.verdict == "inconclusive"):
                print(seed, *(alarms(report) or [report.summary]), flush=True)
    print(dict(outcomes))
