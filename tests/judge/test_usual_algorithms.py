"""What common runtimes lose in a node is also allowed where that node is not observed."""

import numpy as np
import onnxruntime
import pytest

from benchmarks.graphs import Builder
from layerdiff.judge.judgement import Status
from tests.judge.support import judged
from tests.numerics.support import CPU, normal


def judge_output(b, last, x, result=None):
    """The statuses of a healthy result, and of one that is 2% too large."""
    model = b.model(b("Mul", last, np.float32(0.7), name="y"))
    if result is None:
        [result] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    return [judged(model, {"x": x}, {"y_out": result * k}, **CPU).judgements["y_out"].status for k in (1, 1.02)]


def test_a_transform_of_length_400():
    b, x = Builder(), normal(1, 8000, 1)
    spectrum = b("STFT", b.input("x", x.shape), np.int64(160), np.float32(np.hanning(400)))
    assert judge_output(b, spectrum, x) == [Status.SOUND, Status.FAULT]


def test_a_running_sum_of_equal_terms():
    b, x = Builder(), np.full((1, 100_000), 0.01, np.float32)
    assert judge_output(b, b("CumSum", b.input("x", x.shape), np.int64(1)), x) == [Status.SOUND, Status.FAULT]


def test_a_resize_with_pytorchs_positions():
    torch = pytest.importorskip("torch")
    b, x = Builder(), normal(1, 2, 50, 700)
    resized = b("Resize", b.input("x", x.shape), "", "", np.int64([1, 2, 77, 1111]), mode="linear")
    result = torch.nn.functional.interpolate(torch.from_numpy(x), (77, 1111), mode="bilinear").numpy() * 0.7
    assert judge_output(b, resized, x, result) == [Status.SOUND, Status.FAULT]


def test_an_unobserved_nearest_resize_is_no_near_tie():
    b, x = Builder(), normal(1, 2, 9, 9)
    resized = b("Resize", b.input("x", x.shape), "", np.float32([1, 1, 2, 2]))
    model = b.model(b("Mul", resized, np.float32(0.7), name="y"))
    result = x.repeat(2, 2).repeat(2, 3) * np.float32(0.7)
    assert not judged(model, {"x": x}, {"y_out": result}, **CPU).judgements["y_out"].coarse
