"""Old versions of ONNX Runtime, each in a bare environment of its own."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from benchmarks import patterns
from benchmarks.graphs import Builder
from layerdiff import InputError, bisect, compare
from tests.support import changed, findings, interpreter, parsed, saved, small, wide, with_pattern

PADDED = ("optimization", ["bad_pad", "bad_pool"])


def test_the_oldest_environment_is_bare():
    code = "import importlib.util as u, sys; print(sys.version_info[:2], *map(u.find_spec, sys.argv[1:]))"
    words = [*shlex.split(interpreter("ort-1.19")), "-c", code, "onnx", "polygraphy", "layerdiff", "ml_dtypes"]
    assert subprocess.check_output(words, text=True) == "(3, 8) None None None None\n"


def test_bisect_names_the_pass_in_python_3_8(cli):
    python, model = interpreter("ort-1.19"), saved(with_pattern(patterns.zero_pad))
    result = cli("bisect", model, "--candidate", "ort", "--candidate-python", python, "--repro", "repro")
    side, reproducer = result.report["candidate"], result.report["reproducer"]
    assert result.findings == [PADDED] and result.report["findings"][0]["passes"] == ["Pad_Fusion"]
    assert side["version"] == "1.19.2" and side["interpreter"]["python"].startswith("3.8.")
    assert "1.19.2 CPU (Python 3.8" in result.text and "To test those too, give --reference ort." in result.text
    assert reproducer["verified"] and "Python 3.8" in Path("repro/README.md").read_text()
    script = shlex.split(reproducer["command"])[1:]
    codes = [
        subprocess.run([*each, *script], cwd="repro").returncode for each in (shlex.split(python), [sys.executable])
    ]
    assert codes == [1, 0]


@pytest.mark.parametrize("old", ["candidate", "reference"])
@pytest.mark.parametrize(
    ("pattern", "cure"), [(patterns.zero_pad, "Pad_Fusion"), (patterns.idle_transpose, "MatMulAddFusion")]
)
def test_an_upgrade_has_its_node_its_pass_and_the_version_that_is_right(old, pattern, cure):
    sides = {"candidate": "ort", "reference": "ort", f"{old}_python": interpreter("ort-1.23")}
    first, narrowed = compare(with_pattern(pattern), **sides), bisect(with_pattern(pattern), repro="repro", **sides)
    for report in (first, narrowed):
        new = (report.reference if old == "candidate" else report.candidate).version
        assert [(each.cause, each.side) for each in report.findings] == [("optimization", old)]
        assert report.summary.endswith(f"Version {new} is right there, and 1.23.2 is wrong.")
        assert report.outputs[0].rel_l2 > 0.1
    [finding] = narrowed.findings
    assert finding.passes == [cure] and finding.nodes and all(name.startswith("bad") for name in finding.nodes)
    assert narrowed.reproducer.verified and "1.23.2" in Path("repro/README.md").read_text().splitlines()[0]


def test_a_fault_that_both_versions_have_is_no_match():
    model = with_pattern(patterns.norm)
    if compare(model, candidate="ort").verdict == "match":
        pytest.skip("this ONNX Runtime does not have the fault")
    report = compare(model, candidate="ort", reference="ort", reference_python=interpreter("ort-1.23"))
    assert [each.side for each in report.findings] == ["candidate", "reference"] and report.outputs[0].rel_l2 < 1e-5
    assert report.summary.endswith("Both versions are wrong there.")


@pytest.mark.parametrize("old", ["candidate", "reference"])
def test_a_node_that_one_version_gets_wrong(old):
    """1.23.2 caps the scores after it has added the mask, and so lets masked keys in."""
    b = Builder()
    keys, mask = b.input("k", [1, 2, 6, 8]), np.where(np.tri(6, dtype=bool), 0, -np.inf).astype(np.float32)
    model = b.model(b("Attention", b("Tanh", b.input("q", [1, 2, 6, 8])), keys, keys, mask, softcap=2.0, name="attend"))
    model.opset_import[0].version = 23
    report = compare(model, candidate="ort", reference="ort", **{f"{old}_python": interpreter("ort-1.23")})
    assert findings(report) == [("fault", ["attend"])] and report.findings[0].side == old
    assert report.summary.endswith("is right there, and 1.23.2 is wrong.")


def test_no_version_is_called_right_without_a_fault_or_for_another_model():
    (model, feeds), sides = (
        wide(),
        {"candidate": "ort", "reference": "ort", "reference_python": interpreter("ort-1.19")},
    )
    same, other = (compare(model, feeds, candidate_model=x, **sides) for x in (None, changed(model, "act", "Erf")))
    assert (same.verdict, findings(other)) == ("match", [("fault", ["act"])])
    assert "Version" not in same.summary + other.summary


def test_a_reference_that_runs_only_marked_says_what_to_do(cli):
    sides = ["--candidate", "ort", "--reference", "ort", "--reference-python", interpreter("ort-1.23")]
    result = cli("run", saved(with_pattern(patterns.idle_cast)), *sides)
    assert result.code == 3 and "The reference could not run" in result.err and "Make that side the" in result.err


def test_a_saved_run_starts_no_command(cli):
    python = f"env SECRET=hunter2 {interpreter('ort-1.19')}"
    cli(
        "run", saved(with_pattern(patterns.zero_pad)), "--candidate", "ort", "--candidate-python", python, "--save", "a"
    )
    assert not any(b"hunter2" in file.read_bytes() for file in Path().rglob("*") if file.is_file())
    refused = cli("bisect", "--run", "a")
    assert refused.code == 2 and "give --candidate-python again" in refused.err
    assert cli("bisect", "--run", "a", "--candidate-python", python).findings == [PADDED]
    assert cli("show", "bad_pad", "--run", "a").code == 0

    index = json.loads(Path("a/run.json").read_text())
    index["origin"]["arguments"]["candidate_python"] = "touch planted"
    Path("a/run.json").write_text(json.dumps(index))
    assert cli("bisect", "--run", "a").code == 2 and not Path("planted").exists()


def test_fix_check_and_steps_work_there(cli):
    python, (model, _) = interpreter("ort-1.19"), wide(64)
    far = ["--candidate-python", python]
    fixed = cli("fix", saved(model), "--precision", "fp16", "--candidate", "emulate", *far, "-o", "out.onnx")
    assert fixed.code == 0 and fixed.report["candidate"]["version"] == "1.19.2"
    model.opset_import[0].version = 22
    assert cli("check", saved(model)).code == 0
    checked = cli("check", saved(model), *far)
    assert checked.code == 1 and "1.19.2" in checked.report["runtimes"][0]
    stream = parsed("(float[4] x, float[4] s) => (float[4] y, float[4] t) {t = Add(x, s) y = Tanh(t)}")
    report = compare(stream, {"x": np.ones(4)}, candidate="ort", candidate_python=python, steps=3, feedback="t=s")
    assert (report.verdict, report.generation.steps) == ("match", 3)


def test_bf16_crosses_to_a_python_without_ml_dtypes():
    model = parsed("(bfloat16[4] x) => (bfloat16[4] y) {a = Cast<to=1>(x) b = Exp(a) y = Cast<to=16>(b)}")
    feeds = {"x": np.array([0.5, -1, 2, 3], ml_dtypes.bfloat16)}
    report = compare(model, feeds, candidate="ort", candidate_python=interpreter("ort-1.23"))
    assert report.exit_code == 0 and report.outputs[0].max_abs == 0


def test_weights_in_a_file_of_their_own_are_found_by_an_old_version():
    model, feeds = wide()
    Path("models").mkdir()
    onnx.save(model, "models/model.onnx", save_as_external_data=True, location="weights.bin")
    report = compare("models/model.onnx", feeds, candidate="ort", candidate_python=interpreter("ort-1.19"))
    assert report.verdict == "match"


def test_what_cannot_run_there_is_refused():
    (model, feeds), python = small(), interpreter("ort-1.19")
    np.savez("out.npz", last_out=np.zeros((4, 16), np.float32))
    with pytest.raises(InputError, match="nothing would run in --candidate-python"):
        compare(model, feeds, candidate="out.npz", candidate_python=python)
    with pytest.raises(InputError, match="A callable cannot go"):
        compare(model, feeds, candidate=print, candidate_python=python)
