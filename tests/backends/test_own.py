"""A runtime of the user's own, from a file or as a callable."""

import os
import shlex
import threading
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from layerdiff import BackendError, InputError, bisect, compare
from layerdiff.graph import files
from tests.support import findings, interpreter, live, parsed, saved, small, wide

WRONG_TANH = """import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata

class Tanh(OpRun):
    def _run(self, x):
        return (np.clip(x, -1, 1),)

class Runner(BaseRunner):
    def __init__(self, path):
        super().__init__(prefix="mine")
        self.path = path
    def activate_impl(self):
        import onnx
        self.model = onnx.load(self.path)
        self.evaluator = ReferenceEvaluator(self.model, new_ops=[Tanh])
    def get_input_metadata_impl(self):
        metadata = TensorMetadata()
        for each in self.model.graph.input:
            metadata.add(each.name, np.float32, [size.dim_value or -1 for size in each.type.tensor_type.shape.dim])
        return metadata
    def infer_impl(self, feed):
        self.inference_time = 0
        return dict(zip(self.evaluator.output_names, self.evaluator.run(None, dict(feed))))
    def deactivate_impl(self):
        del self.evaluator

def load(path):
    return Runner(path)
"""
IN_ORT = """import onnxruntime
from polygraphy.backend.onnxrt import OnnxrtRunner
def load(path):
    return OnnxrtRunner(onnxruntime.InferenceSession(open(path, "rb").read()))
"""


def by_numpy(path):
    evaluator = ReferenceEvaluator(path)
    return lambda feed: dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))


def test_a_polygraphy_runner_with_one_wrong_operator(cli):
    Path("mine.py").write_text(WRONG_TANH)
    result = cli("run", saved(small()[0]), "--candidate", "mine.py:load")
    assert result.findings == [("fault", ["act"])] and result.report["findings"][0]["evidence"][0] == "alone"
    assert result.report["candidate"]["backend"] == "mine.py:load"
    reproducer = cli("bisect", "--repro", "repro").report["reproducer"]
    os.chdir("repro")
    assert reproducer["nodes"] == ["act"] and cli(*shlex.split(reproducer["command"])[1:]).code == 1


def test_it_is_not_blamed_where_it_is_right():
    assert compare(*small(), candidate=by_numpy).verdict == "match"


def test_a_closure_runs_in_a_worker():
    parent, scale = os.getpid(), 1.01

    def load(path):
        assert os.getpid() != parent
        run = by_numpy(path)
        return lambda feed: {name: x * scale if name == "last_out" else x for name, x in run(feed).items()}

    report = bisect(*small(), candidate=load)
    assert findings(report) == [("fault", ["last"])] and report.candidate.backend == "callable"


def test_it_gets_polygraphy_in_a_bare_python_3_8():
    Path("mine.py").write_text(IN_ORT)
    assert compare(*small(), candidate="mine.py:load", candidate_python=interpreter("ort-1.19")).verdict == "match"


def test_its_own_low_precision_is_rounding_or_a_finding_as_the_user_believes():
    def load(path):
        run = by_numpy(path)
        return lambda feed: {name: np.float16(x) for name, x in run(feed).items()}

    reports = [compare(*small(), candidate=load, precision=each) for each in (None, "fp16", "fp32")]
    assert [[cause for cause, _ in findings(each)] for each in reports] == [[], [], ["lower-precision"]]


def test_fix_is_verified_in_it(cli):
    Path("mine.py").write_text("from tests.backends.test_own import by_numpy\n")
    result = cli(
        "fix", *live("encoder-overflow"), "--precision", "fp16", "--candidate", "mine.py:by_numpy", "-o", "a.onnx"
    )
    assert result.code == 0 and {each["node"][:3] for each in result.report["kept"]} == {"ln2"}


def test_steps_and_a_function_that_writes_to_its_inputs():
    def load(path):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def infer(feed):
            results = session.run(None, feed)
            feed["x"][...] = 0
            return {each.name: x for each, x in zip(session.get_outputs(), results, strict=True)}

        return infer

    stream = parsed("(float[4] x, float[4] s) => (float[4] y, float[4] t) {t = Add(x, s) y = Tanh(t)}")
    assert compare(stream, {"x": np.ones(4)}, candidate=load, steps=3, feedback="t=s").verdict == "match"


def test_marked_tensors_that_it_leaves_out_are_unobserved():
    def load(path):
        run = by_numpy(path)
        return lambda feed: {name: x for name, x in run(feed).items() if name != "first_out"}

    report = compare(*small(), candidate=load)
    assert (report.verdict, report.unobserved) == ("match", ["first_out"])


@pytest.mark.parametrize(
    ("source", "choice", "code", "words"),
    [
        ("", "mine.py", 2, "names no function"),
        ("", "other.py:load", 2, "does not exist"),
        ("def load(path): pass", "mine.py:laod", 2, 'Did you mean "load"'),
        ("\nimport absent", "mine.py:load", 2, "line 2"),
        ("def load(): pass", "mine.py:load", 2, "can only be the reference"),
        ("def load(path): return 7", "mine.py:load", 2, "returned a int"),
        ("def load(path): return lambda feed: [1]", "mine.py:load", 2, "Return a dict"),
        ("def load(path): return lambda feed: {'last_out': object()}", "mine.py:load", 2, "Return NumPy arrays"),
        ("def load(path): return lambda feed: {'output': 1}", "mine.py:load", 3, 'and not "last_out"'),
        ("def load(path):\n    raise KeyError('Tanh')", "mine.py:load", 3, "mine.py, line 2"),
        ("import sys\ndef load(path): sys.exit(0)", "mine.py:load", 3, "It exits"),
    ],
)
def test_a_function_that_will_not_do(cli, source, choice, code, words):
    Path("mine.py").write_text(source)
    result = cli("run", saved(small()[0]), "--candidate", choice)
    assert (result.code, result.report) == (code, None) and words in result.err


def test_no_report_takes_the_place_of_its_file(cli):
    Path("mine.py").write_text(WRONG_TANH)
    assert cli("run", saved(small()[0]), "--candidate", "mine.py:load", "--html", "mine.py").code == 2
    assert Path("mine.py").read_text() == WRONG_TANH


def test_a_callable_that_cannot_reach_a_worker_or_crashes_it():
    lock = threading.Lock()
    with pytest.raises(InputError, match="Put it in a file"):
        compare(*small(), candidate=lambda path: lock)
    with pytest.raises(BackendError, match="SIGABRT"):
        compare(*small(), candidate=lambda path: os.abort())


def test_a_large_model_reaches_it_with_its_weights_beside_it(monkeypatch):
    def load(path):
        assert Path(f"{path}.data").stat().st_size > Path(path).stat().st_size
        return by_numpy(path)

    monkeypatch.setattr(files, "_ONE_FILE_LIMIT", 1)
    assert compare(*wide(), candidate=load).verdict == "match"
