"""Engine descriptions: recorded from TensorRT-RTX, and written here in the forms of TensorRT 8.6 and 10."""

import json
from pathlib import Path

import onnx
import pytest

from tests.support import FIXTURES, fixture, saved, small

RECORDED = {
    "head-tf32": "fp32",
    "head-fp32": "fp32",
    "gelu-planted": "fp32",
    "triangle-fault": "fp32",
    "detector-fp16": "fp16",
    "encoder-overflow": "fp16",
    "encoder-bf16": "bf16",
    "mlp-int8": "int8",
}


def layer(name, kind, reads, gives=None, nodes=None, key="Format/Datatype", **more):
    tensors = [[{"Name": "t", "Dimensions": [1, 8], key: each}] for each in (reads, gives or reads)]
    listed = {} if nodes is None else {"Metadata": "\x1f".join(f"[ONNX Layer: {node}]" for node in nodes)}
    return {"Name": name, "LayerType": kind, "Inputs": tensors[0], "Outputs": tensors[1], **listed, **more}


def described(*layers, path="layers.json"):
    Path(path).write_text(json.dumps({"Layers": layers, "Bindings": ["x", "y"]}).replace("\\u001f", "\x1f"))
    return path


def profile(path, **times):
    entries = [{"name": name, "timeMs": 9 * time, "averageMs": time} for name, time in times.items()]
    Path(path).write_text(json.dumps([{"count": 9}, *entries]))
    return path


@pytest.mark.parametrize(("name", "precision"), RECORDED.items())
def test_a_recorded_engine(cli, name, precision):
    folder = FIXTURES / name
    result = cli("inspect", fixture(name, "engine.json"), "--model", folder / "model.onnx", "--precision", precision)
    products = {node.name for node in onnx.load(folder / "model.onnx").graph.node if node.op_type in ("Conv", "MatMul")}
    compute = [each for each in result.report["layers"] if each["role"] == "compute"]
    assert products <= {node for each in compute for node in each["nodes"]}
    assert {(each["precision"], each["tf32_possible"]) for each in compute} == {(precision, precision == "fp32")}
    assert result.code == 0 and result.report["work_shares"] == {precision: 1} and "bindings" in result.text


@pytest.mark.parametrize(
    ("spelling", "precision"),
    [
        ("Row major linear FP32", "fp32"),
        ("Channel major FP32 format where channel % 4 == 0", "fp32"),
        ("Two wide channel vectorized row major FP16 format", "fp16"),
        ("Thirty-two wide channel vectorized row major Int8 format", "int8"),
        ("Channel major BF16 format where channel % 8 == 0", "bf16"),
        *[("Float", "fp32"), ("Half", "fp16"), ("BFloat16", "bf16"), ("Int8", "int8"), ("FP8", "fp8")],
        ("N/A due to dynamic shapes", "unknown"),
    ],
)
@pytest.mark.parametrize("key", ["Format/Datatype", "Datatype"])
def test_every_spelling_of_a_type(cli, spelling, precision, key):
    result = cli("inspect", described(layer("c", "CaskConvolution", spelling, "Float", ["c", "act"], key)))
    assert [(each["nodes"], each["precision"]) for each in result.report["layers"]] == [(["c", "act"], precision)]


def test_a_jetson_nano_engine_that_is_not_int8(cli):
    half = "Two wide channel vectorized row major FP16 format"
    path = described(
        layer("Reformatting CopyNode for Input Tensor 0 to first + act", "Reformat", "Row major linear FP32", half),
        layer("first + PWN(act)", "CaskConvolution", half),
        layer("last", "CaskGemmMatrixMultiply", "Row major linear FP32"),
    )
    result = cli("inspect", path, "--precision", "int8", "--capability", "5.3", "--model", saved(small()[0]))
    assert (result.code, result.findings) == (1, [("fallback", ["first", "act", "last"])])
    assert result.report["work_shares"] == {"fp16": 0.5, "fp32": 0.5} and result.report["reformats"] == 1
    assert "no fast INT8" in result.text and not any(each["tf32_possible"] for each in result.report["layers"])


def test_fp16_left_on_is_a_mismatch(cli):
    result = cli("inspect", fixture("detector-fp16", "engine.json"), "--precision", "fp32")
    assert result.code == 1 and [cause for cause, _ in result.findings] == ["lower-precision"]


def test_an_opaque_region_is_never_guessed(cli):
    region = layer("{ForeignNode[first...last]}", "Myelin", "Half", nodes=["first", "act", "last"])
    result = cli(
        "inspect", described(region, layer("c", "CaskConvolution", "Half", nodes=["c"])), "--precision", "fp16"
    )
    assert result.code == 4 and result.report["layer_shares"] == {"unknown": 0.5, "fp16": 0.5}


def test_an_engine_without_details_says_how_to_rebuild(cli):
    result = cli("inspect", described("conv1 + relu1", "conv2"))
    assert result.code == 4 and "--profilingVerbosity=detailed" in result.text
    assert {each["precision"] for each in result.report["layers"]} == {"unknown"}


@pytest.mark.parametrize(
    ("times", "words"),
    [
        ({"move": 0.8, "a": 0.3, "b": 0.01}, "more on reformats"),
        ({"move": 0.01, "a": 0.1, "b": 1.0}, "fell back take"),
        ({"move": 0.0, "a": 0.005, "b": 0.0001}, "too small to gain"),
    ],
)
def test_why_fp16_is_no_faster(cli, times, words):
    wide = described(*(layer(name, "gemm", "Float", nodes=[name]) for name in "ab"), path="wide.json")
    layers = layer("move", "Reformat", "Float", "Half"), layer("a", "gemm", "Half"), layer("b", "gemm", "Float")
    each = 0.002 if "small" in words else 0.5
    profiles = ["--profile", profile("1.json", a=each, b=each), "--profile", profile("2.json", **times)]
    result = cli("inspect", wide, described(*layers), *profiles)
    assert words in result.text and result.report["other"]["latency_ms"] == pytest.approx(sum(times.values()))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["head-tf32/trt.json"], "--exportLayerInfo"),
        (["head-tf32/engine.json", "--profile"], "--exportProfile"),
        (["head-tf32/engine.json", "--profile", "other.json"], "the same engine"),
        (["head-tf32/engine.json", "--capability", "nano"], "like 5.3"),
    ],
)
def test_bad_input(cli, arguments, words):
    profile("other.json", elsewhere=1.0)
    result = cli("inspect", FIXTURES / arguments[0], *arguments[1:])
    assert result.code == 2 and words in result.err


@pytest.mark.no_gpu
def test_a_model_needs_tensorrt(cli):
    result = cli("inspect", saved(small()[0]))
    assert result.code == 3 and "--exportLayerInfo" in result.err


OPEN = "N/A due to dynamic shapes"


@pytest.mark.parametrize(
    ("kind", "more", "precision"),
    [
        ("CaskConvolution", {"Weights": {"Type": "Int8", "Count": 9}}, "int8"),
        ("CaskConvolution", {"Weights": {"Type": "Half", "Count": 9}}, "fp16"),
        ("CaskGemmMatrixMultiply", {"TacticName": "sm80_xmma_gemm_f16f16_f16f32_f32_nn_n"}, "fp16"),
        ("CaskGemmMatrixMultiply", {}, "unknown"),
        ("Myelin", {"Weights": {"Type": "Int8", "Count": 9}}, "unknown"),
    ],
)
def test_without_types_a_product_is_known_by_its_weights_or_its_kernel(cli, kind, more, precision):
    assert cli("inspect", described(layer("c", kind, OPEN, **more))).report["layer_shares"] == {precision: 1}


def test_the_kinds_of_classic_layers(cli):
    kinds = {"MyelinReformat": "reformat", "Myelin": "opaque", "DLA": "opaque", "FusedLayerNorm": "other"}
    result = cli("inspect", described(*(layer(kind, kind, "Half") for kind in kinds)))
    assert {each["kind"]: each["role"] for each in result.report["layers"]} == kinds
    assert "no convolution" not in result.text and 'The DLA runs "DLA"' in result.text


def test_of_a_fused_region_one_profile_counts(cli):
    names = ["a_myl0_1", "__myl_Fc_myl0_2", "__myl_Fc_myl1_1", "a [profile 1]_myl2_1", "__myl_Fc_myl2_2"]
    report = cli("inspect", described(*(layer(name, "gemm", "Half") for name in names))).report
    assert [each["name"] for each in report["layers"]] == names[:3]


def test_a_nodes_name_ends_before_its_function_and_one_profile_counts(cli):
    layers = [layer(f"c{x}", "gemm", "Half", nodes=["a|b | Local Function: F", "c"]) for x in ("", " [profile 1]")]
    assert [each["nodes"] for each in cli("inspect", described(*layers)).report["layers"]] == [["a|b", "c"]]


@pytest.mark.parametrize(
    ("tactic", "shown", "code"),
    [
        ("gemm_f32f32_tf32f32_f32_nn", "FP32 (TF32) ", 1),
        ("gemm_f32f32_f32f32_f32_nn", "FP32 note", 0),
        ("", "(TF32?)", 0),
    ],
)
def test_a_kernels_name_settles_tf32(cli, tactic, shown, code):
    result = cli("inspect", described(layer("c", "gemm", "Float", TacticName=tactic)), "--precision", "fp32")
    assert shown in result.text and result.code == code and ("--noTF32" in result.text) == bool(code)
