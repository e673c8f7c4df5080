"""A conversion is whole, or says what is not; and one that was made elsewhere can be the start."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from benchmarks.graphs import Builder
from benchmarks.packed import in_fp16
from layerdiff import InputError, compare
from layerdiff.graph.model import graphs
from tests.commands.test_fix import check_cure, fix, kept
from tests.support import FIXTURES, feeds_of, findings, live, parsed, saved

RANDOM = np.random.default_rng(0)
X, W = (RANDOM.standard_normal(shape).astype(np.float32) for shape in ((4, 64), (64, 64)))
NORM = "p = Mul({0}, {0}) m = ReduceMean(p, last) r = Sqrt(m) {1} = Div({0}, r)"


def model_of(text, inputs="", **more):
    model = parsed(
        f"(float[4,64] x{inputs}) => (float[4,64] y) {{{text}}}", w=W / 8, big=np.float32(300), last=[-1], **more
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def on(**feeds):
    np.savez("in.npz", x=X, **feeds)
    return ["--inputs", "in.npz"]


def stored_types():
    cure = onnx.load("out.onnx")
    return [each.data_type for graph in graphs(cure.graph) for each in graph.initializer if len(each.dims) == 2]


@pytest.mark.parametrize(
    ("first", "left"),
    [
        ("g = com.microsoft.Gelu(x)", []),
        ("g, , , s = com.microsoft.SkipLayerNormalization(x, x, gain)", []),
        ("g = com.microsoft.FusedGemm<activation='Relu'>(x, w)".replace("'", '"'), []),
        ("g = com.microsoft.Trilu(x)", ["g_node"]),  # no table has its types, so they come from a run
    ],
)
def test_what_follows_a_contrib_operator_is_converted(cli, first, left):
    shaped = "size = Shape(g) h = Reshape(g, size) t = MatMul(h, w) u = Mul(t, big)"
    model = model_of(f"{first} {shaped} {NORM.format('u', 'y')}", gain=np.ones(64, np.float32))
    report = compare(model, {"x": X}, candidate="emulate", precision="fp16")
    assert findings(report) == [("overflow", ["p_node"])] and ("stayed in FP32" in str(report)) == bool(left)
    result = fix(cli, saved(model), *on())
    assert result.code == 0 and "p_node" in kept(result) and result.report["unconverted"] == left
    assert stored_types() == [TensorProto.FLOAT16] and result.report["low_precision_share"] == 1
    assert cli("run", "model.onnx", *on(), "--candidate-model", "out.onnx").code == 0


def test_the_share_counts_what_could_not_be_converted(cli):
    b = Builder()
    y = b("ConvTranspose", b.conv(b.input("x", [1, 4, 8, 8]), 4, 4), b.normal(4, 4, 3, 3, scale=0.2), name="up")
    result = fix(cli, saved(b.model(y)), precision="bf16")
    assert (result.report["unconverted"], result.report["low_precision_share"]) == (["up"], 0.5)
    assert "converted whole" not in result.text and "50% of the multiply-accumulates" in result.text
    assert "converted whole" in fix(cli, "model.onnx").text


@pytest.mark.parametrize("command", ["run", "fix"])
def test_a_precision_that_reaches_no_node_is_an_error(cli, command):
    flags = ["--precision", "fp16", "--candidate", "emulate", *["-o", "out.onnx"] * (command == "fix")]
    result = cli(command, saved(model_of("y = com.microsoft.Trilu(x)")), *flags)
    assert result.code == 2 and "reaches no node" in result.err and not Path("out.onnx").exists()
    assert cli(command, saved(model_of("t = com.microsoft.Trilu(x) y = Tanh(t)")), *flags).code == 0


INSIDE = "t = MatMul({0}, w) u = Mul(t, big) " + NORM.format("u", "{1}")
BODIES = {
    "If": f"""y = If(c) <then_branch = a () => (float[4,64] z) {{{INSIDE.format("x", "z")}}},
        else_branch = b () => (float[4,64] e) {{e = MatMul(x, w)}}>""",
    "Loop": f"""y = Loop(twice, c, x) <body = a (int64 i, bool go, float[4,64] v) => (bool go, float[4,64] z)
        {{{INSIDE.format("v", "z")}}}>""",
    "function": "y = my.block(x, w, big, last)",
}
BLOCK = f'<domain: "my", opset_import: ["": 18]> block (x, w, big, last) => (z) {{{INSIDE.format("x", "z")}}}'


@pytest.mark.parametrize("kind", BODIES)
def test_a_body_is_converted_and_only_its_overflow_is_kept(cli, kind):
    model = model_of(BODIES[kind], ", bool c", twice=np.int64(2), functions=BLOCK * (kind == "function"))
    result = fix(cli, saved(model), *on(c=np.array(True)))
    assert [each["op"] for each in result.report["kept"]] == ["Mul", "ReduceMean", "Sqrt"]
    assert stored_types() == [TensorProto.FLOAT16] and result.report["low_precision_share"] == 1
    assert ("did not run on any sample" in result.text) == (kind == "If")
    assert bool(result.report["flags"]) == (kind != "function")  # an inlined node has no name in the original
    check_cure(model, {"x": X, "c": np.array(True)})


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_a_converted_file_has_its_failing_nodes_lifted(cli, keep_io_types):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    original, feeds = onnx.load(FIXTURES / "encoder-overflow/model.onnx"), feeds_of("encoder-overflow")
    copy = onnx.ModelProto.FromString(original.SerializeToString())
    given = convert_float_to_float16(copy, keep_io_types=keep_io_types, node_block_list=["attn_softmax"])
    result = fix(cli, saved(given, "fp16.onnx"), *live("encoder-overflow")[1:])
    assert result.code == 0 and "ln2_square" in kept(result) and all(name.startswith("ln2") for name in kept(result))
    assert "lifts" in result.text and "16-bit types already" in result.text and not result.report["flags"]
    cure = onnx.shape_inference.infer_shapes(onnx.load("out.onnx"))
    types = {each.name: each.type.tensor_type.elem_type for each in cure.graph.value_info}
    results = {node.name: types.get(node.output[0]) for node in cure.graph.node}
    assert (results["attn_softmax"], results["ff1"]) == (TensorProto.FLOAT, TensorProto.FLOAT16)
    assert list(cure.graph.input) == list(given.graph.input) and list(cure.graph.output) == list(given.graph.output)
    assert compare(original, feeds, candidate_model="fp16.onnx").exit_code == 1
    assert compare(original, feeds, candidate_model="out.onnx").exit_code == 0


def test_a_sound_converted_file_needs_nothing(cli):
    result = fix(cli, saved(in_fp16(model_of("t = MatMul(x, w) y = Tanh(t)"))), *on())
    assert (result.code, kept(result)) == (0, []) and 0 < result.report["error_after"] < 2e-3


@pytest.mark.parametrize(("factor", "code"), [(300, 2), (3, 0)])
def test_an_output_that_its_own_type_cannot_hold(cli, factor, code):
    model = parsed("(float16[4,64] x) => (float16[4,64] y) {t = Mul(x, k) y = Mul(t, t)}", k=np.float16(factor))
    result = fix(cli, saved(model), *on())
    assert result.code == code and ("does not fit its FP16 type" in result.err) == bool(code)


def test_the_api_raises_for_a_model_without_floats():
    with pytest.raises(InputError, match="none computes in floats"):
        compare(parsed("(int64[2] x) => (int64[2] y) {y = Neg(x)}"), candidate="emulate", precision="bf16")


@pytest.mark.parametrize(("table", "lifted"), [("a = Mul(at, rate) t = Sin(a)", True), ("t = Identity(rate)", False)])
def test_a_converted_files_table_of_positions_is_lifted(cli, table, lifted):
    model = parsed(
        f"(float[4,64] x) => (float[4,64] y) {{at = Cast<to=1>(steps) {table} u = Mul(x, t) y = MatMul(u, w)}}",
        steps=np.arange(64) * 30,
        rate=np.float32(0.7001953125),  # which FP16 holds
        w=W / 8,
    )
    result = fix(cli, saved(in_fp16(model), "fp16.onnx"), *on())
    assert ("t_node" in kept(result), "u_node" in kept(result)) == (lifted, False)
    check_cure(model, {"x": X}, 2e-3)
