"""A shader's FP16, told from a fault and from BF16."""

import numpy as np
import pytest

from benchmarks.graphs import Builder
from layerdiff import compare
from layerdiff.numerics.formats import BF16, FP16, round_to, storage
from tests.judge.support import half, judged
from tests.judge.test_hypotheses import accumulated
from tests.support import findings

EXACT, TENSOR_CORE, SHADER = 1024, 16, 1  # the terms that are added between two roundings


def judged_from_a_file(steps, factor=1.0):
    """One product for each step. The last is off by the factor."""
    b = Builder()
    x = half(np.abs(b.normal(32, 1024)))
    weights = [half(b.normal(1024, 32, scale=0.05) + 0.005) for _ in steps]
    source = b.input("x", x.shape)
    names = [b("MatMul", source, w, name=f"product{index}") for index, w in enumerate(weights)]
    tensors = {name: accumulated(x, w, step) for name, w, step in zip(names, weights, steps, strict=True)}
    tensors[names[-1]] = half(tensors[names[-1]] * factor)
    np.savez("saved.npz", **tensors)
    return compare(b.model(*names), {"x": x}, candidate="saved.npz", precision="fp16")


@pytest.mark.parametrize("steps", [[SHADER], [SHADER] * 4, [EXACT, SHADER, SHADER]])
def test_a_shaders_sums_are_rounding(steps):
    report = judged_from_a_file(steps)
    assert report.verdict == "rounding" and any("were held in FP16" in note for note in report.notes)


@pytest.mark.parametrize("others", [[EXACT], [EXACT] * 3, [TENSOR_CORE] * 3])
def test_the_same_error_in_one_node_alone_is_a_fault(others):
    assert findings(judged_from_a_file([*others, SHADER])) == [("fault", [f"product{len(others)}"])]


def test_a_shaders_fault_is_still_named():
    assert findings(judged_from_a_file([SHADER] * 4, factor=1.02)) == [("fault", ["product3"])]


@pytest.mark.parametrize(("fmt", "name"), [(FP16, "fp16"), (BF16, "bf16")])
def test_a_result_with_few_digits_is_named_by_its_operands(fmt, name):
    """A norm as a factor and a shift: with a large mean, the two nearly cancel."""
    b = Builder()
    x = round_to(b.normal(8, 512, scale=0.1, mean=5), fmt)
    factor = 1 / x.std(-1, keepdims=True)
    y = round_to(x * factor, fmt) - round_to(x.mean(-1, keepdims=True) * factor, fmt)
    model = b.model(b("LayerNormalization", b.input("x", x.shape), np.ones(512, np.float32), name="y"))
    assert BF16 in storage(y)
    assert judged(model, {"x": x}, {"y_out": y}, formats=["fp16"]).judgements["y_out"].arithmetic == name
