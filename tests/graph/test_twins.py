"""Names that mean other tensors in the candidate's model."""

import numpy as np
import onnx
import pytest

from benchmarks import diagnosis, sized_faults
from benchmarks.graphs import Builder, transformer
from layerdiff import compare
from tests.support import changed, findings

MODEL, SAMPLE = transformer(2)
FEEDS = SAMPLE(np.random.default_rng(0))


def shifted(model, by):
    """Each inner tensor takes the name of a later one."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    inner = [name for node in copy.graph.node for name in node.output][:-1]
    names = dict(zip(inner, inner[by:] + inner[:by], strict=True))
    for node in copy.graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in each] for each in (node.input, node.output))
    return copy


@pytest.mark.parametrize("by", [1, 7])
@pytest.mark.parametrize("faults", [0, 2])
def test_shifted_names_raise_no_alarm_and_hide_no_fault(by, faults):
    other, wrong = MODEL, [node.name for node in MODEL.graph.node if node.op_type == "Softmax"][:faults]
    for name in wrong:
        other = changed(other, name, axis=-2)
    report = compare(MODEL, FEEDS, candidate="ort", candidate_model=shifted(other, by))
    assert findings(report) == [("fault", [name]) for name in wrong] and not report.unobserved
    assert "paired by their places" in report.setup[0]


def test_names_that_are_shifted_by_a_whole_block_of_shared_weights():
    b = Builder()
    x, weights = b.input("x", [4, 16]), b.constant(b.normal(16, 16, scale=0.25))
    for block in range(6):
        x = b("Tanh", b("MatMul", x, weights), name=f"act{block}")
    other = shifted(changed(model := b.model(x), "act2", "Softsign"), 2)
    assert findings(compare(model, candidate="ort", candidate_model=other)) == [("fault", ["act2"])]


def test_a_recording_of_a_model_with_shifted_names():
    np.savez("marked.npz", **diagnosis.every_tensor(other := shifted(MODEL, 1), FEEDS))
    assert compare(MODEL, FEEDS, candidate="marked.npz", candidate_model=other).exit_code == 0


def test_nodes_that_were_added_shift_no_name():
    right = diagnosis.every_tensor(MODEL, FEEDS)
    adds = [node for node in MODEL.graph.node if node.op_type == "Add" and np.abs(right[node.output[0]]).max() < 1e3]
    faults = {node.output[0]: ("scale", 1e-3, None) for node in adds[::3]}
    report = compare(MODEL, FEEDS, candidate="ort", candidate_model=sized_faults.plant(MODEL, faults, None))
    assert findings(report) == [("fault", [node.name]) for node in adds[::3]] and not report.setup
