"""The triage screen, through Textual's pilot."""

import asyncio
import contextlib
from pathlib import Path

import onnx
import pytest

from benchmarks import quantizers
from layerdiff.data import history
from layerdiff.runs import folder
from tests.support import FIXTURES, MARKUP, encoder, faulty_run, in_fp16, saved

app = pytest.importorskip("layerdiff.commands.triage")


def drive(*steps, run=None, size=(80, 24)):
    """After each string of keys: the selected node, and the screen's text."""

    async def play(triage):
        seen = []
        async with triage.run_test(size=size) as pilot:
            for keys in steps:
                await pilot.press(*keys.split())
                await pilot.pause(0.1)
                while any(not worker.is_finished for worker in triage.workers):
                    await pilot.pause(0.05)
                await pilot.pause()
                lines = (strip.text for strip in triage.screen._compositor.render_strips())
                seen.append((triage.table.current and triage.table.current.node, "\n".join(lines).replace("\xa0", " ")))
        return seen

    with contextlib.closing(folder.read(run or history.last())) as kept:
        return asyncio.run(play(app.Triage(kept)))


def nodes(*steps):
    return [node for node, _ in drive(*steps, run=FIXTURES / "saved-run-1")]


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
def test_it_opens_on_the_finding_with_every_key_on_screen(cli, size):
    faulty_run(cli, name=MARKUP)
    [(node, screen)] = drive("", size=size)
    assert node == MARKUP and screen.count(MARKUP) >= 3 and "DIVERGED" in screen
    assert all(f"{key} {label}" in screen for key, label in app._KEYS)


def test_walking_the_graph():
    assert nodes("p", "p", "b", "c c", "home", "n", "end") == ["c2", "c1_act", "c2", "c3", "c1", "triangle", "c4"]


def test_sorting_and_searching():
    assert nodes("s down", "s s s", "slash c 3 underscore a enter", "slash z z", "escape")[2:4] == ["c3_act", None]
    assert nodes("home s") == ["triangle"]


def test_another_sample_and_another_tolerance(cli):
    faulty_run(cli)
    gravest, other, loose, wrong = (
        screen for _, screen in drive("", "right_square_bracket", "t 9 enter", "t x enter", size=(160, 48))
    )
    assert "sample 1" in gravest and "2x16" in gravest  # its values are twice as large
    assert "sample 0" in other and "4x16" in other
    assert "0 layers outside --atol 9" in loose and "one or two numbers" in wrong


def test_a_reproducer_without_the_runtime():
    [(_, screen)] = drive("r", run=FIXTURES / "saved-run-1")
    assert "An extract" in screen and [node.op_type for node in onnx.load("repro-triangle/model.onnx").graph.node] == [
        "Trilu"
    ]


def test_a_reproducer_that_is_run(cli):
    faulty_run(cli, name="../act")
    [(_, screen)] = drive("r")
    assert "A reproducer is in repro-.._act" in screen and Path("repro-.._act/README.md").exists()


def test_without_a_terminal_it_says_what_to_use(cli):
    result = cli("triage", report=False)
    assert result.code == 2 and "layerdiff show" in result.err


def test_blocks_open_to_their_layers_and_ranges_put_the_overflow_first(cli):
    in_fp16(cli, *encoder(loud=[2]))
    blocks, opened, ranges, layers = drive("v", "enter", "v v", "v", size=(160, 48))
    square = "/encoder/layer.2/LayerNorm/Pow"
    assert "5 blocks" in blocks[1] and "✗ layer.2 " in blocks[1] and blocks[0] == square
    assert "17 layers of layer.2" in opened[1] and "layer.1/" not in opened[1]
    assert ranges[0] == square and "65,504" in ranges[1] and "times it" in ranges[1]
    assert "72 layers" in layers[1] and "harmless" in layers[1]


def test_quantizers_are_listed_with_what_they_clip(cli):
    model, samples = quantizers.network(0)
    other = saved(quantizers.quantized(model, samples), "int8.onnx")
    top = cli("run", saved(model), "--candidate", "ort", "--candidate-model", other).report["quantizers"]
    [(node, screen)] = drive("v v v", size=(160, 48))
    assert node == top[0]["node"] and f"{len(top)} quantizers" in screen and "clipped" in screen


def test_a_search_takes_words_in_any_order(cli):
    in_fp16(cli, *encoder())
    [(node, screen)] = drive("slash p o w space r full_stop 3 enter")
    assert node == "/encoder/layer.3/LayerNorm/Pow" and "1 layer with" in screen
