"""Saved outputs from an application that prepared its inputs wrongly, and near misses that it did not."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.diagnosis import every_tensor
from benchmarks.graphs import Builder
from benchmarks.preprocessing import DEVIATION, MEAN, interleaved, normalized
from layerdiff import compare
from layerdiff.data.store import Store
from layerdiff.diagnosis import input_guesses, input_search
from layerdiff.diagnosis.input_guesses import Guess, Misread, Mistake
from layerdiff.graph import files
from layerdiff.graph.emulate import emulated
from layerdiff.numerics.likeness import bits_foretold, nearest_order
from layerdiff.wording.inputs import Fed
from layerdiff.wording.say import say
from tests.support import changed, findings

PIXELS = np.float32(np.random.default_rng(0).integers(0, 256, (3, 3, 6, 8)))
IMAGES = normalized(PIXELS / 255)


def classifier(end=None, scale=1):
    b = Builder()
    x = b("Conv", b.input("x", ["n", 3, 6, 8]), b.normal(8, 3, 3, 3, scale=0.2) * scale, b.normal(8), name="first")
    x = b("Relu", b.conv(b("Relu", x, name="act"), 8, 8), name="late")
    x = b.linear(b("Flatten", x), 192, 40)
    return b.model(b(end or "Identity", x, name="y", **({"axis": 1} if end else {})))


def outputs_of(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feeds)


def save(path, model, samples, *, marked=False):
    Path(path).mkdir()
    for number, feeds in enumerate(samples):
        tensors = every_tensor(model, feeds) if marked else {"y_out": outputs_of(model, feeds)[0]}
        np.savez(f"{path}/{number}.npz", **tensors)
    return path


def samples_of(images):
    return [{"x": np.float32(each[None])} for each in images]


def answer(fed, ran=None, *, model=None, marked=False, **options):
    model = model or classifier()
    saved = save("saved", ran or model, samples_of(fed), marked=marked)
    return compare(model, samples_of(IMAGES[: len(fed)]), candidate=saved, **options)


def causes(report):
    return [each.cause for each in report.findings]


def in_precision(precision, tmp_path):
    files.save(emulated(files.load(classifier(), tmp_path / "loaded"), precision, tmp_path / "typed"), Path("e.onnx"))
    return onnx.load("e.onnx")


def channels_last(images):
    return np.ascontiguousarray(images.transpose(0, 2, 3, 1))


def padded(buffer, like):
    return np.frombuffer(buffer.tobytes().ljust(like.nbytes, b"\0")[: like.nbytes], like.dtype).reshape(like.shape)


UNIT, HALVES, BYTES, IDS = PIXELS / 255, PIXELS / 127.5 - 1, np.uint8(channels_last(PIXELS)), np.int64(PIXELS[0, 0])
RGBA = np.concatenate([UNIT, UNIT[:, :1]], axis=1)
MISTAKES = [
    (IMAGES, interleaved(IMAGES), "NHWC"),
    (interleaved(IMAGES), IMAGES, "NCHW"),
    (channels_last(IMAGES), IMAGES.reshape(3, 6, 8, 3), "NCHW"),
    (IMAGES, IMAGES.swapaxes(2, 3).reshape(IMAGES.shape), "height and width"),
    (IMAGES, IMAGES[:, ::-1], "BGR"),
    (IMAGES, normalized(UNIT[:, ::-1]), "BGR before"),
    (channels_last(IMAGES), channels_last(normalized(PIXELS)), "not divided by 255"),
    (IMAGES, normalized(UNIT / 255), "255 twice"),
    (IMAGES, IMAGES * DEVIATION + MEAN, "without ImageNet"),
    (IMAGES, normalized(IMAGES), "ImageNet's mean and deviation applied twice"),
    (IMAGES, HALVES, "0.5 applied"),
    (IMAGES, interleaved(PIXELS[:, ::-1]), "NHWC"),
    (IMAGES, padded(np.float16(IMAGES), IMAGES), "float16 bytes"),
    (IMAGES, padded(np.float64(IMAGES), IMAGES), "float64 bytes"),
    (IMAGES, np.trunc(IMAGES), "truncated"),
    (UNIT, padded(np.uint8(PIXELS), UNIT), "uint8 bytes"),
    (UNIT, PIXELS[:, ::-1], "BGR, then values not divided by 255"),
    (UNIT, IMAGES[:, ::-1], "ImageNet's mean and deviation applied, then BGR"),
    (UNIT[:, :1], HALVES[:, :1], "0.5 applied"),
    (RGBA, RGBA[:, [2, 1, 0, 3]], "BGR"),
    (HALVES, 2 * PIXELS - 1, "not divided by 255"),
    (HALVES, IMAGES, "ImageNet"),
    (PIXELS, IMAGES, "divided by 255 once too often, then ImageNet"),
    (BYTES, BYTES[..., ::-1], "BGR"),
    (IDS, np.int64(IDS.reshape(-1).view(np.int32)[: IDS.size]).reshape(IDS.shape), "int64 bytes read as int32"),
    (IDS, padded(np.int32(IDS), IDS), "int32 bytes read as int64"),
]


@pytest.mark.parametrize(("given", "fed", "words"), MISTAKES, ids=[words for *_, words in MISTAKES])
def test_the_usual_mistakes_are_among_the_guesses(tmp_path, given, fed, words):
    store = Store.write(tmp_path / "given", [[("x", given)]])
    stages = [list(each(store, ["x"], 0)) for each in (input_guesses.single_mistakes, input_guesses.combined_mistakes)]
    fitting = [
        say(Fed([guess], several_inputs=False))
        for guess in (*stages[0], *stages[1])
        if np.allclose(guess.fed(store, 0)["x"], fed, rtol=1e-5, atol=1e-4, equal_nan=True)
    ]
    assert fitting and words in fitting[0] and max(map(len, stages)) <= input_search._MOST_GUESSES


def test_each_mistake_has_its_own_words():
    steps = [*Mistake, Misread("int64", "int32")]
    assert len({say(Fed([Guess(("x",), (step,))], several_inputs=False)) for step in steps}) == len(steps)


@pytest.mark.parametrize(
    ("fed", "ran_in", "declared", "words"),
    [
        (interleaved(IMAGES), "fp32", "fp32", "the input in NHWC order"),
        (normalized(PIXELS[:2, ::-1]), "fp16", None, "BGR before normalizing, then pixels not divided by 255"),
        (UNIT[:1], "bf16", None, "pixels without ImageNet's mean"),
        (IMAGES[[1, 2, 0]], "fp16", "fp16", "the samples in another order"),
    ],
)
def test_outputs_alone_name_the_mistake(tmp_path, fed, ran_in, declared, words):
    report = answer(fed, in_precision(ran_in, tmp_path), precision=declared)
    assert findings(report) == [("input", [])] and report.findings[0].as_if.startswith(words)
    assert "probably differ" not in str(report) and not report.unjudged


@pytest.mark.parametrize(
    "fed",
    [
        IMAGES[:1, ::-1] + 0.02 * IMAGES[1:2],  # far nearer with BGR, but not within rounding
        np.stack([IMAGES[0, ::-1], IMAGES[1]]),  # in one sample only
        np.roll(IMAGES[:1], 1, axis=3),
    ],
)
def test_a_guess_that_is_only_closer_is_no_match(fed):
    assert causes(answer(fed)) == ["fault"]


def test_rounding_is_that_of_the_declared_precision(tmp_path):
    assert "input" not in causes(answer(IMAGES[:1, ::-1], in_precision("fp16", tmp_path), precision="fp32"))


@pytest.mark.parametrize("end", ["ArgMax", "Softmax"])
def test_one_class_or_a_saturated_score_names_nothing(end):
    report = answer(normalized(PIXELS[:1]) if end == "Softmax" else IMAGES[:1, ::-1], model=classifier(end))
    assert report.exit_code and "input" not in causes(report)


def test_a_fault_further_down_is_reported_beside_it():
    report = answer(IMAGES[:2, ::-1], changed(classifier(), "late", "Abs"), marked=True)
    assert findings(report) == [("input", []), ("fault", ["late"])] and report.findings[0].as_if == "BGR"


def test_a_wrong_weight_in_the_first_node_stays_a_fault():
    assert findings(answer(IMAGES[:1], classifier(scale=1.05), marked=True)) == [("fault", ["first"])]


def test_a_saved_reference_can_be_the_one():
    model = classifier()
    reference = save("saved", model, [{"x": IMAGES[[2, 0, 1]]}])
    [finding] = compare(model, {"x": IMAGES}, candidate="ort", reference=reference).findings
    assert (finding.cause, finding.side) == ("input", "reference")
    assert "rows" in finding.as_if and "The order is 2, 0 and 1." in finding.message


def test_the_applications_outputs_beside_a_right_marked_run():
    plain = save("plain", classifier(), samples_of(UNIT[:1]))
    [finding] = answer(IMAGES[:1], marked=True, candidate_plain=plain).findings
    assert finding.cause == "input" and "unmarked" in finding.message


def test_changes_that_the_model_cannot_tell_apart_are_both_named():
    b = Builder()
    x = b("InstanceNormalization", b.input("x", [1, 3, 6, 8]), b.normal(3), b.normal(3), epsilon=0.0)
    report = answer(IMAGES[:1, ::-1], model=b.model(b("Tanh", x, name="y")))
    [finding] = report.findings
    assert set(finding.as_if.split(", or ")) == {"BGR", "BGR before normalizing"} and "apart" in finding.message


def test_a_guess_that_cannot_run_spoils_no_other():
    b = Builder()
    rows = [b("Gather", b.normal(256, 8), b.input(name, IDS.shape, np.int64)) for name in ("ids", "types")]
    model, feeds = b.model(b("Add", *rows, name="y")), {"ids": IDS, "types": IDS % 2}
    saved = save("saved", model, [{"ids": feeds["types"], "types": feeds["ids"]}], marked=True)
    report = compare(model, feeds, candidate=saved)
    assert [each.as_if for each in report.findings] == ['two inputs swapped ("ids" and "types")']


def test_each_input_may_have_a_mistake_of_its_own():
    b = Builder()
    left, right = (b.conv(b.input(name, IMAGES.shape), 3, 4) for name in ("left", "right"))
    model, feeds = b.model(b("Mul", left, right, name="y")), {"left": UNIT, "right": UNIT[::-1]}
    for folder, fed, named in (
        ("apart", {"left": UNIT[:, ::-1], "right": 0 * UNIT}, {'BGR ("left")', 'the input left as zeros ("right")'}),
        ("alike", {name: x[:, ::-1] for name, x in feeds.items()}, {'BGR ("left" and "right")'}),
    ):
        report = compare(model, feeds, candidate=save(folder, model, [fed], marked=True))
        assert {each.as_if for each in report.findings} == named


def test_one_node_that_swaps_its_operands_stays_a_fault():
    b = Builder()
    model = b.model(b("Sub", b.input("a", [40]), b.input("b", [40]), name="y"))
    one, other = b.normal(2, 40)
    saved = save("saved", model, [{"a": other, "b": one}])
    assert findings(compare(model, {"a": one, "b": other}, candidate=saved)) == [("fault", ["y"])]


@pytest.mark.parametrize("ran_in", ["fp32", "fp16"])
def test_a_healthy_run_tries_nothing(tmp_path, monkeypatch, ran_in):
    monkeypatch.setattr(input_search.InputSearch, "run", lambda _: pytest.fail("searched"))
    assert not answer(IMAGES[:1], in_precision(ran_in, tmp_path)).findings


def test_what_counts_as_foretold():
    scores, others = Builder().normal(2, 10)
    assert bits_foretold(scores, scores * 1.001, others) > 50
    assert bits_foretold(scores, others, others) == 0
    one_hot = np.float32(np.arange(1000) == 7)
    assert bits_foretold(one_hot, one_hot, np.full(1000, 1e-3)) == 1
    assert bits_foretold(np.zeros(10), np.zeros(10), others) == 0
    mask = np.arange(100) < 30
    assert bits_foretold(mask, mask, ~mask) == 30


def test_equal_results_keep_their_places():
    one, other = Builder().normal(2, 10)
    assert nearest_order([one, one, other], [one, one, other]) == (0, 1, 2)
    assert nearest_order([other[:5], one], [one, other[:5]]) == (1, 0)
