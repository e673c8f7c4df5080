"""The judge on arrays alone, with no backend and no session."""

import tempfile
from pathlib import Path

import numpy as np

from layerdiff.core.errors import BackendError
from layerdiff.core.vocabulary import Precision
from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.graph.model import Model
from layerdiff.judge.evaluate import Evaluator
from layerdiff.judge.judgement import Assumptions
from layerdiff.judge.trace import TraceJudge


def no_runtime(proto, feeds):
    raise BackendError("there is none")


def store_of(tensors):
    return Store.write(Path(tempfile.mkdtemp(dir=".")), [tensors.items()])


def judge_of(model, feeds, formats=(), may_presume=False, **assumed):
    evaluator = Evaluator(Model(model, Path.cwd(), "the model"), no_runtime)
    assumptions = Assumptions(frozenset(map(Precision, formats)), **assumed)
    return TraceJudge(evaluator, store_of(feeds), assumptions, may_presume=may_presume, memory=1 << 30)


def trace_of(**tensors):
    return Trace().add(store_of(tensors))


def judged(model, feeds, tensors, **assumed):
    judge = judge_of(model, feeds, **assumed)
    judge.judge(
        trace_of(**{name: np.asarray(x, np.float32 if x.dtype.kind != "i" else None) for name, x in tensors.items()})
    )
    return judge.result()


def half(values):
    with np.errstate(over="ignore"):
        return np.float32(np.float16(values))
