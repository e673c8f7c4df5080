"""Real TensorRT numbers, with known answers."""

import numpy as np
import pytest

from tests.support import FIXTURES, expected, feeds_of, fixture, live, polygraphy, recorded, tensors_of

RECORDINGS = sorted(path.parent.name for path in FIXTURES.glob("*/trt.json*"))


@pytest.mark.parametrize("command", ["run", "bisect"])
@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_gets_its_known_answer(cli, name, command):
    result, wanted = cli(command, *recorded(name)), expected(name)
    assert result.report["verdict"] == wanted["verdict"]
    assert result.findings == [(each["cause"], [each["node"]] if "node" in each else []) for each in wanted["findings"]]
    arithmetic = {row["node"]: row["arithmetic"] for row in result.report["layers"]}
    assert wanted["arithmetic"].items() <= arithmetic.items()
    assert result.code == (wanted["verdict"] == "diverged")
    assert all((row["suggested"] is None) == bool(wanted["findings"]) for row in result.report["outputs"])


@pytest.mark.parametrize("command", ["run", "bisect"])
def test_the_first_conv_leaves_a_tight_tolerance(cli, command):
    result = cli(command, *recorded("head-tf32", plain=False), "--atol", "1e-5", "--rtol", "1e-5")
    assert result.code == 1
    assert result.report["first_divergence"].items() >= {"node": "shared", "op": "Conv"}.items()
    assert "marking can hide a fault" in result.text


def test_the_suggested_tolerance_passes_polygraphy_and_is_not_loose(cli):
    outputs = cli("run", *recorded("head-tf32")).report["outputs"]
    folder = FIXTURES / "head-tf32"
    flags = [
        word
        for key in ("atol", "rtol")
        for word in (f"--{key}", *(f"{o['name']}:{o['suggested'][key]}" for o in outputs))
    ]
    common = ["run", "model.onnx", "--onnxrt", "--load-inputs", "inputs.json", "--load-outputs", "trt-plain.json"]
    assert polygraphy(*common, *flags, cwd=folder).returncode == 0
    assert polygraphy(*common, cwd=folder).returncode != 0
    for row in outputs:
        allowed = max(row["suggested"]["atol"], row["suggested"]["rtol"] * max(map(abs, row["range"])))
        assert allowed <= 10 * row["max_abs"]


def test_fp16_left_on_is_one_finding(cli):
    result = cli("run", *recorded("detector-fp16"), "--precision", "fp32")
    assert [cause for cause, _ in result.findings] == ["lower-precision"]


def test_fp16_shows_in_the_outputs_alone(cli):
    plain = FIXTURES / "detector-fp16" / "trt-plain.json"
    result = cli("run", *live("detector-fp16"), "--candidate", plain, "--precision", "fp32")
    assert [cause for cause, _ in result.findings] == ["lower-precision"]
    assert result.report["emulated"]["fp16"] < result.report["emulated"]["bf16"]


@pytest.mark.parametrize("name", ["head-tf32", "detector-fp16", "mlp-int8"])
def test_other_inputs_than_the_recordings_are_inconclusive(cli, name):
    np.savez("other.npz", **{key: value[..., ::-1] for key, value in feeds_of(name).items()})
    result = cli("run", *recorded(name), "--inputs", "other.npz")
    assert (result.code, result.findings) == (4, [])
    assert "inputs probably differ" in result.text


def test_a_loose_tolerance_hides_no_fault(cli):
    result = cli("run", *recorded("gelu-planted"), "--atol", "100")
    assert result.findings == [("fault", [expected("gelu-planted")["findings"][0]["node"]])]


def test_a_finding_can_be_allowed(cli):
    result = cli("run", *recorded("gelu-planted"), "--allow", expected("gelu-planted")["findings"][0]["node"])
    assert (result.code, result.findings, len(result.report["allowed"])) == (0, [], 1)


def test_a_wrong_reference_is_the_one_blamed(cli):
    trt = FIXTURES / "triangle-fault" / "trt.json"
    result = cli("run", *live("triangle-fault"), "--candidate", "ort", "--reference", trt)
    assert result.findings == [("fault", ["triangle"])]
    assert result.report["findings"][0]["side"] == "reference"


def test_outputs_in_an_npz_file_give_the_same_report(cli):
    np.savez("outputs.npz", **tensors_of("head-tf32"))
    from_npz = cli("run", *live("head-tf32"), "--candidate", "outputs.npz").report
    assert from_npz["layers"] == cli("run", *recorded("head-tf32", plain=False)).report["layers"]


def test_nothing_compared_is_no_pass(cli):
    np.savez("outputs.npz", stranger=np.zeros(3))
    result = cli("run", *live("head-tf32"), "--candidate", "outputs.npz")
    assert result.code == 2 and "Nothing can be compared" in result.err


def test_saved_outputs_need_their_inputs(cli):
    result = cli("run", FIXTURES / "head-tf32/model.onnx", "--candidate", FIXTURES / "head-tf32/trt.json")
    assert result.code == 2 and "--inputs" in result.err


def test_the_demo_is_labelled_and_fits_the_screen(cli):
    result = cli("demo")
    assert (result.code, result.report["verdict"]) == (0, "rounding")
    assert "This is a recording" in result.text and "TF32" in result.text
    assert max(map(len, result.out.splitlines())) <= 80 and "\x1b" not in result.out


def with_arrays(name):
    model, inputs, marked, plain = (
        fixture(name, each) for each in ("model.onnx", "inputs.npz", "marked.npz", "plain.npz")
    )
    return model, "--inputs", inputs, "--candidate", marked, "--candidate-plain", plain


def test_the_real_triangle_fault_has_a_cause(cli):
    assert cli("run", *recorded("triangle-fault")).report["findings"][0]["as_if"] == "upper=0"


def test_tensorrts_resize_rotary_attention_and_running_sum_only_round(cli):
    report = cli("run", *with_arrays("attention-fp16")).report
    assert (report["verdict"], report["unjudged"]) == ("rounding", [])
    assert [row["arithmetic"] for row in report["layers"]] == ["fp16"] * 4


def test_a_change_in_a_loop_that_tensorrt_ran(cli):
    """The engine was built with an alpha of 0.2."""
    [finding] = cli("run", *with_arrays("loop-planted")).report["findings"]
    assert (finding["nodes"], finding["inner"]) == (["b_node"], {"node": "t_node", "iteration": 0})
    assert finding["as_if"] == 'alpha=0.2 in LeakyRelu "t_node"'
