"""One meaning of "meets the limit": samples, parts, padding, --only and --require."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks import quantizers
from layerdiff import InputError, assert_close, bisect, compare
from tests.support import changed, findings, parsed, saved, small

FP16 = {"candidate": "emulate", "precision": "fp16"}
EMULATED = ("--candidate", "emulate", "--precision", "fp16")
COARSE = "up = Add({}, big) {} = Sub(up, big)"  # in FP16 this rounds to steps of about big / 1000


def normal(*shape, scale=1.0, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def stored(feeds):
    Path("in").mkdir()
    for number, feed in enumerate(feeds):
        np.savez(f"in/{number}.npz", **feed)
    return "--inputs", "in"


def kept(result):
    return [each["node"] for each in result.report["kept"]]


def cancelling(output="y"):
    text = f"(float[8,64] x) => (float[8,64] {output}) {{{COARSE.format('x', output)}}}"
    return parsed(text, big=np.float32(1000))


@pytest.mark.parametrize("bad", [True, False])
def test_every_command_holds_each_sample_to_the_limit(cli, bad):
    feeds = [{"x": normal(8, 64, scale=1 if bad and number == 5 else 100, seed=number)} for number in range(8)]
    for report in (compare(cancelling(), feeds, **FP16), bisect(cancelling(), feeds, **FP16)):
        assert (report.exit_code, report.past_limit) == ((1, [5]) if bad else (0, []))
        assert not bad or (report.worst.sample == 5 and "in sample 5" in report.findings[0].message)
    fixed = cli("fix", saved(cancelling()), *stored(feeds), *EMULATED, "-o", "out.onnx")
    assert fixed.report["verdict"] == ("failed" if bad else "fixed")  # the cure would leave nothing in FP16


def detector(big, bias=0):
    text = f"""(float[1,200,32] x) => (float[1,200,8] y) {{b = MatMul(x, v) s = Sigmoid(b) boxes = Mul(s, k)
        m = MatMul(x, w) c = Add(m, bias) {COARSE.format("c", "down")} scores = Sigmoid(down)
        y = Concat<axis=2>(boxes, scores)}}"""
    weights = {"v": normal(32, 4, scale=0.2), "w": normal(32, 4, scale=0.2, seed=1)}
    model = parsed(text, k=np.float32(640), big=np.float32(big), bias=np.float32(bias), **weights)
    return model, {"x": normal(1, 200, 32)}


def test_small_scores_do_not_hide_beside_large_boxes(cli):
    model, feed = detector(8000)
    report = compare(model, feed, **FP16)
    assert report.outputs[0].rel_l2 < 0.002 and (report.exit_code, report.worst.part) == (1, "scores")
    assert 'The part "scores" of "y"' in report.findings[0].message
    fixed = cli("fix", saved(model), *stored([feed]), *EMULATED, "-o", "out.onnx")
    assert fixed.code == 0 and "up_node" in kept(fixed)


def test_a_part_that_is_nearly_zero_raises_no_alarm():
    report = compare(*detector(200, bias=-14), **FP16)
    assert report.outputs[0].parts[1].rel_l2 > 0.02 and report.verdict == "rounding"


@pytest.mark.parametrize(("op", "width", "excused"), [("Abs", 16, 2e-4), ("Abs", 15, 2e-3), ("Sigmoid", 16, 2e-3)])
@pytest.mark.parametrize(("times", "past"), [(0.9, []), (1.1, [0])])
def test_a_floor_excuses_only_so_much_error_in_a_part(op, width, excused, times, past):
    model = parsed(f"""(float[1,64] x, float[1,{width}] z) => (float[1,{64 + width}] y)
                       {{large = Abs(x) small = {op}(z) y = Concat<axis=1>(large, small)}}""")
    large, small = np.full((1, 64), 640, np.float32), np.full((1, width), 2 * times * excused, np.float32)
    np.save("y.npy", np.hstack([large, small / 2]))
    feed = {"x": large, "z": np.log(small / (1 - small)) if op == "Sigmoid" else small}
    report = compare(model, feed, candidate="y.npy")
    assert report.past_limit == past
    # No floor makes a wrong node pass. So small an error in a Sigmoid might be BF16's.
    assert report.verdict == ("inconclusive" if op == "Sigmoid" else "diverged")


@pytest.mark.parametrize(("logit", "code"), [(-20, 0), (-6, 1)])
def test_a_whole_output_of_chances_may_be_rare_but_not_nothing(logit, code):
    text = f"(float[8,64] x) => (float[8,64] y) {{{COARSE.format('x', 'down')} y = Sigmoid(down)}}"
    assert compare(parsed(text, big=np.float32(1000)), {"x": normal(8, 64) + logit}, **FP16).exit_code == code


def test_each_printed_tolerance_holds_for_what_it_names(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")  # in fewer, the only output goes unnamed
    model, feed = detector(0)
    result = cli("run", saved(model), *stored([feed]), *EMULATED)
    boxes, scores = result.report["outputs"][0]["parts"]
    assert (boxes["index"], scores["index"]) == (":, :, 0:4", ":, :, 4:8")
    assert scores["suggested"]["atol"] < 0.01 < boxes["suggested"]["atol"]
    reference = onnxruntime.InferenceSession("model.onnx").run(None, feed)[0]
    checks = re.findall(r"(np\.allclose.*)  # for y", result.out)

    def hold(candidate):
        return [eval(check, {"np": np, "candidate": candidate, "reference": reference}) for check in checks]

    assert hold(reference * 1.001) == [True, True] and hold(reference + 0.05) == [True, False]


def masked(name, padded):
    """Positions where the mask is 0 are far off. As padding they reach no other; else the mask only selects them."""
    mixing = "shown = Mul(x, m) mean = ReduceMean(shown, one)" if padded else "mean = ReduceMean(x, one)"
    text = f"""(float[2,8,16] x, int64[2,8] {name}) => (float[2,8,16] y) {{
        wide = Unsqueeze({name}, two) m = Cast<to=1>(wide) real = Cast<to=9>(wide) {mixing}
        {COARSE.format("x", "down")} picked = Where(real, x, down) y = Add(picked, mean)}}"""
    feed = {"x": normal(2, 8, 16), name: np.int64(np.arange(8) < [[8], [4]])}
    return parsed(text, big=np.float32(1000), one=[1], two=[2]), feed


@pytest.mark.parametrize("name", ["attention_mask", "select"])
@pytest.mark.parametrize("padded", [True, False])
def test_padding_follows_from_the_graph_and_not_from_a_name(name, padded):
    report = compare(*masked(name, padded), **FP16)
    assert report.exit_code == (0 if padded else 1)
    assert [(each.input, each.value, each.axes) for each in report.padding] == [(name, 0, {"y": 1})] * padded


@pytest.mark.parametrize("padded", [True, False])
def test_the_summary_says_when_its_error_leaves_out_padding(padded):
    report = compare(*masked("mask", padded), max_error=0.5, **FP16)
    assert report.verdict == "rounding" and ("padding aside" in report.summary) == padded
    assert (f"{report.outputs[0].rel_l2:.1e}" in report.summary) != padded


@pytest.mark.parametrize(("leak", "padded"), [(1e-4, True), (1e-2, False)])
def test_a_position_that_still_moves_the_others_is_no_padding(leak, padded):
    text = """(float[2,8,16] x, int64[2,8] mask) => (float[2,8,16] y) {wide = Unsqueeze(mask, two) m = Cast<to=1>(wide)
        weight = Max(m, leak) shown = Mul(x, weight) mean = ReduceMean(shown, one) y = Add(x, mean)}"""
    feed = {"x": normal(2, 8, 16), "mask": np.int64(np.arange(8) < [[8], [4]])}
    assert bool(compare(parsed(text, leak=np.float32(leak), one=[1], two=[2]), feed, **FP16).padding) == padded


def two_outputs():
    text = f"(float[8,64] x) => (float[8,64] good, float[8,64] aux) {{good = Tanh(x) {COARSE.format('x', 'aux')}}}"
    return parsed(text, big=np.float32(1000)), {"x": normal(8, 64)}


@pytest.mark.parametrize(("only", "code"), [((), 1), ("go*", 0), ("aux", 1), (["good", "aux"], 1)])
def test_only_chooses_the_outputs_that_count(only, code):
    assert compare(*two_outputs(), only=only, **FP16).exit_code == code


def test_a_fault_that_reaches_no_chosen_output_is_a_note():
    model, feed = two_outputs()
    sides = {"candidate": "ort", "candidate_model": changed(model, "good_node", "Softsign")}
    assert findings(compare(model, feed, only="good", **sides)) == [("fault", ["good_node"])]
    report = compare(model, feed, only="aux", **sides)
    assert report.exit_code == 0 and "--only leaves out" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("require", "code"),
    [("cosine(aux)>=0.9", 0), ("cosine(aux)>=0.999", 1), ("cosine(good)>=0.9", 1), ("cosine>=0.9", 0)],
)
def test_a_requirement_replaces_the_limit_for_its_outputs_alone(require, code):
    report = compare(*two_outputs(), require=require, **FP16)
    assert report.exit_code == code and all(each.holds for each in report.metrics) == ("999" not in require)


def test_a_requirement_fails_within_the_limit_and_excuses_no_fault(cli):
    model, feed = small()
    result = cli("run", saved(model), *stored([feed]), *EMULATED, "--require", "psnr>=120")
    [metric] = result.report["metrics"]
    assert result.code == 1 and 60 < metric["value"] < 120 and "psnr(last_out)>=120 fails" in result.text
    assert metric.items() >= {"name": "psnr", "output": "last_out", "limit": 120, "holds": False}.items()
    report = compare(model, feed, candidate="ort", candidate_model=changed(model, "act", "Softsign"), require="psnr>=0")
    assert report.metrics[0].holds and findings(report) == [("fault", ["act"])]


@pytest.mark.parametrize(
    ("scale", "require", "causes"),
    [
        (3e-4, (), ["underflow"]),
        (3e-4, "cosine>=0.5", []),
        (3e-4, "cosine>=0.9999", ["underflow"]),
        (300, "cosine>=0.5", ["overflow"]),
    ],
)
def test_a_requirement_that_holds_accepts_an_underflow_but_no_overflow(scale, require, causes):
    finite = "Div(r, k)" if scale < 1 else "Div(s, r)"  # either way, what is lost becomes zero
    text = f"(float[8,64] x) => (float[8,64] y) {{s = Mul(x, k) q = Mul(s, s) r = Sqrt(q) y = {finite}}}"
    model = parsed(text, k=np.float32(scale))
    report = compare(model, {"x": normal(8, 64)}, require=require, **FP16)
    assert findings(report) == [(cause, ["q_node"]) for cause in causes]


def test_fix_searches_until_a_requirement_holds(cli):
    model, feed = detector(8000)
    arguments = ["fix", saved(model), *stored([feed]), *EMULATED, "-o", "out.onnx", "--require"]
    Path("score.py").write_text("def gap(candidate, reference):\n    return abs(candidate - reference)[..., 4:].max()")
    assert kept(cli(*arguments, "score.py:gap<=1")) == []
    strict = cli(*arguments, "score.py:gap(y)<=0.01")
    assert "up_node" in kept(strict) and strict.report["metrics"][0]["holds"]
    assert (
        compare("model.onnx", feed, candidate="emulate", candidate_model="out.onnx").outputs[0].parts[1].max_abs < 0.01
    )
    impossible = cli(*arguments, "psnr>=999")
    assert impossible.code == 1 and "meets the requirements" in impossible.text
    assert cli(*arguments, "score.py:gap<0").code == 2


def test_the_quantizer_ranking_answers_to_the_requirement():
    model, samples = quantizers.network(0)
    sides = {"candidate": "ort", "candidate_model": quantizers.quantized(model, samples), "max_error": 1e-4}
    assert compare(model, samples, require="cosine>=0.5", **sides).verdict == "rounding"
    [finding] = compare(model, samples, require="cosine>=0.9999999", **sides).findings
    assert finding.cause == "quantization" and "fails" in finding.message


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def mine(a, b):\n    return 1 / 0", r"score.py, line 2.*ZeroDivisionError"),
        ("def mine(a, b):\n    return a - b", "Return one number"),
        ("def mina(a, b):\n    return 1", 'Did you mean "mina"'),
    ],
)
def test_a_bad_function(code, words):
    Path("score.py").write_text(code)
    with pytest.raises(InputError, match=words):
        compare(*small(), candidate="ort", require="score.py:mine>=0")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"only": "god"}, 'Did you mean "good"'),
        ({"only": "good", "require": "kl(aux)<=1"}, "--only leaves out"),
        ({"require": "detections>=0.9"}, "cannot be measured"),
    ],
)
def test_a_choice_that_fits_no_output(options, words):
    with pytest.raises(InputError, match=words):
        compare(*two_outputs(), candidate="ort", **options)


def test_no_confident_box_is_no_pass_and_few_are_said_to_be_few():
    sure, empty = (compare(*detector(0, bias), candidate="ort", require="detections>=0.999") for bias in (0, -14))
    assert (sure.verdict, empty.verdict, empty.metrics[0].holds) == ("match", "inconclusive", None)
    assert f"rests on {sure.metrics[0].count} boxes" in " ".join(sure.notes)


@pytest.mark.parametrize(
    ("output", "shown"),
    [("logits", ["top1", "kl"]), ("audio", ["spectral"]), ("embedding", ["cosine"]), ("y", [])],
)
def test_a_metric_is_shown_unasked_only_for_its_kind(output, shown):
    report = compare(cancelling(output), {"x": normal(8, 64, scale=100)}, **FP16)
    assert [each.name for each in report.other_metrics] == shown
    assert (report.outputs[0].top1_agreement is not None) == (output == "logits")


def test_a_generator_of_tensors_in_assert_close():
    torch = pytest.importorskip("torch")

    def endless():
        while True:
            yield {"x": torch.ones(4, 16, requires_grad=True), "label": 3}

    assert assert_close(small()[0], endless(), samples=3, candidate="ort").samples == 3


def test_no_result_takes_the_place_of_a_script(cli):
    model = saved(small()[0])
    Path("load.py").write_text("def mine():\n    yield {'x': [[1.0] * 16]}")
    np.ones(16, np.float32).tofile("x.bin")
    for flag, value, file in (
        ("--inputs", "load.py:mine", "load.py"),
        ("--require", "load.py:mine>0", "load.py"),
        ("--inputs", "x:x.bin", "x.bin"),
    ):
        for command in (["run", model, "--html", file], ["fix", model, "--precision", "fp16", "-o", file]):
            assert "would overwrite" in " ".join(cli(*command, flag, value).err.split())
    assert onnx.load(model) and Path("x.bin").stat().st_size == 64


def test_no_tolerance_is_suggested_that_a_requirement_replaces_or_that_zeros_would_pass():
    report = compare(*two_outputs(), require="cosine(aux)>=0.9", **FP16)
    assert [row.suggested is None for row in report.outputs] == [False, True] and "requirement holds" in report.summary
    report = compare(cancelling(), {"x": normal(8, 64, scale=0.3)}, max_error=1, **FP16)
    assert report.verdict == "rounding" and report.outputs[0].suggested is None and "suggested" not in report.summary


def test_rounding_is_not_blamed_for_a_requirement_that_something_else_fails():
    model, feed = two_outputs()
    Path("score.py").write_text("def gap(ours, theirs):\n    return abs(ours['good'] - theirs['good']).max()")
    sides = {"candidate_model": changed(model, "good_node", "Softsign"), **FP16}
    report = compare(model, feed, require="score.py:gap(good,aux)<=0.01", **sides)
    assert findings(report) == [("fault", ["good_node"])] and not report.metrics[0].holds
    report = compare(model, feed, require="score.py:gap(good,aux)<=0.01", allow="good_node", **sides)
    assert (report.exit_code, report.findings) == (1, []) and "--allow excuses no requirement" in report.summary
    report = compare(model, feed, require="score.py:gap(good,aux)<0", **FP16)
    assert (report.exit_code, report.findings) == (1, []) and "check the requirement" in report.summary


def test_a_doubt_gives_the_error_of_the_worst_sample():
    model, x = parsed("(float[64] x) => (float[64] y) {p = my.Mystery(x) y = Neg(p)}"), normal(64)
    for side, factors in (("ours", (1, 1.01)), ("theirs", (1, 1))):
        Path(side).mkdir()
        for number, factor in enumerate(map(np.float32, factors)):
            np.savez(f"{side}/{number}.npz", p=x * factor, y=-x * factor)
    report = compare(model, [{"x": x}] * 2, candidate="ours", reference="theirs")
    assert (report.verdict, report.unjudged) == ("inconclusive", ["p_node"])
    assert report.summary.startswith("The outputs differ by 1.0e-02")
