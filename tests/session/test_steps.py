"""Models that feed themselves: decoders, and streams with a state."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from benchmarks.decoding import Decoder, decode
from benchmarks.graphs import decoder
from layerdiff import InputError, compare
from layerdiff.backends.tensorrt.corners import corners
from tests.support import changed, findings, four_bit, parsed, relative, saved, tokenizer

TOKENS = [5, 9, 33, 2]
PROMPT = {"input_ids": np.int64([TOKENS])}


@pytest.mark.parametrize("seed", range(3))
def test_a_decoders_figures_are_those_of_a_separate_loop(cli, seed):
    model = saved(decoder(seed))
    other = four_bit(model)
    flags = ["--prompt", "w5 w9 w33 w2", "--tokenizer", tokenizer(), "--steps", 24]
    result = cli("run", model, *flags, "--candidate", "ort", "--candidate-model", other)
    found, wanted = result.report["generation"], decode(Decoder(model), Decoder(other, optimized=True), TOKENS, 24)
    change = found["first_difference"]
    found |= change | {"margin": change["reference_margin"]}
    assert {key: found[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)
    assert f'"w{wanted["reference_token"]}"' in result.text and f'"w{wanted["candidate_token"]}"' in result.text
    assert [cause for cause, _ in result.findings] == ["quantization"]


def test_the_tokens_are_enough_and_the_cache_is_out_of_the_way(cli):
    tokenizer(".")
    result = cli(
        "run", saved(decoder(layers=6)), "--prompt", "w5 w9", "--prompt", "w1", "--steps", 5, "--candidate", "ort"
    )
    generation = result.report["generation"]
    assert (result.code, generation["sequences"], generation["first_different_step"]) == (0, 2, None)
    assert "the same text" in result.text and "state in 12 outputs" in result.text and "\n  logits " in result.out
    assert cli("bisect").report["generation"] == generation
    assert "would overwrite" in cli("run", "model.onnx", "--prompt", "w1", "--html", "tokenizer.json").err
    assert compare("model.onnx", PROMPT, candidate="ort").generation is None


def test_a_batch_that_is_padded_on_the_left_decodes_as_each_alone():
    batch = {"input_ids": np.int64([TOKENS, [0, 0, 7, 8]]), "attention_mask": np.int64([[1] * 4, [0, 0, 1, 1]])}
    together = compare(decoder(), batch, steps=6, candidate="ort").generation
    apart = compare(decoder(), [PROMPT, {"input_ids": np.int64([[7, 8]])}], steps=6, candidate="ort").generation
    assert together.tokens == apart.tokens and together.tokens[0] != together.tokens[1]
    with pytest.raises(InputError, match="Pad on the left"):
        compare(decoder(), {name: value[:, ::-1] for name, value in batch.items()}, steps=2, candidate="ort")


def test_a_fault_that_needs_a_cache_is_found_at_a_later_step():
    model, wrong = decoder(), decoder()
    node = next(node for node in wrong.graph.node if "past_key_values.1.value" in node.input)
    node.input.reverse()
    sides = {"candidate": "ort", "candidate_model": wrong}
    assert compare(model, PROMPT, **sides).exit_code == 0
    report = compare(model, PROMPT, steps=4, **sides)
    assert findings(report) == [("fault", [node.name])] and report.findings[0].sample > 0


def test_a_fault_in_a_decoder_is_named_once():
    report = compare(
        decoder(), PROMPT, steps=8, candidate="ort", candidate_model=changed(decoder(), "act1", "Softsign")
    )
    assert findings(report) == [("fault", ["act1"])] and report.layer_samples[0] == 0


def test_fix_takes_the_steps_as_its_samples(cli):
    np.savez("in.npz", **PROMPT)
    flags = [saved(decoder()), "--inputs", "in.npz", "--steps", 8, "--candidate", "emulate", "--precision", "bf16"]
    limit = cli("run", *flags).report["generation"]["mean_kl"] / 3
    result = cli("fix", *flags, "--require", f"kl<={limit}", "-o", "out.onnx")
    assert (result.code, result.report["steps"]) == (0, 8) and result.report["kept"]
    [metric] = result.report["metrics"]
    assert metric["value"] <= limit and metric["count"] == 8
    # `run` emulates TF32 in the products that were kept, which adds a little.
    after = cli("run", *flags[:-2], "--candidate-model", "out.onnx").report["generation"]
    assert after["mean_kl"] == pytest.approx(metric["value"], rel=0.2)


def running_sum():
    """In FP16, a state near 1 loses each addend of 4e-4, which alone is less than a rounding."""
    text = "(float[32] x, float[32] h) => (float[32] y, float[32] next) {next = Add(h, x) y = Neg(next)}"
    return parsed(text), {"x": np.full(32, 4e-4, np.float32), "h": np.linspace(1, 1.1, 32, dtype=np.float32)}


@pytest.mark.parametrize(("steps", "code"), [(10, 0), (100, 1)])
def test_drift_adds_up_because_each_side_carries_its_own_state(steps, code):
    report = compare(*running_sum(), feedback={"next": "h"}, steps=steps, candidate="emulate", precision="fp16")
    assert (report.exit_code, report.layer_samples) == (code, [0, steps - 1])
    assert report.generation.errors[-1] == pytest.approx(steps * 4e-4 / 1.05, rel=0.1)
    assert not code or "adds up over the steps" in report.findings[0].message


def test_a_streams_samples_are_its_steps():
    text = "(float[4] x, float[4] h) => (float[4] y, float[4] next) {s = Add(h, x) next = Tanh(s) y = Exp(next)}"
    model, frames = parsed(text), np.random.default_rng(0).standard_normal((6, 4), np.float32)
    other = changed(model, "next_node", "Softsign")
    report = compare(model, [{"x": x} for x in frames], feedback="next=h", candidate="ort", candidate_model=other)

    def outputs(model):
        session, state = onnxruntime.InferenceSession(model.SerializeToString()), np.zeros(4, np.float32)
        for frame in frames:
            y, state = session.run(None, {"x": frame, "h": state})
            yield y

    assert report.generation.errors == pytest.approx(list(map(relative, outputs(other), outputs(model))), rel=1e-4)
    assert findings(report) == [("fault", ["next_node"])] and report.generation.mean_kl is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 3}, "--feedback OUTPUT=INPUT"),
        ({"steps": 3, "feedback": "h=next"}, "Write it as next=h"),
        ({"steps": 3, "feedback": "next"}, "no pair"),
        ({"steps": 0}, "above 0"),
        ({"prompt": "a", "tokenizer": "words"}, "row of tokens"),
    ],
)
def test_steps_that_cannot_be_run(options, words):
    tokenizer()
    with pytest.raises(InputError, match=words):
        compare(running_sum()[0], candidate="ort", **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt": "w1"}, "needs --tokenizer"),
        ({"prompt": "w1", "tokenizer": "."}, "holds no tokenizer.json"),
        ({"prompt": "w1", "tokenizer": "bad.json"}, "is no tokenizer"),
        ({"prompt": "", "tokenizer": "words"}, "makes no token"),
        ({"prompt": "w70", "tokenizer": "words"}, "knows only 64"),
    ],
)
def test_a_prompt_that_cannot_be_fed(options, words):
    tokenizer()
    Path("bad.json").write_text("{}")
    with pytest.raises(InputError, match=words):
        compare(decoder(), candidate="ort", **options)


def test_a_profile_keeps_the_mask_as_long_as_the_cache_and_the_tokens():
    seen = {"ids": [(1, 5), (1, 1), (1, 1)], "past": [(0,), (5,), (6,)], "mask": [(5,), (6,), (7,)]}
    assert corners(seen, keep_sums=True) == {"ids": ([1, 1], [1, 5]), "past": ([0], [6]), "mask": ([1], [11])}
    assert corners(seen, keep_sums=False)["mask"] == ([5], [7])
    assert corners({**seen, "mask": [(5,), (6,), (8,)]}, keep_sums=True)["mask"] == ([5], [8])


@pytest.mark.parametrize("shape", ["?,4", "?,?"])
def test_a_states_one_open_axis_is_the_batchs(shape):
    model = parsed(
        f"(float[?,4] x, float[{shape}] h) => (float[?,4] y, float[?,4] next) {{next = Add(h, x) y = Neg(next)}}"
    )
    options = {"feedback": "next=h", "steps": 2, "candidate": "ort"}
    if shape == "?,?":
        with pytest.raises(InputError, match="--shapes"):
            compare(model, {"x": np.ones((3, 4))}, **options)
        options["shapes"] = "h:3x4"
    assert 'The state starts at zero: "h" (3x4).' in compare(model, {"x": np.ones((3, 4))}, **options).setup
