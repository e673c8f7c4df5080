"""The built-in metrics on arrays: each known value, beside a near miss."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit, softmax
from scipy.stats import entropy

from layerdiff import InputError
from layerdiff.core.requirement import Requirement
from layerdiff.numerics import boxes, metrics

LOGITS = np.random.default_rng(0).standard_normal((50, 10)).astype(np.float32)


def test_top1_counts_rows_and_takes_no_nan_for_agreement():
    other = LOGITS.copy()
    other[0] *= -1
    other[1, LOGITS[1].argmax()] = np.nan
    assert metrics.top1(3 * LOGITS + 1, LOGITS) == metrics.Reading(1.0, 50)
    assert metrics.top1(other, LOGITS).value == 0.96


def test_a_lone_score_is_one_of_two_classes():
    reference = np.float32([[0.4], [0.9]])
    assert metrics.top1(reference + 0.05, reference).value == 1
    assert metrics.top1(np.float32([[0.6], [0.9]]), reference).value == 0.5


@pytest.mark.parametrize(("above", "wanted"), [(4, 1), (5, 0)])
def test_top5_takes_the_fifth_place_and_not_the_sixth(above, wanted):
    reference = np.eye(1, 10, dtype=np.float32)
    candidate = reference.copy()
    candidate[0, 1 : 1 + above] = 2
    assert metrics.top5(candidate, reference).value == wanted
    assert metrics.top5(0 * reference, np.roll(reference, 1)).value == 0


def test_kl_is_from_the_reference_and_the_same_for_logits_and_probabilities():
    other = 2 * LOGITS
    wanted = entropy(softmax(LOGITS, 1), softmax(other, 1), axis=1).mean()
    assert metrics.kl(other, LOGITS).value == pytest.approx(wanted, rel=1e-5)
    assert metrics.kl(softmax(other, 1), softmax(LOGITS, 1)).value == pytest.approx(wanted, rel=1e-4)
    assert metrics.kl(LOGITS, other).value != pytest.approx(wanted, rel=0.1)
    assert metrics.kl(LOGITS + 5, LOGITS).value < 1e-12 and metrics.kl(LOGITS * np.nan, LOGITS).value == math.inf


def test_cosine_is_the_lowest_and_ignores_length():
    reference = np.float32([[1, 0], [1, 0], [0, 0]])
    assert metrics.cosine(7 * reference, reference).value == 1
    assert metrics.cosine(np.float32([[1, 0], [1, 1], [0, 0]]), reference).value == pytest.approx(0.5**0.5)
    assert metrics.cosine(0 * reference, reference).value == 0


@pytest.mark.parametrize("form", ["labels", "first", "last"])
def test_miou_gives_a_small_class_its_full_weight(form):
    reference = np.zeros((1, 16, 16), np.int64)
    reference[0, 0, :4] = 2
    candidate = reference.copy()
    candidate[0, 0, :2] = 0
    pair = [each if form == "labels" else np.eye(3, dtype=np.float32)[each] for each in (candidate, reference)]
    pair = [each.transpose(0, 3, 1, 2) for each in pair] if form == "first" else pair
    assert metrics.miou(*pair).value == pytest.approx((252 / 254 + 2 / 4) / 2)


def test_psnr_takes_its_peak_from_the_reference():
    image = np.linspace(0, 1, 64, dtype=np.float32)
    assert metrics.psnr(image + 0.01, image).value == pytest.approx(40, abs=1e-3)
    assert metrics.psnr(image / 10 + 0.01, image / 10).value == pytest.approx(20, abs=1e-3)
    assert metrics.psnr(np.uint8([11, 9]), np.uint8([10, 10])).value == pytest.approx(48.13, abs=0.01)


def test_spectral_hears_pitch_and_not_phase():
    time = np.arange(16000)[None]
    tone = np.sin(0.3 * time)
    assert metrics.spectral(-tone, tone).value < 1e-9 and metrics.spectral(tone[:, :-10], tone).value < 0.02
    assert metrics.spectral(np.sin(0.33 * time), tone).value > 1


def scene(seed):
    """Forty boxes apart, as centres and sizes, and their scores for five classes. The first ten are confident."""
    random = np.random.default_rng(seed)
    places = np.hstack(
        [60.0 * np.transpose(np.divmod(random.permutation(100)[:40], 10)) + 50, random.uniform(20, 50, (40, 2))]
    )
    scores = random.uniform(0.001, 0.02, (40, 5))
    scores[np.arange(10), np.arange(10) % 5] = random.uniform(0.7, 0.95, 10)
    return places, scores


def corners(places):
    return np.hstack([places[:, :2] - places[:, 2:] / 2, places[:, :2] + places[:, 2:] / 2])


def detr(places, scores):
    rest = np.maximum(1 - scores.sum(1, keepdims=True), 0.01)
    return {"logits": 3 + np.log(np.hstack([scores, rest]))[None], "pred_boxes": places[None] / 640}


LAYOUTS = {
    "yolov8": lambda p, s: {"output0": np.hstack([p, s]).T[None]},
    "yolov5": lambda p, s: {"output0": np.hstack([p, s.max(1)[:, None], s / s.max(1)[:, None]])[None]},
    "after nms": lambda p, s: {"output0": np.column_stack([corners(p), s.max(1), s.argmax(1)])[None]},
    "detr": detr,
    "rt-detr": lambda p, s: {"logits": logit(s)[None], "pred_boxes": p[None] / 640},
    "torchvision": lambda p, s: {"boxes": corners(p), "labels": s.argmax(1), "scores": s.max(1)},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@given(seed=st.integers(0, 1000))
def test_detections_keep_class_and_place_in_any_order(layout, seed):
    places, scores = scene(seed)
    reference = layout(places, scores)

    def kept(places, scores):
        candidate, names = layout(places, scores), boxes.outputs_of(reference)
        return boxes.count_kept([candidate[name] for name in names], [reference[name] for name in names])

    order = np.random.default_rng(seed).permutation(40)
    assert kept(places[order] + 0.5, scores[order]) == (10, 10)
    assert kept(places, np.roll(scores, 1, axis=1))[0] == 0
    moved, faded, invented = places.copy(), scores.copy(), scores.copy()
    moved[0, :2] += 700
    faded[0] *= 0.3
    invented[39, 0] = 0.9
    assert (kept(moved, scores), kept(places, faded), kept(places, invented)) == ((9, 11), (9, 10), (10, 11))


def test_a_score_that_only_crosses_the_line_loses_no_box():
    def rows(score):
        return [np.float32([[[0, 0, 9, 9, score, 1]]])]

    assert boxes.count_kept(rows(0.49), rows(0.51)) == (1, 1) and boxes.count_kept(rows(0.39), rows(0.51)) == (0, 1)


@pytest.mark.parametrize(("height", "kept"), [(5.1, 1), (4.9, 0)])
def test_a_box_is_kept_while_half_of_it_overlaps(height, kept):
    ours, theirs = ([np.float32([[[0, 0, 10, each, 0.9, 1]]])] for each in (height, 10))
    assert boxes.count_kept(ours, theirs)[0] == kept


@pytest.mark.parametrize("text", ["top1>=0.99", "kl(a:0)<0.01", "dir/score.py:mine(a,b*)>-2", "psnr(f(x))>=40"])
def test_a_requirement_reads_back(text):
    assert str(Requirement.parse(text)) == text


def test_a_limit_itself_holds_only_with_an_equals_sign():
    assert Requirement.parse("top1 >= 99%").holds(0.99) and not Requirement.parse("top1>0.99").holds(0.99)
    assert not Requirement.parse("kl<=1").holds(math.nan)


@pytest.mark.parametrize(
    ("text", "words"),
    [("top1", "in quotes"), ("topl>=0.9", '"top1"'), ("top1>=99", "0.99"), ("kl<=nan", "finite"), ("kl==0", "like")],
)
def test_a_mistyped_requirement(text, words):
    with pytest.raises(InputError, match=words):
        Requirement.parse(text)
