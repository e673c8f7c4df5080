"""The terminal's screens, and their pieces."""

import io
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from benchmarks import quantizers
from layerdiff import compare
from layerdiff.core.report import Finding, Layer, Output, Report, Side, Tolerance
from layerdiff.core.text import command, printable
from layerdiff.views import comparison
from layerdiff.views.blocks import together
from layerdiff.views.names import Names, fitted
from layerdiff.views.screen import Screen
from layerdiff.wording.repeats import repeats_among
from tests.support import (
    HOSTILE,
    changed,
    encoder,
    fault_in_a_stretch,
    in_fp16,
    live,
    recorded,
    saved,
    small,
    words_in_a_shell,
)

EMPTY = Report(command="run", candidate=Side("ort"), reference=Side("ort"), tolerance=Tolerance(1e-5, 1e-5))


def screen_of(report, width=80, everything=False):
    text = io.StringIO()
    comparison.show(Screen(Console(file=text, width=width)), report, everything)
    return text.getvalue()


def fits(screen, width):
    return len(screen.splitlines()) <= 40 and max(map(cell_len, screen.splitlines())) <= width


@pytest.mark.parametrize("width", [80, 120])
def test_nothing_in_a_healthy_model_looks_like_a_fault(width):
    report = compare(*encoder(12), candidate="emulate", precision="fp16")
    screen = screen_of(report, width)
    assert fits(screen, width) and "✗" not in screen and "max abs" not in screen
    assert not re.search(r"\binf\b|e\+\d\d|\de-01", screen) and re.search(r"^  layer\.0 to \d +\d+ ", screen, re.M)
    assert 'Mul "/Mul", harmless' in screen and report.first_divergence.node == "/Mul"
    assert re.search(r"3\.4e\+38 .* /Mul  \(harmless", screen_of(report, width, everything=True))


def test_a_pattern_is_one_finding_on_the_screen_and_each_in_the_json(cli):
    result = in_fp16(cli, *encoder(6, loud=[1, 2, 4]))
    assert "The norm's square overflows in 3 layers" in result.text and fits(result.out, 80)
    assert len(result.findings) == 3 and result.out.count("Next:") == 1
    assert in_fp16(cli, *encoder(6, loud=[1, 2, 4]), "--all").out.count("Next:") == 3


def test_faults_are_one_pattern_only_in_the_same_place_with_the_same_change():
    def groups(*places):
        layers = [Layer(f"/l.{at}/{place}/Add", "Add", f"t{at}") for at, (place, _) in enumerate(places)]
        found = [Finding("fault", [row.node], "", as_if=as_if) for row, (_, as_if) in zip(layers, places, strict=True)]
        return [len(each.findings) for each in repeats_among(found, layers)]

    assert groups(*[("mlp", "Sub")] * 3) == [3]
    assert groups(*[("mlp", "Sub")] * 2, ("attn", "Sub")) == groups(*[("mlp", "Sub")] * 2, ("mlp", "Mul")) == [1] * 3


def test_rows_are_chosen_by_cost_and_keep_their_operators_whole():
    name = "/model/encoder/layer.{}/attention/output/Quantize"
    layers = [
        Layer(name.format(at), "DynamicQuantizeLinear", f"t{at}", own_error=(20 - at) * 1e-4, cost=(at + 1) * 1e-5)
        for at in range(20)
    ]
    screen = screen_of(replace(EMPTY, layers=layers))
    assert re.findall(r"^  layer\.(\d+)/.*  DynamicQuantizeLinear  ", screen, re.M) == ["15", "16", "17", "18", "19"]
    assert fits(screen, 80)


def test_rounded_constants_leave_the_table_to_the_nodes_that_compute():
    layers = [Layer(f"epsilon{at}", "Constant", f"e{at}", own_error=1e-3) for at in range(10)]
    layers += [Layer(f"sum{at}", "Add", f"s{at}", own_error=1e-4) for at in range(10)]
    screen = screen_of(replace(EMPTY, layers=layers))
    assert "sum0" in screen and "epsilon" not in screen


def test_a_name_loses_only_the_start_that_tells_nothing():
    both = ["/m/encoder/layers.0/fc/Add", "/m/decoder/layers.0/fc/Add", "/m/decoder/layers.1/fc/Add"]
    assert list(map(Names(both).short, both)) == [
        "encoder/layers.0/fc/Add",
        "decoder/layers.0/fc/Add",
        "layers.1/fc/Add",
    ]
    assert fitted("layer.11/attention/output/dense/MatMul", 30) == "layer.11/attention/…/MatMul"


def test_a_name_that_cannot_be_shortened_gets_a_line_and_keeps_its_mark():
    text = io.StringIO()
    Screen(Console(file=text, width=50)).table(["  node", "op"], [([f"✗ {'x' * 47}", "Add"], "")])
    assert text.getvalue().splitlines() == ["  node  op", f"✗ {'x' * 47}", "        Add"]


def test_show_takes_a_name_as_the_screen_has_it(cli):
    in_fp16(cli, *encoder())
    for short in ("layer.2/LayerNorm/Pow", "layer.2/…/Pow"):
        assert cli("show", short).report["node"] == "/encoder/layer.2/LayerNorm/Pow"
    assert 'could be "/encoder/layer.0/LayerNorm/Pow"' in cli("show", "LayerNorm/Pow").err
    bare = cli("show")
    assert bare.report["layer"]["harmless"] is None and fits(bare.out, 80)


def test_the_output_that_matters_comes_first_and_a_cache_takes_one_line():
    outputs = [Output(f"present.{at}", rel_l2=0.5, state=True) for at in range(60)]
    outputs += [Output("fine", rel_l2=1e-4), Output("broken", rel_l2=float("nan"))]
    screen = screen_of(replace(EMPTY, outputs=outputs))
    assert screen.index("broken") < screen.index("fine") and screen.count("present") == 1 and "state in 60" in screen


@settings(max_examples=20)
@given(st.integers(0, 12), st.integers(0, 12), st.integers(0, 30), st.integers(0, 300), st.sampled_from([80, 120]))
def test_any_report_fits_and_counts_what_it_leaves_out(notes, findings, outputs, layers, width):
    sentence = "A sentence that goes on. " * 8
    report = replace(
        EMPTY,
        summary="The end.",
        notes=[f"Note{at}. {sentence}" for at in range(notes)],
        findings=[Finding("fault", [], f"Finding{at}. {sentence}", sentence) for at in range(findings)],
        outputs=[Output(f"out{at}", rel_l2=0.1) for at in range(outputs)],
        layers=[Layer(f"/l.{at // 7}/n{at}", "Add", f"t{at}", rel_l2=1e-3, own_error=1e-4) for at in range(layers)],
    )
    screen = screen_of(report, width)

    def told(word):
        left_out = re.findall(rf"… (\d+) (?:more )?{word.lower()}", screen)
        return len(re.findall(rf"{word}\d", screen)) + sum(map(int, left_out))

    assert fits(screen, width) and (told("Note"), told("Finding")) == (notes, findings)
    assert ("Finding0" in screen) == bool(findings) and screen.endswith("The end.\n")


def test_the_header_names_each_models_role(cli):
    model = small()[0]
    other = saved(changed(model, "act", "Softsign"), "other.onnx")
    first, second, *_ = cli("run", saved(model), "--candidate", "ort", "--candidate-model", other).out.splitlines()
    assert first.startswith("candidate  other.onnx") and second.startswith("reference  model.onnx")


def test_constants_are_not_counted_as_unobserved(cli):
    result = cli("run", *recorded("mlp-int8"))
    missed = result.report["unobserved_activations"]
    assert 0 < len(missed) < len(result.report["unobserved"]) and f"{len(missed)} tensors unobserved" in result.out


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (lambda: recorded("head-tf32"), "build in FP32 without TF32."),
        (lambda: recorded("encoder-bf16"), "build in FP32."),
        (lambda: [*live("head-tf32"), "--candidate", "emulate", "--precision", "bf16"], "use --precision fp32."),
        (
            lambda: [
                *live("head-tf32"),
                "--candidate",
                "ort",
                "--precision",
                "fp32",
                "--reference",
                recorded("head-tf32")[4],
            ],
            "take a reference that computes in FP32.",
        ),
    ],
)
def test_the_way_to_fp32_is_one_that_would_work(cli, arguments, advice):
    assert cli("run", *arguments()).report["summary"].endswith(f", or {advice}")


def test_a_file_with_fp16_types_is_not_sent_to_a_flag(cli):
    model = saved(small()[0])
    cli("fix", model, "--candidate", "emulate", "--precision", "fp16", "-o", "half.onnx")
    assert cli("run", model, "--candidate-model", "half.onnx").report["summary"].endswith("the model's FP32 form.")


def test_an_optimization_points_at_no_node(cli):
    result = cli("run", *live("ort-hidden-matvec"), "--candidate", "ort")
    if not result.findings:
        pytest.skip("this ONNX Runtime has the fault no more")
    assert "own error" not in result.out and "off by a relative" in result.text
    assert cli("show").report["tensor"] == result.report["findings"][0]["tensor"]


@pytest.mark.parametrize("name", HOSTILE)
def test_a_printed_command_survives_being_pasted(cli, name):
    result = fault_in_a_stretch(cli, name)
    [marking] = result.report["findings"][0]["commands"]
    assert marking in map(str.strip, result.out.splitlines()) and "\x1b" not in result.out
    words = words_in_a_shell(marking)
    assert words[:4] == ["mark", "my models/m.onnx", "--from", name] and not Path("pwned").exists()
    assert cli(*words).code == 0


@settings(max_examples=30)
@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]) | st.sampled_from("'\\\n`$ 7")))
def test_any_word_comes_through_a_shell_as_it_was(word):
    line = command("layerdiff", word, windows=False)
    assert printable(line) == line and words_in_a_shell(line) == [word]


def test_the_advice_to_fix_goes_on_from_the_run_and_overwrites_nothing(cli):
    [advised] = cli("run", *recorded("encoder-overflow")).report["findings"][0]["commands"]
    Path("model.fixed-fp16.onnx").write_text("mine")
    result = cli(*words_in_a_shell(advised))
    assert (result.report["verdict"], result.report["output"]) == ("fixed", "model.fixed-fp16-2.onnx")
    assert Path("model.fixed-fp16.onnx").read_text() == "mine" and "random" not in result.text


def test_the_advice_on_a_quantized_model_works_too(cli):
    model, samples = quantizers.network(0)
    other = saved(quantizers.quantized(model, samples), "int8.onnx")
    run = cli("run", saved(model), "--candidate", "ort", "--candidate-model", other, "--max-error", 0.005)
    assert fits(run.out, 80) and "clipped" in run.out
    assert cli(*words_in_a_shell(run.report["findings"][0]["commands"][0])).report["verdict"] == "fixed"


def test_fix_without_a_model_or_a_run_says_what_to_do(cli):
    result = cli("fix", "--precision", "fp16")
    assert result.code == 2 and "layerdiff run" in result.err


def test_hundreds_of_blocks_share_lines_but_not_with_a_finding():
    layers = [Layer(f"/blocks.{at // 2}/n{at}", "Add", f"t{at}", rel_l2=1e-3) for at in range(1000)]
    found = Finding("fault", ["/blocks.123/n246"], "Wrong.", tensor="t246")
    screen = screen_of(replace(EMPTY, layers=layers, findings=[found]))
    assert re.search(r"^✗ blocks\.123 +2 ", screen, re.M) and re.search(r" to 499 ", screen) and fits(screen, 80)


def test_costs_add_up_to_what_was_seen_at_most_but_a_shared_fault_keeps_its_own():
    report = replace(EMPTY, outputs=[Output("y", rel_l2=0.6)])
    assert [together(report, costs) for costs in ([0.3, 0.4], [0.5, 0.5], [0.9, 0.1])] == [0.5, 0.6, 0.9]
