"""Judging a trace."""

import numpy as np
import pytest

from benchmarks.graphs import Builder
from layerdiff.core.vocabulary import Precision
from layerdiff.judge.judgement import Status, Why
from tests.judge import support
from tests.judge.support import trace_of

X = Builder().normal(8, 32)


def judge_of(model, **assumed):
    return support.judge_of(model, {"x": X}, **assumed)


def tanh():
    b = Builder()
    return b.model(b("Tanh", b.input("x", X.shape), name="act"))


@pytest.mark.parametrize(
    ("result", "status", "arithmetic"),
    [
        (np.tanh(X), Status.SOUND, Precision.FP32),
        (np.float32(np.float16(np.tanh(X))), Status.SOUND, Precision.FP16),
        (np.tanh(X) * np.float32(1.0002), Status.FAULT, None),  # as small as FP16's rounding, but not stored in it
    ],
)
def test_rounding_is_named_and_a_wrong_factor_is_a_fault(result, status, arithmetic):
    judge = judge_of(tanh(), gpu=False)
    judge.judge(trace_of(act_out=result))
    judgement = judge.result().judgements["act_out"]
    assert (judgement.status, judgement.arithmetic) == (status, arithmetic)


def test_a_wrong_shape_has_a_reason_and_not_a_sentence():
    judge = judge_of(tanh())
    judge.judge(trace_of(act_out=np.tanh(X).T))
    reason = judge.result().judgements["act_out"].reason
    assert (reason.why, reason.shapes) == (Why.WRONG_SHAPE, ((32, 8), (8, 32)))


def test_a_result_stays_as_it_was_when_judging_goes_on():
    judge = judge_of(tanh())
    before = judge.result()
    judge.judge(trace_of(act_out=np.tanh(X)))
    assert (before.having(), judge.result().having()) == ([], ["act_out"])


@pytest.mark.parametrize(
    ("recomputes", "factor", "status"),
    [(True, 1, Status.SOUND), (False, 1, Status.FAULT), (True, 1.01, Status.FAULT)],
)
def test_a_sum_may_have_been_computed_twice_only_by_a_compiler(recomputes, factor, status):
    b = Builder()
    model = b.model(
        b("Mul", b("Add", b("Neg", b.input("x", X.shape), name="neg"), X * 1.001, name="sum"), 3.0, name="out")
    )
    returned = -X + X * 1.001
    used = np.nextafter(-X, np.float32(np.inf)) + X * 1.001  # one unit off in a term, and so a thousand in the sum
    judge = judge_of(model, gpu=False, recomputes=recomputes)
    judge.judge(trace_of(neg_out=-X, sum_out=returned, out_out=np.float32(3 * factor) * used))
    assert judge.result().judgements["out_out"].status is status


@pytest.mark.parametrize(("on_cpu", "status"), [(False, Status.SOUND), (True, Status.FAULT)])
def test_a_gpus_format_excuses_no_node_that_ran_on_the_cpu(on_cpu, status):
    b = Builder()
    x, w = b.normal(32, 64), b.normal(64, 32)
    model = b.model(b("MatMul", b.input("x", x.shape), w, name="y"))
    result = (x @ w) * (1 + 2e-4 * b.normal(32, 32))
    trace = support.judged(model, {"x": x}, {"y_out": result}, formats=["tf32"], on_cpu=lambda _: on_cpu)
    assert trace.judgements["y_out"].status is status
