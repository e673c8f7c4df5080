"""The readers of a suspect say whether it is what they read."""

import numpy as np
import pytest

from benchmarks.graphs import Builder
from layerdiff.judge.judgement import Status
from tests.judge.support import judged

X = Builder().normal(8, 32)


def chain(ops):
    b = Builder()
    y = b.input("x", X.shape)
    for at, op in enumerate(ops):
        y = b(op, y, name=f"t{at}")
    return b.model(y)


def results(ops, factors=()):
    functions = {"Tanh": np.tanh, "Sin": np.sin, "Exp": np.exp, "Neg": np.negative}
    found, y = {}, X
    for at, op in enumerate(ops):
        y = found[f"t{at}_out"] = functions[op](y) * np.float32(dict(factors).get(at, 1))
    return found


def outcome(ops, tensors):
    result = judged(chain(ops), {"x": X}, tensors, may_presume=True, gpu=False)
    return result.with_status(Status.FAULT), sorted(result.mismatched)


@pytest.mark.parametrize("unwritten", [["t1_out"], ["t1_out", "t2_out", "t3_out"]])
def test_tensors_that_were_never_written_are_left_out(unwritten):
    ops = ["Exp", "Sin", "Neg", "Tanh", "Exp", "Sin"]
    assert outcome(ops, results(ops) | dict.fromkeys(unwritten, 0 * X)) == ([], unwritten)


def test_zeros_that_were_read_are_a_fault():
    ops = ["Exp", "Sin", "Neg", "Tanh", "Exp", "Sin"]
    assert outcome(ops, results(ops, {1: 0})) == (["t1_out"], [])


@pytest.mark.parametrize("factor", [1.00002, 1.005, 3])
def test_two_faults_in_a_row_do_not_excuse_each_other(factor):
    ops = ["Exp", "Sin", "Tanh", "Exp"]
    assert outcome(ops, results(ops, {1: factor, 2: factor})) == (["t1_out", "t2_out"], [])


def test_any_number_of_shifted_names_is_recognised():
    ops = ["Exp", "Sin"] * 10
    right = results(ops)
    shifted = {f"t{at}_out": right[f"t{at + 1}_out"] for at in range(19)} | {"t19_out": right["t19_out"]}
    faults, left_out = outcome(ops, shifted)
    assert (faults, len(left_out)) == ([], 19)
    assert "t19_out" in outcome(ops, shifted | {"t19_out": right["t19_out"] * np.float32(1.01)})[0]
