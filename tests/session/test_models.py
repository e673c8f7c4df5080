"""Models of every awkward kind run, and are judged."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, parser

from benchmarks.graphs import Builder, transformer
from layerdiff import compare
from tests.support import changed, findings, minilm, saved, small

X = {"x": np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)}
HEAD = '<ir_version: 10, opset_import: ["": 20, "local": 1, "com.microsoft": 1]>'
TEXTS = {
    "function": """g (float[3,4] x) => (float[3,4] y) { t = local.Twice(x) y = Tanh(t) }
        <domain: "local", opset_import: ["": 20]> Twice (a) => (b) { b = Add(a, a) }""",
    "contrib": "g (float[3,4] x) => (float[3,4] y) { t = com.microsoft.FastGelu(x) y = Tanh(t) }",
    "if": """g (float[3,4] x) => (float[3,4] y) { m = ReduceMax<keepdims=0>(x) c = Cast<to=9>(m)
        t = If(c) <then_branch = a () => (float[3,4] p) { p = Sigmoid(x) },
                   else_branch = b () => (float[3,4] q) { q = Neg(x) }> y = Tanh(t) }""",
    "loop": """g (float[3,4] x) => (float[3,4] y) <int64 n = {3}> {
        t = Loop(n, "", x) <body = b (int64 i, bool c, float[3,4] s) => (bool d, float[3,4] r) {
            d = Identity(c) r = Sigmoid(s) }> y = Tanh(t) }""",
    "types": """g (float[3,4] x) => (float[3,4] y, bool[3,4] b) { i = Cast<to=7>(x) n = Neg(i)
        b = Less(i, n) t = Where(b, x, x) y = Tanh(t) }""",
    "sequence": """g (float[3,4] x) => (float[3,4] y) { s = SplitToSequence(x) t = ConcatFromSequence<axis=0>(s)
        y = Tanh(t) }""",
    "overridable": "g (float[3,4] x, float k) => (float[3,4] y) <float k = {2}> { t = Mul(x, k) y = Tanh(t) }",
    "optional": """g (float[3,4] x, optional(float[3,4]) o) => (float[3,4] y, bool h) { h = OptionalHasElement(o)
        t = Neg(x) y = Tanh(t) }""",
}


@pytest.mark.parametrize("kind", TEXTS)
def test_an_awkward_model_is_sound_and_a_fault_in_it_is_found(kind):
    model = parser.parse_model(HEAD + TEXTS[kind])
    report = compare(model, X, candidate="ort")
    assert (report.verdict, report.unjudged) == ("match", [])
    assert "node_of_t" in [row.node for row in report.layers]
    faulty = parser.parse_model(HEAD + TEXTS[kind].replace("Tanh", "Softsign"))
    assert findings(compare(model, X, candidate="ort", candidate_model=faulty)) == [("fault", ["node_of_y"])]


@pytest.mark.parametrize("kind", ["if", "loop"])
def test_a_fault_in_a_subgraph_is_pinned_to_its_node(kind):
    model, faulty = (parser.parse_model(HEAD + TEXTS[kind].replace("Sigmoid", op)) for op in ("Sigmoid", "HardSigmoid"))
    assert findings(compare(model, X, candidate="ort", candidate_model=faulty)) == [("fault", ["node_of_t"])]


def test_nodes_of_one_name_in_reverse_order():
    model, feeds = small()
    for node in model.graph.node:
        node.name = "same"
    model.graph.node.reverse()
    rows = compare(model, feeds, candidate="ort").layers
    assert [row.node for row in rows] == ["node_of_first_out", "node_of_act_out", "node_of_last_out"]


def test_external_weights_are_read_from_beside_the_model(tmp_path):
    model, sample = transformer(1)
    (tmp_path / "there").mkdir()
    onnx.save(model, tmp_path / "there/m.onnx", save_as_external_data=True, location="m.bin", size_threshold=0)
    assert compare("there/m.onnx", sample(np.random.default_rng(0)), candidate="ort").verdict == "match"


def test_bf16_tensors_inputs_and_outputs():
    b = Builder(opset=22)
    model = b.model(
        b("Cast", b("Tanh", b("Cast", b.input("x", [3, 4], ml_dtypes.bfloat16), to=1)), to=TensorProto.BFLOAT16)
    )
    report = compare(model, X, candidate="ort")
    assert report.exit_code == 0 and len(report.layers) == 3


def test_a_random_node_is_judged_with_the_rest():
    b = Builder()
    x = b.input("x", [3, 4])
    model = b.model(b("Add", b("RandomNormalLike", x, name="noise"), b("Tanh", x, name="act")))
    report = compare(model, X, candidate="ort")
    assert (report.verdict, report.unjudged) == ("match", [])
    faulty = compare(model, X, candidate="ort", candidate_model=changed(model, "act", "Relu"))
    assert findings(faulty) == [("fault", ["act"])]


def test_a_plugin_in_saved_outputs_is_unjudged():
    b = Builder()
    model = b.model(b("Tanh", b("Mystery", b.input("x", [3, 4]), name="plugin", domain="vendor"), name="act"))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("act_out", TensorProto.FLOAT, [3, 4]))
    for name, inner in (("ours", X["x"] * 2), ("theirs", X["x"] * 3)):
        np.savez(f"{name}.npz", plugin_out=inner, act_out=np.tanh(inner))
    report = compare(model, X, candidate="ours.npz", reference="theirs.npz")
    assert (report.verdict, report.unjudged, report.findings) == ("inconclusive", ["plugin"], [])


def test_minilm_is_sound_on_one_screen(cli):
    path, inputs = minilm()
    result = cli("run", path, "--inputs", inputs, "--candidate", "ort")
    assert result.code == 0 and len(result.out.splitlines()) <= 80
    assert {row["node"] for row in result.report["layers"]} == {node.name for node in onnx.load(path).graph.node}
    assert result.report["outputs"][0]["lowest_cosine"] > 0.99999


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_minilm_only_rounds_under_emulation(precision):
    report = compare(*minilm(), candidate="emulate", precision=precision)
    assert report.verdict == "rounding" and "TensorRT" not in report.candidate.title


def test_minilm_with_one_operator_changed():
    path, inputs = minilm()
    model = onnx.load(path)
    node = [node.name for node in model.graph.node if node.op_type == "Erf"][3]
    report = compare(path, inputs, candidate="ort", candidate_model=saved(changed(model, node, "Tanh")))
    assert findings(report) == [("fault", [node])]
