"""Live OpenVINO. The BF16 tests skip on a CPU for which it has no such kernels."""

import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import parser

from benchmarks.graphs import FAMILIES, Builder
from layerdiff import BackendError, bisect, compare
from tests.support import changed, environment, findings, minilm, process, saved, small

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs OpenVINO")
VERDICTS = {"fp32": "match", "bf16": "rounding"}


def in_openvino(model, feeds, precision, function=compare, **options):
    try:
        return function(model, feeds, candidate="openvino", precision=precision, **options)
    except BackendError as error:
        if "no BF16 kernels" in str(error):
            pytest.skip(str(error))
        raise


@pytest.mark.parametrize("precision", VERDICTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_healthy_model_raises_no_alarm(family, precision):
    model, sample = FAMILIES[family](0)
    report = in_openvino(model, sample(np.random.default_rng(0)), precision)
    assert (report.verdict, report.candidate.backend) == (VERDICTS[precision], "openvino")
    assert ("bf16" in {row.arithmetic for row in report.layers}) == (precision == "bf16")


@pytest.mark.parametrize("precision", VERDICTS)
def test_minilm_is_sound_and_one_changed_operator_is_its_only_finding(precision):
    path, feeds = minilm()
    assert in_openvino(path, feeds, precision).verdict == VERDICTS[precision]
    model = onnx.load(path)
    node = [each.name for each in model.graph.node if each.op_type == "Erf"][3]
    report = in_openvino(path, feeds, precision, candidate_model=changed(model, node, "Tanh"))
    assert findings(report) == [("fault", [node])]


@pytest.mark.parametrize("precision", VERDICTS)
def test_bisect_writes_a_reproducer_that_needs_only_openvino(precision):
    model, feeds = small()
    report = in_openvino(
        model, feeds, precision, bisect, candidate_model=changed(model, "act", "Softsign"), repro="repro"
    )
    assert findings(report) == [("fault", ["act"])] and report.reproducer.verified

    def exit_code():
        words = shlex.split(report.reproducer.command)[1:]
        return subprocess.run([sys.executable, *words], cwd="repro", env=environment(), capture_output=True).returncode

    assert exit_code() == 1 and "import layerdiff" not in Path("repro/reproduce.py").read_text()
    saved(changed(onnx.load("repro/model.onnx"), "act", "Tanh"), "repro/model.onnx")
    assert exit_code() == 0


def test_fix_is_advised_only_where_the_types_of_a_graph_count():
    model, sample = FAMILIES["transformer"](0)
    feeds = sample(np.random.default_rng(0))
    [ours] = in_openvino(model, feeds, "bf16", max_error=1e-4).findings
    [emulated] = compare(model, feeds, candidate="emulate", precision="bf16", max_error=1e-4).findings
    assert (ours.cause, ours.advice) == ("amplified", "Use --precision fp32.") and "layerdiff fix" in emulated.advice


def test_a_node_that_it_lacks_is_found_by_bisect(cli):
    b = Builder()
    model = saved(b.model(b("Neg", b("Det", b("Tanh", b.input("x", [2, 3, 3])), name="rare"))))
    assert "layerdiff bisect" in cli("run", model, "--candidate", "openvino").err
    result = cli("bisect", model, "--candidate", "openvino", "--repro", "repro")
    assert result.findings == [("fault", ["rare"])] and result.report["reproducer"]["verified"]


def test_tensors_keep_their_names_where_it_drops_nodes():
    text = """<ir_version: 10, opset_import: ["": 20]>
        g (float[?,4] x, float[1] unused, bfloat16[2] h, float s, bool[2] b) =>
        (float[?,4] y, float[?,4] same, float[?,4] x, bfloat16[2] twice, float minus, bool[2] other) {
        kept = Dropout(x) t = Tanh(kept) y = Identity(t) same = Dropout(t)
        twice = Add(h, h) minus = Neg(s) other = Not(b) }"""
    rest = {
        "unused": np.float32([1]),
        "h": np.array([1.5, -3], ml_dtypes.bfloat16),
        "s": np.float32(2),
        "b": np.array([True, False]),
    }
    samples = [{"x": Builder().normal(rows, 4), **rest} for rows in (3, 1)]
    report = in_openvino(parser.parse_model(text), samples, "fp32")
    assert report.verdict == "match" and len(report.outputs) == 6 and max(row.rel_l2 for row in report.outputs) < 1e-6


def test_weights_in_a_file_of_their_own():
    model, sample = FAMILIES["transformer"](0)
    Path("far away").mkdir()
    onnx.save(model, "far away/model.onnx", save_as_external_data=True, location="weights.bin")
    assert in_openvino("far away/model.onnx", sample(np.random.default_rng(0)), "fp32").verdict == "match"
    assert {path.name for path in Path("far away").iterdir()} == {"model.onnx", "weights.bin"}


def test_it_can_be_the_reference():
    model, feeds = small()
    report = compare(
        model, feeds, candidate="ort", reference="openvino", candidate_model=changed(model, "act", "Softsign")
    )
    assert [(each.side, each.nodes) for each in report.findings] == [("candidate", ["act"])]
    assert report.reference.precision == "fp32"


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_precision_that_it_would_ignore_is_refused(cli, precision):
    result = cli("run", saved(small()[0]), "--candidate", "openvino", "--precision", precision)
    assert result.code == 2 and "fp32 or bf16" in result.err


def test_bf16_never_gives_way_to_fp32_on_an_older_cpu(cli, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    result = cli("run", saved(small()[0]), "--candidate", "openvino", "--precision", "bf16")
    if result.code == 0:
        pytest.skip("this OpenVINO cannot be held to AVX2")
    assert result.code == 3 and "no BF16 kernels" in result.err


def test_doctor_starts_it(cli):
    report = cli("doctor").report
    [line] = [each for each in report["components"] if each["name"] == "openvino"]
    assert line["ok"] and line["state"].startswith("OpenVINO 20") and "openvino" in report["summary"]


def test_its_telemetry_is_never_imported(tmp_path):
    Path("spy").mkdir()
    Path("spy/openvino_telemetry.py").write_text(f"open({str(tmp_path / 'sent')!r}, 'w').close()\nraise ImportError")
    path = os.pathsep.join([str(tmp_path / "spy"), environment()["PYTHONPATH"]])
    model = small()[0]
    sides = ["--candidate", "openvino", "--candidate-model", saved(changed(model, "act", "Softsign"), "other.onnx")]
    assert (
        "A reproducer" in process("bisect", saved(model), *sides, "--repro", "repro", PYTHONPATH=path).communicate()[0]
    )
    assert "OpenVINO" in process("doctor", PYTHONPATH=path).communicate()[0] and not Path("sent").exists()
    # The spy stands in for the real package, so this sends nothing either; it shows that a bare import would.
    subprocess.run([sys.executable, "-c", "import openvino"], env=environment(PYTHONPATH=path), check=True)
    assert Path("sent").exists()
