"""Operators that the reference lacks: taken over from the candidate, or computed by --ops."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import parser

from layerdiff import InputError, bisect, compare
from layerdiff.backends import registry
from layerdiff.backends.ort.runtime import Cpu
from tests.support import changed, findings, saved

X = {"x": np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)}
SWISH = "import numpy as np\n\ndef Swish(x, beta=1.0):\n    return x / (1 + np.exp(-beta * x))\n"
MIDDLE, LAST = "h = Tanh(x) p = my.Swish<beta=2.0>(h) y = Sin(p)", "h = Tanh(x) y = my.Swish<beta=2.0>(h)"


def model_of(body=MIDDLE, outputs="float[4,64] y", more=""):
    header = '<ir_version: 8, opset_import: ["": 17, "my": 1, "com.microsoft": 1]>'
    model = parser.parse_model(f"{header} g (float[4,64] x) => ({outputs}) {{{body}}} {more}")
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model


def recording(*names, path="marked.npz", body=MIDDLE, dtype=np.float32, beta=2, **scales):
    def result(name, value):
        return np.float64((value * scales.get(name, 1)).astype(dtype))

    h = result("h", np.tanh(np.float64(X["x"])))
    p = result("p", h / (1 + np.exp(-beta * h)))
    values = {"h": h, "y": p} if body == LAST else {"h": h, "p": p, "y": result("y", np.sin(p))}
    np.savez(path, **{name: np.float32(values[name]) for name in names or values})
    return path


def ops(text=SWISH):
    Path("ops.py").write_text(text)
    return "ops.py"


@pytest.mark.parametrize("body", [MIDDLE, MIDDLE.replace("my.", "")])
def test_all_but_the_plugin_is_judged(body):
    report = compare(model_of(body), X, candidate=recording())
    assert (report.verdict, report.unjudged) == ("match", ["p_node"]) and any("--ops" in note for note in report.notes)
    [fault] = compare(model_of(body), X, candidate=recording(y=1.1)).findings
    assert fault.nodes == ["y_node"] and fault.share == pytest.approx(1, abs=0.01)


def test_the_effect_of_a_fault_above_it_is_measured_only_with_a_function():
    report = compare(model_of(), X, candidate=recording(h=1.1))
    [fault] = report.findings
    assert (fault.nodes, fault.share) == (["h_node"], None) and "reaches" not in fault.message
    assert any("not measured" in note for note in report.notes)
    [fault] = compare(model_of(), X, candidate=recording(h=1.1), ops=ops()).findings
    assert fault.nodes == ["h_node"] and fault.share == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("body", [MIDDLE, LAST])
def test_a_plain_run_may_differ_by_rounding_and_no_more(body):
    def report(**scales):
        plain = recording("y", path="plain.npz", body=body, **scales)
        marked = recording(body=body, dtype=np.float16)
        return compare(model_of(body), X, candidate=marked, candidate_plain=plain, precision="fp16")

    healthy, wrong = report(), report(p=1.2)
    assert (healthy.verdict, len(healthy.unjudged), healthy.outputs[0].suggested) == ("rounding", 1, None)
    assert (wrong.verdict, wrong.findings) == ("inconclusive", [])


def test_an_overflow_above_it_is_not_called_harmless():
    model = model_of("k = Constant<value=float {1e5}>() h = Mul(x, k) y = my.Squash(h)")
    with np.errstate(over="ignore"):
        h = np.float16(X["x"] * np.float32(1e5))
    np.savez("marked.npz", h=h, y=np.tanh(h))
    report = compare(model, X, candidate="marked.npz", precision="fp16")
    assert report.exit_code and "could not be measured" in report.summary
    assert not any("no output" in note for note in report.notes)


@pytest.mark.parametrize(("body", "tensor"), [(MIDDLE, "p"), (LAST, "h")])
def test_outputs_alone_say_what_to_save_and_a_function_settles_them(body, tensor):
    report = compare(model_of(body), X, candidate=recording("y", body=body))
    assert report.verdict == "inconclusive" and f'"{tensor}"' in report.summary and "layerdiff mark" in report.summary
    assert compare(model_of(body), X, candidate="marked.npz", ops=ops()).verdict == "match"


def test_a_function_judges_the_plugin():
    report = compare(model_of(), X, candidate=recording(dtype=np.float16), ops=[ops()], precision="fp16")
    assert (report.verdict, report.unjudged) == ("rounding", [])
    assert findings(compare(model_of(), X, candidate=recording(beta=1.9), ops=ops())) == [("fault", ["p_node"])]


def test_pieces_carry_constants_shapes_and_several_results():
    body = """k = Constant<value=float {3}>() s = Shape(x) a = Mul(x, k) b, n = my.Pair(a, , k) c = Reshape(b, s)
        d = my.Swish(c) f = Cast<to=1>(n) e = Mul(d, k) y = Sum(e, a, f)"""
    file = ops(SWISH + "def Pair(x, nothing, k):\n    assert nothing is None\n    x += k\n    return x, x > 0\n")
    report = compare(model_of(body), [X, {"x": -X["x"]}], candidate="emulate", precision="fp16", ops=file)
    assert (report.verdict, report.unjudged) == ("rounding", []) and "ops.py" in report.setup[-1]
    assert {row.node: row.arithmetic for row in report.layers}["y_node"] == "fp16"


def test_bisect_and_fix_use_the_function(cli):
    other = changed(model_of(), "y_node", "Cos")
    report = bisect(model_of(), X, candidate="ort", candidate_model=other, ops=ops(), repro="out")
    assert findings(report) == [("fault", ["y_node"])] and report.reproducer.nodes == ["y_node"]
    assert cli("fix", saved(model_of()), "--precision", "fp16", "--ops", "ops.py", "-o", "fixed.onnx").code == 0


class WithSwish(Cpu):
    """A live candidate that has the plugin, as TensorRT would: here it is a function of the model."""

    def describe(self):
        return replace(super().describe(), oracle_kernels=False)

    def prepare(self, model):
        proto = model.copy_proto()
        text = '<domain: "my", opset_import: ["": 17]> Swish <beta> (v) => (w) {s = Sigmoid(v) w = Mul(v, s)}'
        proto.functions.append(parser.parse_function(text))
        return model.derive(proto)


@pytest.mark.parametrize("command", [compare, bisect])
def test_a_live_candidate_lends_its_results(command, monkeypatch):
    monkeypatch.setitem(registry.BUILT_IN, "mine", f"{__name__}:WithSwish")
    report = command(model_of(), X, candidate="mine")
    assert (report.verdict, report.unjudged) == ("match", ["p_node"])
    report = command(model_of(), X, candidate="mine", candidate_model=changed(model_of(), "h_node", "Softsign"))
    assert findings(report) == [("fault", ["h_node"])]


def test_a_plugin_inside_a_function():
    wrap = '<domain: "my", opset_import: ["": 17, "my": 1]> Wrap (v) => (w) {w = my.Swish<beta=2.0>(v)}'
    model = model_of("h = Tanh(x) p = my.Wrap(h) y = Sin(p)", more=wrap)
    assert compare(model, X, candidate=recording()).unjudged == ["p_node"]
    assert findings(compare(model, X, candidate=recording(beta=1), ops=ops())) == [("fault", ["p_node"])]
    report = compare(model, X, candidate="ort", ops=ops())
    assert report.verdict == "match" and 'inside "p_node"' in report.setup[-1]


def test_functions_and_contrib_operators_are_not_custom():
    own = '<domain: "my", opset_import: ["": 17]> Swish (v) => (w) {w = Neg(v)}'
    model = model_of("h = com.microsoft.Gelu(x) y = my.Swish(h)", more=own)
    report = compare(model, X, candidate="ort", ops=ops())
    assert (report.verdict, report.setup) == ("match", [])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def Swish(x, beta):\n    return x[9, 9]\n", "ops.py, line 2: .*IndexError"),
        ("\ndef Swish(x):\n    return x\n", "ops.py, line 2: .*beta"),
        ("def Swish(x, beta):\n    return x, x\n", "ops.py, line 1: .*2 results.*1 output"),
        ("def Swish(x, beta):\n    pass\n", "ops.py, line 1: .*NoneType"),
        ("\n\ndef Swish(:\n", "ops.py, line 3: .*SyntaxError"),
        ("import nowhere\n", "ops.py, line 1: .*nowhere"),
    ],
)
def test_a_mistake_in_the_file_names_its_line(text, words):
    with pytest.raises(InputError, match=words):
        compare(model_of(), X, candidate=recording(), ops=ops(text))


@pytest.mark.parametrize("file", ["missing.py", "missing.so", "text.so"])
def test_a_file_that_is_missing_or_no_library_exits_2(cli, file):
    Path("text.so").write_text("no library")
    result = cli("run", saved(model_of()), "--candidate", "ort", "--ops", file)
    assert result.code == 2 and file in result.err and "Traceback" not in result.err


def test_a_misnamed_function_gets_a_hint(cli):
    report = compare(model_of(), X, candidate=recording(), ops=ops(SWISH.replace("Swish", "swish")))
    assert any('Did you mean "swish"' in note for note in report.notes)
    result = cli("run", saved(model_of()), "--candidate", "ort", "--ops", "ops.py")
    assert result.code == 3 and '"swish"' in result.err


def test_a_saved_run_names_the_file_and_show_does_not_run_it(cli):
    np.savez("in.npz", **X)
    file = ops(SWISH + "open('ran', 'w').close()\n")
    cli(
        "run", saved(model_of()), "--inputs", "in.npz", "--candidate", recording(beta=1), "--ops", file, "--save", "run"
    )
    Path("ran").unlink()
    assert json.loads(Path("run/run.json").read_text())["origin"]["arguments"]["ops"] == ["../ops.py"]
    assert cli("show", "p_node", "--run", "run", "--html", "page.html").code == 0 and not Path("ran").exists()


def test_a_library_for_onnx_runtime(cli):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    header = '<ir_version: 8, opset_import: ["": 17, "ai.onnx.contrib": 1]>'
    graph = "g (float[4,64] x) => (float[4,64] y) {a, b = ai.onnx.contrib.NegPos(x) y = Sub(b, a)}"
    model = saved(parser.parse_model(header + graph))
    report = compare(model, X, candidate="ort", ops=library)
    assert (report.verdict, report.unjudged) == ("match", [])
    assert [cli("check", model, *more).code for more in ((), ("--ops", library))] == [1, 0]
