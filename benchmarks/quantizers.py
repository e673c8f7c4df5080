"""Does one spoiled scale rank first, in models that ONNX Runtime's quantizer wrote?

python -m benchmarks.quantizers [--seed 1000] [--trials 20]
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

from benchmarks.graphs import Builder
from layerdiff import compare


def network(seed):
    b = Builder(seed, opset=21)
    x = b("Relu", b.conv(b.input("image", [2, 3, 16, 16]), 3, 16))
    x = b("MaxPool", b("Relu", b.conv(x, 16, 16)), kernel_shape=[2, 2], strides=[2, 2])
    x = b("Add", x, b.conv(b("Relu", b.conv(x, 16, 16)), 16, 16))
    x = b("Tanh", b.linear(b("Flatten", b.conv(x, 16, 4, kernel=1)), 256, 32))
    model = b.model(b("Gemm", x, b.normal(32, 32, scale=0.2), b.normal(32, scale=0.2), transB=1, name="logits"))
    return model, [{"image": b.normal(2, 3, 16, 16)} for _ in range(4)]


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def quantized(model, samples, form="QDQ", **options):
    """`form` is QDQ, QOperator or dynamic."""
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder, "float.onnx"))
        target = Path(folder, "quantized.onnx")
        if form == "dynamic":
            quantization.quantize_dynamic(source, target, **{"weight_type": quantization.QuantType.QUInt8} | options)
        else:
            options = {"activation_type": quantization.QuantType.QUInt8} | options
            quantization.quantize_static(source, target, _Samples(samples), quantization.QuantFormat[form], **options)
        return onnx.load(target)


def spoil(model, random):
    """Make one scale 8 to 30 times too large or too small. Returns the tensor that it belongs to."""
    scales = [each for each in model.graph.initializer if each.name.endswith("_scale") and "quantized" not in each.name]
    scale = scales[random.integers(len(scales))]
    factor = np.float32(random.uniform(8, 30) ** random.choice([-1, 1]))
    scale.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(scale) * factor), scale.name))
    return scale.name


def trial(seed):
    """Whether the quantizer that ranks first is one that has the spoiled scale."""
    model, samples = network(seed)
    spoiled = quantized(model, samples, ("QDQ", "QOperator")[seed % 2], per_channel=seed % 4 > 1)
    scale = spoil(spoiled, np.random.default_rng(seed))
    report = compare(model, samples, candidate="ort", candidate_model=spoiled)
    top = report.quantizers[0]
    shares = any(
        node.name == top.node and node.op_type == "QuantizeLinear" and scale in node.input
        for node in spoiled.graph.node
    )
    return (scale == f"{top.tensor}_scale" or shares) and all(each.cause != "fault" for each in report.findings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--trials", type=int, default=20)
    arguments = parser.parse_args()
    missed = [seed for seed in range(arguments.seed, arguments.seed + arguments.trials) if not trial(seed)]
    print(f"ranked first in {arguments.trials - len(missed)} of {arguments.trials}; missed with seeds {missed}")
