"""The Python names and keywords, and reports whose words behave as the strings that they were."""

import copy
import dataclasses
import json
import pickle
from pathlib import Path

import pytest

import layerdiff
from tests.support import FIXTURES, changed, saved, small

KEYWORDS = {
    "candidate": "ort",
    "reference": "ort:plain",
    "candidate_model": None,
    "candidate_plain": None,
    "precision": "fp32",
    "atol": 1e-4,
    "rtol": 1e-3,
    "max_error": 0.1,
    "allow": ["act"],
    "shapes": {"x": [2, 16]},
    "samples": 2,
    "seed": 1,
    "min_shapes": "x:1x16",
    "opt_shapes": "x:2x16",
    "max_shapes": {"x": (4, 16)},
    "workspace": "1G",
    "plugins": [],
    "calibration_cache": None,
    "timeout": 100,
    "memory": 1 << 32,
    "max_builds": 20,
    "repro": None,
    "workaround": None,
    "json": "report.json",
    "html": Path("report.html"),
    "save": "kept",
}


@pytest.mark.parametrize("name", ["compare", "bisect", "assert_close"])
def test_every_keyword_is_taken(name):
    report = getattr(layerdiff, name)(model=saved(small()[0]), inputs=None, **KEYWORDS)
    assert isinstance(report, layerdiff.Report) and (report.samples, report.tolerance.rtol) == (2, 1e-3)
    assert json.loads(Path("report.json").read_text()) == report.to_dict() == json.loads(report.to_json())
    assert Path("report.html").exists() and Path("kept/run.json").exists()


def test_the_errors_keep_their_family_and_codes():
    assert issubclass(layerdiff.InputError, layerdiff.LayerdiffError)
    assert issubclass(layerdiff.BackendError, layerdiff.LayerdiffError)
    assert (layerdiff.InputError.exit_code, layerdiff.BackendError.exit_code) == (2, 3)
    with pytest.raises(layerdiff.InputError, match="does not exist"):
        layerdiff.compare("absent.onnx", candidate="ort")
    with pytest.raises(layerdiff.InputError, match='"fp8" is unknown'):
        layerdiff.compare(*small(), precision="fp8")


def test_a_failed_assertion_carries_its_report():
    model, feeds = small()
    with pytest.raises(AssertionError) as caught:
        layerdiff.assert_close(model, [feeds], candidate="ort", candidate_model=changed(model, "act", "Softsign"))
    assert caught.value.args[0] is caught.value.report and str(caught.value).startswith("DIVERGED  1 finding")


@pytest.fixture(scope="module")
def report():
    folder = FIXTURES / "triangle-fault"
    return layerdiff.compare(
        folder / "model.onnx", folder / "inputs.json", candidate=folder / "trt.json", precision="tf32"
    )


def test_the_words_of_a_report_are_strings(report):
    finding = report.findings[0]
    words = {
        "run": report.command,
        "diverged": report.verdict,
        "fault": finding.cause,
        "candidate": finding.side,
        "tf32": report.layers[0].arithmetic,
    }
    for text, word in (*words.items(), ("tf32", report.candidate.precision)):
        assert isinstance(word, str) and word == text and word in {text} and {word: 1}[text]
        assert (str(word), f"{word:>9}", repr(word), json.dumps(word)) == (text, f"{text:>9}", repr(text), f'"{text}"')


def test_a_report_is_plain_data(report):
    def types(value):
        items = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
        return {type(value)}.union(*map(types, items))

    assert types(report.to_dict()) <= {dict, list, str, int, float, bool, type(None)}
    assert pickle.loads(pickle.dumps(report)) == report
    assert dataclasses.asdict(report).keys() == report.to_dict().keys()
    assert report.findings[0].nodes == ["triangle"] and report.notes == list(report.notes)


@pytest.mark.parametrize(("verdict", "code"), [("match", 0), ("rounding", 0), ("diverged", 1), ("inconclusive", 4)])
def test_a_callers_own_verdict_gives_its_code(report, verdict, code):
    changed_report = copy.copy(report)
    changed_report.verdict = verdict
    assert changed_report.exit_code == code
