"""A cure holds beyond its samples, and is searched for only above a floor that allows one."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from benchmarks.graphs import Builder
from layerdiff.backends import registry
from layerdiff.backends.capabilities import DefaultsToTF32
from layerdiff.backends.emulate.runtime import Emulator
from layerdiff.diagnosis.fix.room import AMONG_MANY, likely_worst
from layerdiff.graph.emulate import round_for_real, round_products
from tests.commands.test_fix import check_cure, fix, kept, written
from tests.support import parsed, saved, small


def rms_norm(b, x, at, epsilon=1e-6):
    mean = b("ReduceMean", b("Pow", x, 2.0, name=f"{at}Pow"), [-1], name=f"{at}ReduceMean")
    return b("Div", x, b("Sqrt", b("Add", mean, epsilon, name=f"{at}Add"), name=f"{at}Sqrt"), name=f"{at}Div")


def stack(b, gains, named=True):
    """Each layer has two norms. The first one's input is as large as that layer's gain says."""
    x = b.input("x", [4, 16])
    for layer, gain in enumerate(gains):
        at = f"/layers.{layer}/" if named else f"{'abcdef'[layer]}_"
        wide = b("MatMul", b("Tanh", x), b.normal(16, 32, scale=gain / 4), name=f"{at}up/MatMul")
        x = b("MatMul", rms_norm(b, wide, f"{at}first/"), b.normal(32, 16, scale=0.2), name=f"{at}down/MatMul")
        x = rms_norm(b, x, f"{at}second/")
    return x


@pytest.mark.parametrize("named", [True, False])
def test_an_overflow_in_one_repeat_is_prevented_in_all_and_told_as_a_pattern(cli, named):
    b = Builder()
    _, arguments = written(b, stack(b, [1, 1, 900, 1, 1], named), b.normal(4, 16))
    result = fix(cli, *arguments)
    assert sum(name.endswith("first/Pow") for name in kept(result)) == 5 and len(kept(result)) == 20
    assert all("first/" in name for name in kept(result)) and result.report["low_precision_share"] == 1
    if named:
        assert 'Pow, ReduceMean, Add and Sqrt in "layers.*.first", 5 times' in result.text
        assert [(len(each["nodes"]), each["repeats"]) for each in result.report["patterns"]] == [(20, 5)]
    assert "layers.4" not in result.text and len(result.out.splitlines()) < 25


@pytest.mark.parametrize(("others", "products"), [(300, 3), (1, 1)])
def test_a_repeat_of_a_product_is_spared_only_with_ample_room(cli, others, products):
    b = Builder()
    x = b.input("x", [4, 16])
    for layer, gain in enumerate([others, 6e4, others]):
        up = b("MatMul", b("Tanh", x), np.clip(b.normal(16, 32, scale=gain / 2), -6e4, 6e4), name=f"up{layer}")
        x = b("MatMul", b("Mul", up, 1 / gain), b.normal(32, 16, scale=0.05))
    result = fix(cli, *written(b, x, b.normal(4, 16))[1])
    assert [each["op"] for each in result.report["kept"]].count("MatMul") == products
    assert (
        result.report["low_precision_share"] == pytest.approx(1 - products / 6)
        and "past FP16's limit" in result.report["notes"][1]
    )


@pytest.mark.parametrize(("epsilon", "guarded"), [(1e-12, True), (1e-6, False)])
def test_an_epsilon_that_would_vanish_still_guards_a_row_of_zeros(cli, epsilon, guarded):
    b = Builder()
    y = b("MatMul", rms_norm(b, b.input("x", [4, 16]), "", epsilon), b.normal(16, 16))
    model, arguments = written(b, y, x := b.normal(4, 16))
    result = fix(cli, *arguments)
    assert kept(result) == ["Pow", "ReduceMean", "Add", "Sqrt", "Div"] * guarded
    assert [each["kind"] for each in result.report["variations"]] == ["larger", "zeros"]
    check_cure(model, {"x": x * np.float32([[0], [2e-4 if guarded else 1], [1], [1]])})


def test_zeros_find_what_no_guard_shows(cli):
    """The epsilon is one for each channel, so it is not followed."""
    b = Builder()
    x = b.input("x", [4, 16])
    y = b("Div", x, b("Add", b("Abs", x), np.full(16, 1e-9, np.float32), name="guard"), name="quotient")
    model, arguments = written(b, b("Tanh", y), sample := b.normal(4, 16))
    assert kept(fix(cli, *arguments)) == ["guard", "quotient"]
    check_cure(model, {"x": sample * np.float32([[0], [1], [1], [1]])})


@pytest.mark.parametrize(("length", "variation"), [("n", "longer"), (64, None)])
def test_a_sum_that_overflows_on_longer_inputs(cli, length, variation):
    b = Builder()
    x = b("Sigmoid", b.input("x", [1, length]))
    running = b("CumSum", b("CumSum", b("Mul", x, 10.0), np.int64(1)), np.int64(1), name="twice")
    _, arguments = written(b, b("Mul", running, 1e-4, name="back"), b.normal(1, 64))
    result = fix(cli, *arguments)
    assert kept(result) == ["twice", "back"] * bool(variation) and ("on longer inputs, past" in result.text) == bool(
        variation
    )


@pytest.mark.parametrize(("size", "protected"), [(40, ["square", "back"]), (20, [])])
def test_a_square_that_overflows_on_larger_inputs(cli, size, protected):
    b = Builder()
    x = b("Mul", b.input("x", [4, 16]), 1.0)
    y = b("Mul", b("Mul", x, x, name="square"), 1e-3, name="back")
    _, arguments = written(b, y, np.linspace(-2.5 * size, 2.5 * size, 64, dtype=np.float32).reshape(4, 16))
    assert kept(fix(cli, *arguments)) == protected


@pytest.mark.parametrize(("tokens", "prefill_breaks"), [("past", True), ("other", False)])
def test_a_decoder_is_tried_on_an_empty_cache(cli, tokens, prefill_breaks):
    """Its values shrink as the cache grows. Under another name, that input is no cache and is never emptied."""
    model = parsed(
        f"""(int64[b,n] input_ids, float[b,1,k,8] {tokens}) => (float[b,1,m,8] present, float[b,n,8] y) {{
        e = Gather(table, input_ids) new = Unsqueeze(e, one) present = Concat<axis=2>({tokens}, new)
        seen = ReduceL1<keepdims=0>({tokens}) damping = Add(seen, tiny) h = Div(e, damping)
        p = Mul(h, h) m = ReduceMean(p, last) r = Sqrt(m) y = Div(h, r)}}""",
        table=np.linspace(100, 900, 80, dtype=np.float32).reshape(10, 8), one=[1], last=[-1], tiny=np.float32(1),
    )  # fmt: skip
    np.savez("in.npz", input_ids=[[3]], **{tokens: np.ones((1, 1, 5, 8), np.float32)})
    assert ("p_node" in kept(fix(cli, saved(model), "--inputs", "in.npz"))) == prefill_breaks


@pytest.mark.parametrize(("size", "prefill_breaks"), [(400, True), (200, False)])
def test_the_prefill_made_from_one_token_is_as_long_as_a_short_prompt(cli, size, prefill_breaks):
    """It sums 8 values of each token, and 32 tokens of size 400 pass FP16's limit."""
    model = parsed(
        """(int64[b,n] input_ids, float[b,1,k,8] past) => (float[b,1,m,8] present, float[b,n,8] y) {
        e = Gather(table, input_ids) new = Unsqueeze(e, one) present = Concat<axis=2>(past, new)
        total = ReduceL1(e) y = Div(e, total)}""",
        table=np.full((10, 8), size, np.float32), one=[1],
    )  # fmt: skip
    np.savez("in.npz", input_ids=[[3]], past=np.ones((1, 1, 5, 8), np.float32))
    assert ("total_node" in kept(fix(cli, saved(model), "--inputs", "in.npz"))) == prefill_breaks


def speech(b, decoder_width):
    x = b.input("x", [4, 16])
    durations = b("Exp", b("MatMul", x, b.normal(16, 1, scale=0.2), name="predict"), name="exp")
    frames = b("Cast", b("ReduceSum", b("Ceil", durations, name="whole"), keepdims=0, name="sum"), to=7, name="count")
    times = b("Cast", b("Range", np.int64(0), frames, np.int64(1)), to=1)
    decoded = b("MatMul", x, b.normal(16, decoder_width)) if decoder_width else x
    return b("Mul", b("Unsqueeze", times, [1]), b("ReduceMax", decoded))


@pytest.mark.parametrize("decoder_width", [64, 0])
def test_what_is_rounded_to_a_length_stays_exact_unless_it_is_most_of_the_model(cli, decoder_width):
    b = Builder()
    result = fix(cli, *written(b, speech(b, decoder_width), b.normal(4, 16))[1])
    assert kept(result) == ["predict", "exp", "whole", "sum", "count"] * bool(decoder_width)
    assert ("will have another shape" in result.text) == (not decoder_width)


@pytest.mark.parametrize(("samples", "told"), [(1, "the only sample"), (2, "on 1 held-back sample")])
def test_it_says_what_was_held_back(cli, samples, told):
    result = fix(cli, saved(small()[0]), "--samples", samples)
    assert told in result.text and ("Nothing was held back" in result.text) == (samples == 1)


def test_a_limit_that_no_mix_meets_with_room_is_told(cli):
    b = Builder()
    error = fix(cli, saved(b.model(b("Tanh", b.input("x", [8, 16]))))).report["error_after"]
    told = ["so near" in fix(cli, "model.onnx", "--max-error", times * error).text for times in (1.1, 1.4)]
    assert told == [True, False]


@pytest.mark.parametrize(("limit", "more", "told"), [(0.03, 2, False), (0.08, 0, False), (0.5, 0, True)])
def test_a_magnified_error_is_given_room(cli, limit, more, told):
    b = Builder()
    x = b("Tanh", b.linear(b.input("x", [16, 16]), 16, 16))
    for name, offset in (("large", 900.0), ("small", 40.0)):
        x = b("Sub", b("Add", x, offset, name=f"{name}_up"), offset, name=f"{name}_down")
    result = fix(cli, *written(b, x, b.normal(16, 16))[1], "--max-error", limit)
    assert kept(result) == ["large_up", "large_down", "small_up", "small_down"][: 2 + more]
    assert ("too narrowly" in result.text) == told


def test_the_margin_follows_the_samples():
    def margin(*errors):
        return likely_worst(errors, unit=5e-4) / max(errors)

    assert (margin(3e-3), margin(5e-3)) == (1.25, 4)
    assert [likely_worst([error], 5e-4, AMONG_MANY) / error for error in (1.9e-3, 3e-3)] == pytest.approx([1.25, 13])
    assert margin(*[0.01] * 4) == 2.5 > margin(*[0.01] * 100) == pytest.approx(1.3)
    assert 2.5 < margin(0.002, 0.003, 0.004, 0.01) < margin(0, 0, 0, 0.01) == 8


def test_nothing_is_written_if_every_node_must_stay(cli):
    b = Builder()
    result = fix(cli, *written(b, b("Mul", b.input("x", [4, 16]), 1e5), b.normal(4, 16))[1])
    assert result.code == 1 and "Every node has to stay" in result.text and not Path("out.onnx").exists()


class LikeAGpu(Emulator, DefaultsToTF32):
    """Real rounding, with FP32 products in TF32 unless that is turned off."""

    tf32_switch = "--noTF32"

    def prepare(self, model):
        return round_for_real(model if self.settings.precision else round_products(model))

    def describe(self):
        return dataclasses.replace(super().describe(), formats=frozenset() if self.settings.precision else {"tf32"})


def cancelling_product(b):
    """Two nearly equal columns are subtracted, so their factors need all of their digits."""
    column = b.normal(16, 1)
    both = b("MatMul", b.input("x", [64, 16]), np.hstack([column, column + b.normal(16, 1, scale=1e-3)]), name="pair")
    gap = b("Sub", *b("Split", both, axis=1, num_outputs=2, outputs=2, name="split"), name="cancel")
    return b("MatMul", b("Mul", gap, 100.0), b.normal(1, 512))


@pytest.mark.parametrize(("limit", "code", "switch"), [(0.02, 0, "--noTF32"), (0.9, 0, None)])
def test_tf32_is_turned_off_only_if_it_is_the_floor(cli, monkeypatch, limit, code, switch):
    monkeypatch.setitem(registry.BUILT_IN, "gpu", f"{__name__}:LikeAGpu")
    b = Builder()
    model, arguments = written(b, cancelling_product(b), x := b.normal(64, 16))
    result = cli("fix", *arguments, "--candidate", "gpu", "--precision", "fp16", "--max-error", limit, "-o", "out.onnx")
    assert (result.code, result.report["tf32_switch"]) == (code, switch)
    assert ("TF32 alone" in result.text, "--noTF32" in result.report["flags"]["trtexec"]) == (bool(switch),) * 2
    check_cure(model, {"x": x}, limit)


@pytest.mark.parametrize(("candidate", "with_tf32"), [("gpu", True), ("emulate", False)])
def test_a_kept_product_is_said_to_be_verified_as_it_ran(cli, monkeypatch, candidate, with_tf32):
    monkeypatch.setitem(registry.BUILT_IN, "gpu", f"{__name__}:LikeAGpu")
    b = Builder()
    large = b("MatMul", b.input("x", [4, 16]), b.normal(16, 16, scale=1e5), name="large")
    _, arguments = written(b, b("MatMul", b("Mul", large, 1e-4), b.normal(16, 512)), b.normal(4, 16))
    result = cli("fix", *arguments, "--candidate", candidate, "--precision", "fp16", "-o", "out.onnx")
    notes = " ".join(result.report["notes"])
    assert result.code == 0 and "large" in {each["node"] for each in result.report["kept"]}
    assert ("may run in TF32" in notes, "verified without TF32" in notes) == (with_tf32, not with_tf32)


class WrongInFp32(LikeAGpu):
    def prepare(self, model):
        proto = super().prepare(model).copy_proto()
        next(node for node in proto.graph.node if node.op_type == "Tanh").op_type = "Softsign"
        return model.derive(proto)


def test_no_search_starts_above_a_floor_that_misses(cli, monkeypatch):
    monkeypatch.setitem(registry.BUILT_IN, "gpu", f"{__name__}:WrongInFp32")
    result = cli("fix", saved(small()[0]), "--candidate", "gpu", "--precision", "bf16", "-o", "out.onnx")
    assert (result.code, result.report["builds"], result.report["tf32_switch"]) == (1, 3, None)
    assert "Even all in FP32, and without TF32" in result.text and result.report["error_floor"] > 0.1


@pytest.mark.parametrize(("builds", "code"), [(1, 1), (3, 0)])
def test_a_spent_budget_is_told_as_that(cli, builds, code):
    b = Builder()
    result = fix(cli, *written(b, stack(b, [900]), b.normal(4, 16))[1], "--max-builds", builds)
    assert result.code == code and ("stopped early" in result.text) == bool(code) and "Every node" not in result.text
