from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks import quantizers
from benchmarks.graphs import FAMILIES, Builder
from tests.support import changed, minilm, parsed, saved, small

X = np.random.default_rng(0).standard_normal((3, 4, 5, 5)).astype(np.float32)


def outputs(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": X})[0]


def per_channel(opset, scales=(0.01, 0.02, 0.03, 0.04)):
    """The same computation under opset 13, or written for 11 but for its quantizers."""
    b = Builder(opset=opset)
    scales, zeros = np.float32(scales), np.zeros(len(scales), np.int8)
    weights = b(
        "DequantizeLinear",
        b("QuantizeLinear", b.normal(4, 4, 1, 1), scales, zeros, axis=0, name="q"),
        scales,
        zeros,
        axis=0,
        name="dq",
    )
    y = b("Conv", b.input("x", ["batch", 4, 5, 5]), weights)

    def with_axes(op, x, axes):
        return b(op, x, axes) if opset > 12 else b(op, x, axes=axes)

    y = b("Reshape", b("Softmax", b("Flatten", y), axis=1), [-1, 4, 5, 5]) if opset > 12 else b("Softmax", y, axis=1)
    y = with_axes("Unsqueeze", with_axes("Squeeze", with_axes("ReduceSum", y, [2]), [2]), [0])
    halves = b("Split", y, [1, 3], axis=2, outputs=2) if opset > 12 else b("Split", y, split=[1, 3], axis=2, outputs=2)
    model = b.model(b("Mul", *halves, name="y"))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y_out", 1, [1, "batch", 3, 5]))
    return model


def test_a_per_channel_export_under_opset_11(cli):
    result = cli("check", saved(per_channel(11)))
    assert (
        result.code == 1 and result.findings == [("invalid", ["q"]), ("invalid", ["dq"])] and "opset 13" in result.text
    )
    assert cli("check", "model.onnx", "-o", "repaired.onnx").report["verdict"] == "repaired"
    np.testing.assert_allclose(outputs("repaired.onnx"), outputs(saved(per_channel(13), "right.onnx")), rtol=1e-6)
    assert cli("check", "repaired.onnx").code == cli("check", "right.onnx").code == 0


@pytest.mark.parametrize("command", ["run", "bisect"])
def test_a_comparison_explains_a_model_that_does_not_load(cli, command):
    result = cli(command, saved(per_channel(11)), "--candidate", "ort")
    assert result.code == 3 and 'QuantizeLinear "q"' in result.err and "opset 13" in result.err


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sound_model(cli, family):
    assert cli("check", saved(FAMILIES[family](0)[0])).code == 0


def test_minilms_mask_and_epsilon_are_notes(cli):
    result = cli("check", minilm()[0])
    assert result.code == 0 and len(result.report["notes"]) >= 2


def test_every_error_comes_out_in_one_pass_and_nothing_is_written(cli):
    b = Builder(opset=17)
    x = b.input("x", [3, 4])
    broken = [
        b("MatMul", x, b.normal(5, 5), name="shapes"),
        b("Add", x, [1], name="types"),
        b("Relu", "nowhere", name="wiring"),
        b("Gelu", x, name="newer"),
        b("Squeeze", x, axes=[0], name="older"),
        b("Cast", x, name="required"),
    ]
    result = cli("check", saved(b.model(*(b("Neg", each) for each in broken))), "-o", "out.onnx")
    assert sorted(nodes for _, nodes in result.findings) == sorted([name.removesuffix("_out")] for name in broken)
    assert "opset 20" in result.text and not Path("out.onnx").exists()


def test_order_names_and_declarations_are_repaired(cli):
    model = small()[0]
    model.graph.node[0].name = "act"
    model.graph.node.reverse()
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 7
    result = cli("check", saved(model), "-o", "out.onnx")
    assert (result.code, len(result.report["repairs"])) == (0, 3)
    onnx.checker.check_model("out.onnx", full_check=True)


def test_a_node_that_the_runtime_lacks(cli):
    model = changed(small()[0], "act", "Mystery")
    model.graph.node[1].domain = "vendor"
    model.opset_import.add(domain="vendor", version=1)
    assert {(cause, *nodes) for cause, nodes in cli("check", saved(model)).findings} == {("unsupported", "act")}


def test_forms_that_tensorrt_refuses(cli):
    result = cli("check", saved(quantizers.quantized(*quantizers.network(0))))
    assert {cause for cause, _ in result.findings} == {"unsupported"} and "symmetric" in result.text


@pytest.mark.parametrize("scales", [(0.1, 0, 0.1, 0.1), (0.1, -0.1, 0.1, 0.1), (0.1, 0.1)])
def test_a_scale_that_cannot_be_right(cli, scales):
    assert ("range", ["q"]) in cli("check", saved(per_channel(13, scales))).findings


@pytest.mark.parametrize(
    ("op", "constant", "found"), [("Mul", 1e6, 1), ("Div", 1e-9, 1), ("Add", 1e-12, 0), ("Add", -1e9, 0)]
)
def test_a_constant_outside_fp16_is_a_finding_or_a_note(cli, op, constant, found):
    b = Builder()
    result = cli("check", saved(b.model(b(op, b.input("x", [3]), constant, name="n"))))
    assert result.findings == [("range", ["n"])] * found and "FP16" in result.text


def test_a_report_never_replaces_the_weights(cli):
    onnx.save(small()[0], "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    before = Path("weights").read_bytes()
    assert cli("check", "model.onnx", "--json", "weights", report=False).code == 2
    assert Path("weights").read_bytes() == before


def under_opset_10(text, scales, path="model.onnx", inputs=""):
    signature = f"(float[3,4,5,5] x{inputs}) => (float[a,b,c,d] y)"
    return saved(parsed(f"{signature} {{{text}}}", opset=10, s=np.float32([1, 1, *scales])), path)


RESIZE = 't = Resize<mode="nearest">(x, s)'


@pytest.mark.parametrize(("scales", "written"), [((0.7, 0.7), True), ((1.5, 1.5), True), ((0.7, 1.5), False)])
def test_a_repair_keeps_the_pixels_or_is_not_written(cli, scales, written):
    result = cli("check", under_opset_10(f"{RESIZE} y = HardSwish(t)", scales), "-o", "out.onnx")
    assert (result.report["verdict"], Path("out.onnx").exists()) == ("repaired" if written else "failed", written)
    if written:
        twin = under_opset_10(f"{RESIZE} u = HardSigmoid<alpha=0.16666667>(t) y = Mul(t, u)", scales, "twin.onnx")
        np.testing.assert_allclose(outputs("out.onnx"), outputs(twin), atol=1e-6)
    else:
        assert 'Resize "t_node" would give other results' in result.text


@pytest.mark.parametrize(("scales", "written"), [((0.7, 1.5), False), ((2, 2), True)])
@pytest.mark.parametrize("branch", ["then", "else"])
def test_both_branches_of_an_if_keep_their_meaning(cli, branch, scales, written):
    other = "else" if branch == "then" else "then"
    branches = f"{branch}_branch = a () => (float[a,b,c,d] t) {{{RESIZE}}}, "
    branches += f"{other}_branch = b () => (float[a,b,c,d] n) {{n = Neg(x)}}"
    cli(
        "check",
        under_opset_10(f"r = If(go) <{branches}> y = HardSwish(r)", scales, inputs=", bool go"),
        "-o",
        "out.onnx",
    )
    assert Path("out.onnx").exists() == written


@pytest.mark.parametrize(("first", "written"), [(RESIZE, False), ("t = Neg(x)", True)])
def test_without_a_run_only_a_copy_with_no_converted_node_is_written(cli, first, written):
    result = cli(
        "check", under_opset_10(f"{first} y = HardSwish(t)", (2, 2), inputs=", string[1] text"), "-o", "out.onnx"
    )
    assert Path("out.onnx").exists() == written and ("cannot be compared with opset 10" in result.text) != written
