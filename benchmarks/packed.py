"""MiniLM in each form that ONNX Runtime's weight-only quantizers write: is it ranked, and are the ratios right?

python -m benchmarks.packed FOLDER [--only symmetric ...]

The direct calculation asks ONNX Runtime for each quantized node's result on an identity matrix, or on every index.
"""

import argparse
import contextlib
import io
import logging
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

from layerdiff import compare

_GATHER = {"op_types_to_quantize": ("MatMul", "Gather")}


def _blocked(config=None, **options):
    def tool(model):
        options["algo_config"] = config and config()
        return nbits.MatMulNBitsQuantizer(model, block_size=32, **options)

    return tool


FORMS = {
    "asymmetric": _blocked(is_symmetric=False),
    "symmetric": _blocked(is_symmetric=True),
    "accuracy-level-4": _blocked(is_symmetric=True, accuracy_level=4),
    "8-bit": _blocked(bits=8),
    "qdq": _blocked(is_symmetric=False, quant_format=QuantFormat.QDQ),
    "qdq-symmetric": _blocked(is_symmetric=True, quant_format=QuantFormat.QDQ),
    "qdq-by-channel": _blocked(is_symmetric=True, quant_format=QuantFormat.QDQ, channel_wised_quantize=True),
    "gather": _blocked(is_symmetric=False, **_GATHER),
    "gather-symmetric": _blocked(is_symmetric=True, **_GATHER),
    "rtn": _blocked(nbits.RTNWeightOnlyQuantConfig),
    "hqq": _blocked(lambda: nbits.HQQWeightOnlyQuantConfig(block_size=32)),
    "bnb-fp4": lambda model: MatMulBnb4Quantizer(model, MatMulBnb4Quantizer.FP4, 64),
    "bnb-nf4": lambda model: MatMulBnb4Quantizer(model, MatMulBnb4Quantizer.NF4, 64),
}
WITH_FP16 = ("asymmetric", "gather-symmetric", "bnb-nf4")


def packed(model, form):
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()):
        tool = FORMS[form](onnx.ModelProto.FromString(model.SerializeToString()))
        tool.process()
    return tool.model.model


def in_fp16(model):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(
        convert_float_to_float16(onnx.ModelProto.FromString(model.SerializeToString()), keep_io_types=True)
    )
    converted.topological_sort()
    return converted.model


def direct_ratios(model, quantized):
    """In decibels, by the name of each weight that was quantized."""
    weights = {each.name: each for each in model.graph.initializer}
    stored = {each.name: each for each in quantized.graph.initializer}
    writers = {name: node for node in quantized.graph.node for name in node.output}
    ratios = {}
    for node in (each for each in model.graph.node if each.op_type in ("MatMul", "Gather")):
        data, name = node.input if node.op_type == "MatMul" else reversed(node.input)
        if name not in weights or name in stored:
            continue
        exact, nodes = numpy_helper.to_array(weights[name]).astype(np.float64), [writers[node.output[0]]]
        while earlier := [writers[each] for each in nodes[0].input if each in writers and each != data]:
            nodes[:0] = earlier
        probe = np.eye(len(exact), dtype=np.float32) if node.op_type == "MatMul" else np.arange(len(exact))
        given = helper.make_tensor_value_info(data, helper.np_dtype_to_tensor_dtype(probe.dtype), None)
        needed = [stored[each] for one in nodes for each in one.input if each in stored and each != data]
        graph = helper.make_graph(nodes, "one", [given], [onnx.ValueInfoProto(name=node.output[0])], needed)
        alone = helper.make_model(graph, opset_imports=quantized.opset_import, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(alone.SerializeToString(), options, ["CPUExecutionProvider"])
        error = session.run(None, {data: probe})[0] - exact
        ratios[name] = 10 * np.log10(np.sum(exact**2) / np.sum(error**2))
    return ratios


def measure(path, form, fp16):
    model = onnx.load(path)
    if form.startswith(("qdq", "gather")):  # for these the quantizer declares opset 21, and converts nothing
        model = onnx.version_converter.convert_version(model, 21)
        model.ir_version = 10
    ratios = direct_ratios(model, quantized := packed(model, form))
    report = compare(model, path.with_suffix(".npz"), candidate_model=in_fp16(quantized) if fp16 else quantized)
    off = max((abs(row.snr_db - ratios[row.tensor]) for row in report.quantizers), default=np.nan)
    found = [str(each.cause) for each in report.findings]
    return f"{report.verdict} {found}, {len(report.quantizers)} of {len(ratios)} ranked, at most {off:.3f} dB off"


if __name__ == "__main__":
    from benchmarks.published import prepare_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=FORMS, default=FORMS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    minilm = prepare_model("minilm", arguments.folder)
    for name in arguments.only:
        for narrow in (False, True) if name in WITH_FP16 else (False,):
            print(f"{name + ' in FP16' * narrow:25} {measure(minilm, name, narrow)}", flush=True)
