"""With many or large samples, the outputs are compared on all and the layers on a few."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from layerdiff import BackendError, compare
from layerdiff.diagnosis import screening
from tests.diagnosis.test_limit import EMULATED, FP16, cancelling, normal
from tests.support import changed, findings, parsed, saved

CLIPPED = "(float[4,16] x) => (float[4,16] y) {a = Relu(x) y = Tanh(a)}"
LOADER = """import numpy as np
def load_data():
    for number in range(60):
        yield {"x": np.random.default_rng(number).standard_normal((8, 64), np.float32) * (1 if number == 47 else 100)}
"""


def positive(count, but=()):
    return [{"x": np.abs(normal(4, 16, seed=at)) - (at in but)} for at in range(count)]


@pytest.mark.parametrize(("count", "more", "judged"), [(32, {}, 32), (33, {}, 4), (33, {"all_samples": True}, 33)])
def test_how_many_are_judged(count, more, judged):
    report = compare(parsed(CLIPPED), positive(count), **FP16, **more)
    assert (report.verdict, report.samples) == ("rounding", count)
    assert len(report.layer_samples or range(count)) == judged
    assert ("--all-samples" in " ".join(report.setup)) == (judged < count)


@pytest.mark.parametrize(
    ("count", "room", "more", "is_screened"),
    [(12, 12, {}, False), (12, 11, {}, True), (8, 1, {}, False), (12, 1, {"all_samples": True}, False)],
)
def test_large_samples_are_screened_though_they_are_few(count, room, more, is_screened, monkeypatch):
    one_sample = 2 * 3 * 4 * 16 * 4  # two sides, three tensors of 4x16 floats
    monkeypatch.setattr(screening, "_MOST_BYTES", room * one_sample)
    model = parsed(CLIPPED)
    sides = {"candidate": "ort", "candidate_model": changed(model, "a_node", "Abs")}
    report = compare(model, positive(count, [7]), **sides, **more)
    assert findings(report) == [("fault", ["a_node"])] and report.past_limit == [7]
    assert (len(report.layer_samples or range(count)) < count) == is_screened


@pytest.mark.parametrize("bad", [0, 41, 99])
def test_a_fault_that_one_sample_shows_is_found_under_its_number(bad):
    model = parsed(CLIPPED)
    report = compare(model, positive(100, [bad]), candidate="ort", candidate_model=changed(model, "a_node", "Abs"))
    assert findings(report) == [("fault", ["a_node"])] and report.past_limit == [bad]
    assert report.findings[0].sample == report.worst.sample == report.layers[0].worst.sample == bad


def judged_of_forty(good, require=()):
    """`good` changes that output in sample 7. The other is further off in every sample, and most in the last."""
    model, x = parsed("(float[64] x) => (float[64] good, float[64] noisy) {good = Neg(x) noisy = Abs(x)}"), normal(64)
    Path("out").mkdir()
    for at in range(40):
        np.savez(f"out/{at}.npz", good=-x * (good if at == 7 else 1.01), noisy=abs(x) * (1.5 + at / 100))
    return compare(model, [{"x": x}] * 40, candidate="out", require=require).layer_samples


@pytest.mark.parametrize(("good", "is_judged"), [(1.03, True), (1.015, False)])
def test_a_sample_that_fails_is_judged_though_another_output_is_worse(good, is_judged):
    assert (7 in judged_of_forty(good)) == is_judged


@pytest.mark.parametrize(("good", "is_judged"), [(1.11, True), (1.09, False)])
def test_so_is_one_that_stands_out_within_its_output(good, is_judged):
    assert (7 in judged_of_forty(good, require="cosine(good)>=0.5")) == is_judged


@pytest.mark.parametrize(("negative", "is_judged"), [(..., True), (0, False)])
def test_so_is_one_in_which_both_sides_give_only_nan(negative, is_judged):
    feeds = positive(40)
    feeds[7]["x"][negative] = -1
    report = compare(parsed("(float[4,16] x) => (float[4,16] y) {y = Sqrt(x)}"), feeds, candidate="ort")
    assert (7 in report.layer_samples) == is_judged


@pytest.mark.parametrize(("late", "is_judged"), [(1e-2, True), (1e-4, False)])
def test_a_step_at_which_the_state_jumps_is_judged(late, is_judged):
    def adding(first=0, late=0):
        table = np.ones((8, 4), np.float32) + np.float32([first, 0, 0, *[late] * 5])[:, None]
        text = """(int64[1] at, float[1,4] total) => (float[1,4] y, int64[1] next, float[1,4] sum) <int64[1] one = {1}>
                  {row = Gather(table, at) sum = Add(total, row) y = Neg(sum) next = Add(at, one)}"""
        return parsed(text, table=table)

    start = {"at": np.int64([0]), "total": np.zeros((1, 4), np.float32)}
    sides = {"candidate": "ort", "candidate_model": adding(first=1e-4, late=late)}
    report = compare(adding(), start, steps=8, feedback=["next=at", "sum=total"], **sides)
    assert report.worst.sample != 3 and (3 in report.layer_samples) == is_judged


def test_saved_outputs_are_screened_too():
    model, feeds = parsed(CLIPPED), positive(40, [37])
    wrong = onnxruntime.InferenceSession(changed(model, "a_node", "Abs").SerializeToString())
    Path("out").mkdir()
    for number, feed in enumerate(feeds):
        np.savez(f"out/{number}.npz", y=wrong.run(None, feed)[0])
    report = compare(model, feeds, candidate="out")
    assert (report.verdict, report.past_limit) == ("diverged", [37]) and 37 in report.layer_samples


def test_what_excuses_the_judged_samples_does_not_excuse_the_others():
    model = parsed(CLIPPED)
    sides = {"candidate": "ort", "candidate_model": changed(model, "a_node", "Abs"), "allow": ["a_node"]}
    assert compare(model, positive(40, [3]), **sides).exit_code == 0
    assert compare(model, positive(40, range(20)), **sides).verdict == "inconclusive"
    assert compare(model, positive(40, range(20)), all_samples=True, **sides).exit_code == 0


def test_a_screened_run_is_shown_and_continued(cli, monkeypatch):
    Path("a").mkdir()
    monkeypatch.chdir("a")
    Path("load.py").write_text(LOADER + "def gap(a, b):\n    return abs(a - b).max()")
    options = ["--data-loader-script", "load.py:load_data", *EMULATED]
    result = cli("run", saved(cancelling()), *options, "--html", "page.html")
    assert result.report["past_limit"] == [47] and "in sample 47" in Path("page.html").read_text(encoding="utf-8")
    assert cli("show", "--export", "node.npz").report["sample"] == 47
    assert 0.9 < np.load("node.npz")["reference.y"].std() < 1.1
    unjudged = min(set(range(60)) - set(result.report["layer_samples"]))
    assert "--all-samples" in cli("show", "--sample", unjudged).err

    first = cli("run", "model.onnx", *options, "--require", "load.py:gap<=0.01", "--all-samples").report
    monkeypatch.chdir(shutil.move(Path.cwd(), Path.cwd().with_name("moved")))
    again = cli("bisect").report
    assert (again["metrics"], again["layer_samples"]) == (first["metrics"], None)


LOOKUP = "(int64[2] ids, float[10,4] table) => (float[2,4] y) {e = Gather(table, ids) y = Tanh(e)}"


@pytest.mark.parametrize(("count", "bad"), [(100, 57), (100, 99), (5, 3), (5, 0)])
def test_a_sample_that_does_not_run_is_named_unless_any_might_not(count, bad):
    feeds = [{"ids": np.array([1, 10 if at == bad else 9]), "table": normal(10, 4)} for at in range(count)]
    with pytest.raises(BackendError, match="out of data bounds") as caught:
        compare(parsed(LOOKUP), feeds, candidate="ort")
    assert re.findall(r"stopped at sample (\d+)", str(caught.value)) == ([str(bad)] if bad else [])
    assert "\x1e" not in str(caught.value)


def test_a_step_that_does_not_run_is_named():
    model = parsed("""(int64[1] at, float[3,4] table) => (float[1,4] y, int64[1] next) <int64[1] one = {1}>
                      {y = Gather(table, at) next = Add(at, one)}""")
    options = {"inputs": {"table": normal(3, 4)}, "candidate": "ort", "feedback": ["next=at"]}
    assert compare(model, steps=3, **options).verdict == "match"
    with pytest.raises(BackendError, match="stopped at step 3,"):
        compare(model, steps=5, **options)
