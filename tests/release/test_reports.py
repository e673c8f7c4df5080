"""Report schema 1 and the exit codes, for every command."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks import quantizers
from benchmarks.graphs import Builder
from tests.support import FIXTURES, live, recorded, saved, small

EVERY_ANSWER = "schema command model verdict summary findings notes"
SIDE = "backend title version device precision"
DIFFERENCE = "max_abs mean_abs rel_l2 cosine outside worst range new_nan new_inf shape reference_shape suggested"
LAYER = f"{DIFFERENCE} node op tensor own_error inherited_error arithmetic arithmetic_detail steps module source"
ELEMENT = "sample index candidate reference"
FINDING = "cause nodes message advice passes side share tensor sample level cured_by_marking intermittent module source"
COMPARISON = (
    "candidate reference samples tolerance max_error setup first_divergence outputs allowed unjudged unobserved "
    "emulated stages pairing quantizers steps builds inside reproducer layers"
)
ENGINE = "engine precision layer_shares work_shares fallbacks reformats casts latency_ms layers"
OPERAND = "name producer consumers dtype shape range rel_l2"


def holds(report, **objects):
    """`objects` maps a path, its steps joined by two underscores, to its keys. A list stands for its first item."""
    assert report["schema"] == 1
    for path, keys in objects.items():
        value = report
        for step in [] if path == "top" else path.split("__"):
            value = value[step][0] if isinstance(value[step], list) else value[step]
        wanted = f"{EVERY_ANSWER} {keys}" if path == "top" else keys
        assert set(wanted.split()) <= value.keys(), path
    return True


def outcome(result):
    return result.report["command"], result.report["verdict"], result.code


@pytest.mark.parametrize("command", ["run", "bisect"])
def test_a_comparison(cli, command):
    result = cli(command, *recorded("triangle-fault"))
    assert outcome(result) == (command, "diverged", 1)
    assert holds(
        result.report,
        top=COMPARISON,
        candidate=SIDE,
        reference=SIDE,
        tolerance="atol rtol",
        first_divergence="node op tensor",
        findings=FINDING,
        layers=LAYER,
        layers__worst=ELEMENT,
        outputs=f"{DIFFERENCE} name marked_rel_l2 top1_agreement lowest_cosine",
    )
    assert outcome(cli(command, *recorded("head-fp32"))) == (command, "match", 0)
    allowing = cli(command, *recorded("triangle-fault"), "--allow", "triangle")
    assert outcome(allowing) == (command, "rounding", 0) and holds(allowing.report, allowed=FINDING)


def test_an_inconclusive_comparison(cli):
    np.savez("other.npz", **{onnx.load(live("head-fp32")[0]).graph.node[0].output[0]: np.zeros(1, np.float32)})
    assert outcome(cli("run", *live("head-fp32"), "--candidate", "other.npz")) == ("run", "inconclusive", 4)


def test_a_reproducer(cli):
    report = cli("run", *recorded("triangle-fault"), "--repro", "repro").report
    assert report["command"] == "bisect" and holds(report, reproducer="path nodes command verified")


def test_quantizers(cli):
    model, samples = quantizers.network(0)
    other = saved(quantizers.quantized(model, samples), "int8.onnx")
    report = cli("run", saved(model), "--candidate", "ort", "--candidate-model", other).report
    assert holds(report, quantizers="node tensor kind format snr_db clipped range_used cost")


def test_a_pytorch_reference():
    exports = pytest.importorskip("benchmarks.exports")
    module, model, feeds = exports.exported(exports.resnet18, False)
    report = exports.compare(model, feeds, candidate="ort", reference=module).to_dict()
    assert holds(report, pairing="modules folded unpaired")
    assert list(report["stages"]) == ["PyTorch to ONNX", "ONNX to the candidate"]


def test_demo(cli):
    result = cli("demo")
    assert outcome(result) == ("run", "rounding", 0)
    assert holds(result.report, top=COMPARISON, outputs__suggested="atol rtol")


def test_show(cli):
    result = cli("show", "--run", FIXTURES / "saved-run-1")
    assert outcome(result) == ("show", "diverged", 0)
    assert holds(
        result.report,
        top="node op tensor sample layer module source attributes inputs outputs stretch fits side against worst "
        "histogram places heatmap",
        layer=LAYER,
        inputs=OPERAND,
        outputs=OPERAND,
        worst=ELEMENT,
    )


def test_fix(cli):
    flags = ["--candidate", "emulate", "--precision", "fp16", "-o", "out.onnx"]
    result = cli("fix", *live("encoder-overflow"), *flags)
    assert outcome(result) == ("fix", "fixed", 0)
    assert holds(
        result.report,
        top="precision candidate setup output samples held_back kept error_before error_after error_held_back "
        "low_precision_share latency_ms flags builds",
        candidate=SIDE,
        kept="node op reason ran_in",
        flags="trtexec polygraphy",
    )
    assert outcome(cli("fix", saved(small()[0]), *flags, "--max-error", 1e-9)) == ("fix", "failed", 1)


def test_check(cli):
    model = small()[0]
    result = cli("check", saved(model))
    assert outcome(result) == ("check", "ok", 0) and holds(result.report, top="opset nodes runtimes repairs output")
    model.graph.node.reverse()
    result = cli("check", saved(model))
    assert outcome(result) == ("check", "failed", 1) and holds(result.report, findings=FINDING)
    assert outcome(cli("check", "model.onnx", "-o", "out.onnx")) == ("check", "repaired", 0)


def test_inspect(cli):
    engine, other = FIXTURES / "mlp-int8/engine.json", FIXTURES / "head-fp32/engine.json"
    result = cli("inspect", engine, other)
    assert outcome(result) == ("inspect", "ok", 0)
    assert holds(
        result.report,
        top=f"{ENGINE} other fast_precisions",
        other=ENGINE,
        layers="name nodes precision tf32_possible kind role multiply_accumulates time_ms",
    )
    assert outcome(cli("inspect", other, "--precision", "int8")) == ("inspect", "failed", 1)
    Path("bare.json").write_text(json.dumps({"Layers": ["conv"]}))
    assert outcome(cli("inspect", "bare.json")) == ("inspect", "inconclusive", 4)


def test_mark(cli):
    result = cli("mark", saved(small()[0]), "-o", "marked.onnx")
    assert outcome(result) == ("mark", "ok", 0) and holds(result.report, top="output inputs tensors commands")


def test_doctor(cli):
    result = cli("doctor")
    assert outcome(result) == ("doctor", "ok", 0)
    assert holds(result.report, top="components fast_precisions", components="name state ok fix")
    names = {each["name"] for each in result.report["components"]}
    assert names >= {"layerdiff", "GPU", "ort", "ort:cuda", "ort:tensorrt", "trt", "PyTorch"}


def test_doctor_without_onnx_runtime(cli, monkeypatch, tmp_path):
    Path("onnxruntime.py").write_text("raise ImportError('damaged')")
    monkeypatch.syspath_prepend(tmp_path)  # the workers inherit it
    assert outcome(cli("doctor")) == ("doctor", "unusable", 3)


@pytest.mark.parametrize(
    "words",
    [
        "run absent.onnx",
        "bisect absent.onnx",
        "show --run absent",
        "triage",
        "fix absent.onnx --precision fp16 -o out.onnx",
        "check absent.onnx",
        "inspect absent.json",
        "mark absent.onnx -o out.onnx",
        "demo --html absent/page.html",
        "doctor --capability fast",
        "run --no-such-flag",
    ],
)
def test_bad_input_exits_2(cli, words):
    assert cli(*words.split(), report=False).code == 2


@pytest.mark.parametrize("command", ["run", "bisect"])
def test_a_runtime_that_fails_exits_3(cli, command):
    b = Builder()
    model = saved(b.model(b("Mystery", b.input("x", [2]), domain="vendor")))
    assert cli(command, model, "--candidate", "ort").code == 3
