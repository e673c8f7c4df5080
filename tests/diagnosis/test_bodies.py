"""Faults inside If, Loop, Scan and functions, live and in saved outputs."""

import numpy as np
import pytest

from benchmarks.diagnosis import every_tensor
from layerdiff import compare
from layerdiff.core.options import Options
from layerdiff.core.report import Inner
from layerdiff.graph import files
from layerdiff.graph.nested import may_never_end
from layerdiff.session.opening import open_session
from tests import support
from tests.support import findings, parsed

RANDOM = np.random.default_rng(0)
FEEDS = {"x": RANDOM.standard_normal((8, 32), np.float32)}
WEIGHTS = {"w": RANDOM.standard_normal((32, 32), np.float32) / 6, "trips": np.int64(6), "yes": np.array(True)}
RIGHT, WRONG = "t = Tanh(m)", "t = Softsign(m)"
# From iteration 3 on, the result is a quarter too large.
LATE = """r = Tanh(m) three = Constant<value=int64{3}>() late = GreaterOrEqual(i, three) f = Cast<to=1>(late)
    quarter = Constant<value=float{0.25}>() part = Mul(f, quarter) more = Mul(r, part) t = Add(r, more)"""
LOOP = """a = Neg(x) b, all = Loop(trips, yes, a) <body = steps (int64 i, bool c, float[8,32] h) =>
    (bool d, float[8,32] n, float[8,32] row) {d = Identity(c) m = MatMul(h, w) %s n = Add(t, a) row = Neg(t)}>"""
SCAN = """a = Neg(x) zero = Constant<value=float{0}>() first = ReduceMean<axes=[0], keepdims=0>(a)
    end, b = Scan(first, a) <num_scan_inputs=1, scan_input_directions=[1], body = rows (float[32] h, float[32] e) =>
    (float[32] n, float[32] o) {m = MatMul(h, w) %s n = Add(t, e) o = Neg(n)}>"""
BRANCH = """a = Neg(x) b = If(yes) <then_branch = taken () => (float[8,32] n) {m = MatMul(a, w) %s n = Add(t, a)},
    else_branch = other () => (float[8,32] e) {e = Abs(a)}>"""
NESTED = """b = Loop(trips, yes, x) <body = steps (int64 i, bool c, float[8,32] h) => (bool d, float[8,32] n) {
    d = Identity(c) m = MatMul(h, w) u = If(c) <then_branch = taken () => (float[8,32] t) {%s},
    else_branch = other () => (float[8,32] e) {e = Abs(m)}> n = Add(u, x)}>"""
FUNCTION = """<domain: "my", opset_import: ["": 17]> Block <slope> (a, w) => (n)
    {k = MatMul(a, w) m = LeakyRelu<alpha: float = @slope>(k) %s n = Add(t, a)}"""


def model_of(kind, step=RIGHT, **weights):
    nodes, functions = (
        ("a = Neg(x) b = my.Block<slope=0.2>(a, w)", kind % step) if kind is FUNCTION else (kind % step, "")
    )
    return parsed(f"(float[8,32] x) => (float[8,32] y) {{{nodes} y = Sin(b)}}", 17, functions, **WEIGHTS | weights)


def saved(model):
    np.savez("saved.npz", **every_tensor(model, FEEDS))
    return "saved.npz"


KINDS = {
    "loop": (LOOP, 0),
    "scan": (SCAN, 0),
    "if": (BRANCH, None),
    "nested": (NESTED, 0),
    "function": (FUNCTION, None),
}
each_kind = pytest.mark.parametrize(("kind", "iteration"), KINDS.values(), ids=KINDS)


@each_kind
def test_a_healthy_body_is_verified(kind, iteration):
    report = compare(model_of(kind), FEEDS, candidate="ort")
    assert (report.verdict, report.unjudged, report.unverified, report.builds) == ("match", [], [], 2)


@each_kind
@pytest.mark.parametrize("live", [True, False], ids=["live", "saved"])
def test_the_inner_node_is_named(kind, iteration, live):
    wrong = model_of(kind, WRONG)
    side = {"candidate": "ort", "candidate_model": wrong} if live else {"candidate": saved(wrong)}
    [finding] = compare(model_of(kind), FEEDS, **side).findings
    assert finding.cause == "fault" and finding.nodes == ["end_node" if kind is SCAN else "b_node"]
    assert finding.inner == Inner("t_node", iteration) and finding.as_if.startswith("Softsign in place of Tanh")


@pytest.mark.parametrize(
    ("candidate", "precision"),
    [
        ("ort", None),
        pytest.param("trt", None, marks=pytest.mark.gpu),
        pytest.param("trt", "fp16", marks=pytest.mark.gpu),
    ],
)
def test_the_first_wrong_iteration_is_named(candidate, precision):
    options = {"candidate": candidate, "precision": precision}
    assert compare(model_of(LOOP), FEEDS, **options).exit_code == 0
    report = compare(model_of(LOOP), FEEDS, candidate_model=model_of(LOOP, LATE), **options)
    assert findings(report) == [("fault", ["b_node"])]
    assert report.to_dict()["findings"][0]["inner"] == {"node": "t_node", "iteration": 3}
    assert report.findings[0].as_if == "the result scaled by 1.25" and "iteration 3" in report.findings[0].message


def test_no_inner_node_is_guessed_in_saved_outputs():
    [finding] = compare(model_of(LOOP), FEEDS, candidate=saved(model_of(LOOP, LATE))).findings
    assert (finding.nodes, finding.inner, finding.as_if) == (["b_node"], None, None)


@pytest.mark.parametrize("live", [True, False], ids=["live", "saved"])
@pytest.mark.parametrize(
    ("kind", "other", "words"),
    [
        (LOOP, {"trips": np.int64(4)}, "4 iterations in place of 6"),
        (BRANCH, {"yes": np.array(False)}, "the other branch (else_branch) taken"),
    ],
)
def test_trip_counts_and_branches_are_compared(kind, other, words, live):
    wrong = model_of(kind, **other)
    side = {"candidate": "ort", "candidate_model": wrong} if live else {"candidate": saved(wrong)}
    [finding] = compare(model_of(kind), FEEDS, **side).findings
    assert (finding.nodes, finding.as_if, finding.inner) == (["b_node"], words, None)


def test_rounding_adds_up_over_many_iterations():
    loop = """b = Loop(trips, yes, x) <body = steps (int64 i, bool c, float[8,32] h) => (bool d, float[8,32] n)
        {d = Identity(c) %s n = Add(h, t)}>"""
    model = model_of(loop, "t = Sin(h)", trips=np.int64(300))
    assert compare(model, FEEDS, candidate=saved(model)).verdict == "match"


def test_a_loop_that_is_too_long_to_follow_is_unverified():
    loop = "b = Loop(trips, yes, x) <body = s (int64 i, bool c, float[8,32] h) => (bool c, float[8,32] t) {%s}>"
    report = compare(model_of(loop, "t = Tanh(h)", trips=np.int64(20_000)), FEEDS, candidate="ort")
    assert (report.verdict, report.unverified) == ("match", ["b_node"])
    assert sum("Only ONNX Runtime can evaluate" in note for note in report.notes) == 1


def test_a_change_shows_that_an_error_of_the_size_of_rounding_is_none():
    right, wrong = (model_of(LOOP, f"t = Elu<alpha={alpha}>(m)") for alpha in (1.0, 0.99))
    [finding] = compare(right, FEEDS, candidate=saved(wrong)).findings
    assert (finding.cause, finding.as_if) == ("fault", 'alpha=0.99 in Elu "t_node"')


def test_rounding_in_an_undeclared_format_is_no_fault():
    with open_session(model_of(LOOP), FEEDS, Options("emulate", precision="bf16")) as session:
        np.savez("saved.npz", y=session.build().get("y") * np.float32(1 + 2**-20))  # which no longer shows its format
    assert "fault" not in [each.cause for each in compare(model_of(LOOP), FEEDS, candidate="saved.npz").findings]


def test_a_wrong_body_that_reads_an_input_is_not_taken_for_other_inputs():
    report = compare(model_of(NESTED), FEEDS, candidate=saved(model_of(NESTED, "t = Sigmoid(m)")))
    assert findings(report) == [("fault", ["b_node"])] and report.findings[0].inner == Inner("t_node", 0)


def test_an_overflow_is_named_inside_a_body(cli):
    growing = "t = Mul(m, m)"
    np.savez("inputs.npz", **FEEDS)
    model = support.saved(model_of(LOOP, growing, trips=np.int64(5)))
    result = cli("run", model, "--inputs", "inputs.npz", "--candidate", "emulate", "--precision", "fp16")
    [finding] = result.report["findings"]
    assert (finding["cause"], finding["inner"]) == ("overflow", {"node": "t_node", "iteration": 4})
    assert cli("show", "t_node").report["node"] == "b_node"


def test_no_guess_runs_a_loop_that_may_never_end():
    text = """(float[8,32] x) => (float[8,32] y) {y = Loop(trips, yes, x)
        <body = halving (int64 i, bool c, float[8,32] h) => (bool d, float[8,32] n)
        {n = Mul(h, k) m = ReduceMax<keepdims=0>(n) d = Greater(m, k)}>}"""
    endless, counted = (parsed(text, 17, trips=np.int64(trips), yes=True, k=np.float32(0.5)) for trips in (2**62, 9))
    assert may_never_end(files.load(endless)) and not may_never_end(files.load(counted))
    np.savez("saved.npz", y=FEEDS["x"] ** 2)
    assert compare(endless, FEEDS, candidate="saved.npz", timeout=60).exit_code in (1, 4)


def test_a_loop_that_collects_a_sequence_is_lifted_out_too():
    loop = """none = SequenceEmpty() rows, end = Loop(trips, yes, none, x)
        <body = steps (int64 i, bool c, seq(float) s, float[8,32] h) => (bool d, seq(float) longer, float[8,32] t)
        {d = Identity(c) m = MatMul(h, w) %s longer = SequenceInsert(s, t)}> b = ConcatFromSequence<axis=0>(rows)"""
    right, wrong = (model_of(loop, step) for step in (RIGHT, LATE))
    for each in (right, wrong):
        each.graph.output[0].type.tensor_type.ClearField("shape")
    [finding] = compare(right, FEEDS, candidate="ort", candidate_model=wrong).findings
    assert (finding.nodes, finding.inner) == (["rows_node"], Inner("t_node", 3))
