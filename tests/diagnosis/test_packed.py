"""Each form of weight that ONNX Runtime's quantizers write, and the ranking's way from groups to single quantizers."""

import importlib.util

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

from benchmarks import packed, quantizers
from benchmarks.graphs import Builder
from layerdiff import compare
from layerdiff.diagnosis.quantizers import costs, ranking
from tests.support import findings, saved


def embedder():
    """Its weights are square, and half of their blocks have their extreme on each side, so signs tell no layout."""
    b = Builder(opset=21)
    x = b("Gather", b.normal(96, 64), b.input("ids", [8], np.int64), name="/embed/Gather")
    for layer in range(3):
        weights = b.normal(64, 64, scale=0.1)
        weights[0], weights[32] = 0.45, -0.45
        x = b("Tanh", b("MatMul", x, weights, name=f"/layers.{layer}/dense/MatMul"))
    return b.model(x), {"ids": np.arange(0, 96, 12)}


MODEL, FEEDS = embedder()


@pytest.mark.parametrize(
    ("form", "fp16"), [*((form, False) for form in packed.FORMS), *((form, True) for form in packed.WITH_FP16)]
)
def test_a_form_is_merely_lossy_and_its_ratios_are_right(form, fp16):
    if form == "hqq" and not importlib.util.find_spec("torch"):
        pytest.skip("HQQ needs PyTorch")
    direct = packed.direct_ratios(MODEL, quantized := packed.packed(MODEL, form))
    report = compare(MODEL, FEEDS, candidate_model=packed.in_fp16(quantized) if fp16 else quantized, max_error=1e-3)
    assert [cause for cause, _ in findings(report)] == ["quantization"] and "something else" not in str(report)
    assert len(direct) == 3 + ("gather" in form)
    assert {row.tensor: row.snr_db for row in report.quantizers} == pytest.approx(direct, abs=0.2)
    assert {row.module for row in report.quantizers} - {"embed"} == {f"layers.{n}.dense" for n in range(3)}
    assert ("--precision int4" in report.findings[0].advice) == (form != "8-bit")


@pytest.mark.parametrize(("gain", "told"), [(1, ""), (0.8, "Its range is too narrow"), (8, "Its scale is too coarse")])
def test_a_symmetric_weights_scale_is_blamed_only_if_it_is_spoiled(gain, told):
    """Each block has its extreme on both sides, and one of them lies a step past the top code."""
    b = Builder(opset=21)
    weights = b.normal(64, 64, scale=0.1)
    weights[::16], weights[1::16] = 0.45, -0.45
    model = b.model(b("MatMul", b.input("x", [8, 64]), weights))
    quantized = packed.packed(model, "symmetric")
    for scales in (each for each in quantized.graph.initializer if each.name.endswith("_scales")):
        scales.CopyFrom(onnx.numpy_helper.from_array(gain * onnx.numpy_helper.to_array(scales), scales.name))
    [finding] = compare(model, {"x": b.normal(8, 64)}, candidate_model=quantized).findings
    assert told in finding.message and "alibrat" not in finding.advice
    assert ("Check its scale." in finding.advice) == bool(told)


@pytest.mark.parametrize(("gain", "fp16", "told"), [(1.002, False, True), (1.002, True, False), (1.02, True, True)])
def test_another_difference_is_told_unless_fp16_could_have_made_it(gain, fp16, told):
    other = packed.packed(MODEL, "symmetric")
    last = other.graph.node[-1]
    other.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(gain), "gain"))
    other.graph.node.append(onnx.helper.make_node("Mul", ["unscaled", "gain"], last.output, "scale"))
    last.output[0] = "unscaled"
    report = compare(MODEL, FEEDS, candidate_model=packed.in_fp16(other) if fp16 else other)
    assert ("something else" in str(report)) == told


def test_a_fault_in_a_bitsandbytes_node_is_still_found():
    right = packed.packed(MODEL, "bnb-nf4")
    wrong = onnx.ModelProto.FromString(right.SerializeToString())
    node = next(each for each in wrong.graph.node if each.op_type == "MatMulBnb4")
    next(each for each in node.attribute if each.name == "quant_type").i = 0
    assert compare(right, FEEDS, candidate="ort").unverified == []
    assert findings(compare(right, FEEDS, candidate="ort", candidate_model=wrong)) == [("fault", [node.name])]


@pytest.mark.parametrize(
    ("form", "fp16"), [("symmetric", False), ("gather", False), ("bnb-nf4", False), ("asymmetric", True)]
)
def test_fix_takes_out_the_one_spoiled_weight(cli, form, fp16):
    quantized = packed.packed(MODEL, form)
    scales = next(each for each in quantized.graph.initializer if each.name in ("w2_scales", "w2_absmax"))
    scales.CopyFrom(onnx.numpy_helper.from_array(3 * onnx.numpy_helper.to_array(scales), scales.name))
    np.savez("in.npz", **FEEDS)
    flags = [saved(MODEL), "--inputs", "in.npz", "--max-error", 0.3, "--candidate-model"]
    given = saved(packed.in_fp16(quantized) if fp16 else quantized, "q4.onnx")
    result = cli("fix", *flags, given, "--precision", "int4", "-o", "out.onnx")
    assert result.code == 0 and ['"w2" of "layers.1.dense"' in each["reason"] for each in result.report["kept"]] == [
        True
    ]
    left = [node.op_type for node in onnx.load("out.onnx").graph.node]
    assert left.count("MatMul") == 1 and cli("run", *flags, "out.onnx").code == 0


def test_fix_stops_if_no_quantizer_is_to_blame(cli):
    quantized = packed.packed(MODEL, "symmetric")
    next(node for node in quantized.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
    result = cli(
        "fix", saved(MODEL), "--candidate-model", saved(quantized, "q4.onnx"), "--precision", "int4", "-o", "o"
    )
    assert (result.code, result.report["builds"]) == (1, 2) and "every known quantizer" in result.text


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_square_gemm_that_became_a_matmul(transposed):
    b = Builder(opset=21)
    model = b.model(b("Gemm", b.input("x", [8, 64]), b.normal(64, 64), b.normal(64), transB=transposed))
    other = quantizers.quantized(model, None, "dynamic")
    rows = compare(model, {"x": b.normal(8, 64)}, candidate="ort", candidate_model=other).quantizers
    assert [35 < row.snr_db < 50 for row in rows if row.kind == "weight"] == [True]


def fused_encoder():
    b, own = Builder(opset=17), {"domain": "com.microsoft"}
    tables = (
        b.normal(50, 32),
        b.normal(8, 32),
        b.normal(2, 32),
        b.normal(32, scale=0.1, mean=1),
        b.normal(32, scale=0.1),
    )
    given = b.input("ids", [1, 8], np.int32), b.input("types", [1, 8], np.int32)
    x, _ = b("EmbedLayerNormalization", *given, *tables, outputs=2, **own)
    y = b("Attention", x, b.normal(32, 96, scale=0.2), b.normal(96, scale=0.1), num_heads=2, **own)
    model = b.model(y)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(y, 1, [1, 8, 32]))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(x, 1, [1, 8, 32]))
    return model, {"ids": np.int32([range(8)]), "types": np.zeros((1, 8), np.int32)}, 6


def recurrent():
    b = Builder(opset=17)
    y = b(
        "LSTM", b.input("x", [6, 2, 16]), b.normal(1, 16, 16, scale=0.3), b.normal(1, 16, 4, scale=0.3), hidden_size=4
    )
    return b.model(y), {"x": b.normal(6, 2, 16)}, 2


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("make", [fused_encoder, recurrent])
def test_the_dynamic_quantizers_own_operators(make, per_channel):
    model, feeds, weights = make()
    other = quantizers.quantized(
        model, None, "dynamic", weight_type=QuantType.QInt8, reduce_range=True, per_channel=per_channel
    )
    report = compare(model, feeds, candidate="ort", candidate_model=other, max_error=1e-3)
    assert [cause for cause, _ in findings(report)] == ["quantization"] and "something else" not in str(report)
    assert [25 < row.snr_db < 60 for row in report.quantizers if row.kind == "weight"] == [True] * weights


def deep():
    """Twenty layers, of which a few have an outlier that makes their weights' grid coarse."""
    b = Builder(opset=21)
    x = b.input("x", [8, 32])
    for layer in range(20):
        weights = b.normal(32, 32, scale=0.05)
        weights[0, 0] = 0.1 * (layer + 5) * (layer % 2)
        x = b("Add", x, b("Tanh", b("MatMul", x, weights)))
    return b.model(x), [{"x": b.normal(8, 32)} for _ in range(4)]


def test_groups_find_the_costliest_that_weighing_each_finds(monkeypatch):
    model, samples = deep()
    # One sample alone passes what was calibrated, so its quantizers cost nothing unusual in the others.
    other = quantizers.quantized(model, samples, op_types_to_quantize=["MatMul"], weight_type=QuantType.QUInt8)
    samples[2]["x"][0, 0] = 9
    sides = {"candidate": "ort:plain", "candidate_model": other}
    each = compare(model, samples, **sides).quantizers
    monkeypatch.setattr(ranking, "_QUICK", 0)
    grouped = compare(model, samples, **sides).quantizers
    assert len(each) == len(grouped) == 60 and not any(row.estimated for row in (*each, *grouped[: costs.EXACT]))
    assert [row.tensor for row in grouped[: costs.EXACT]] == [row.tensor for row in each[: costs.EXACT]]
    assert [row.cost for row in grouped[: costs.EXACT]] == pytest.approx(
        [row.cost for row in each[: costs.EXACT]], 1e-2
    )
    assert sum(row.estimated for row in grouped) > 20
    assert {row.tensor: row.snr_db for row in grouped} == {row.tensor: row.snr_db for row in each}
