"""The recipes for a classifier, a detector and a language model, run as they are printed."""

import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks.graphs import Builder, decoder
from tests.support import ROOT, commands, four_bit, saved, tokenizer

RANDOM = np.random.default_rng


def recipe(cli, subject):
    sections = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").split("\n## ")
    [text] = [each for each in sections if each.startswith(f"Does my {subject}")]
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(code)
    return [cli(*words) for words in commands(text)]


def test_a_classifier(cli):
    b = Builder()
    features = b("Flatten", b("Relu", b.conv(b.input("image", [1, 3, 8, 8]), 3, 4)))
    saved(b.model(b.linear(features, 256, 10)), "classifier.onnx")
    np.save("images.npy", RANDOM(0).standard_normal((300, 3, 8, 8), np.float32))
    [result] = recipe(cli, "classifier")
    assert result.code == 0 and "holds" in result.text and "on 300 samples" in result.text


@pytest.mark.parametrize("offset", [0.0, 8000.0])
def test_a_detector(cli, offset):
    """YOLO's form. In FP16, a large offset rounds the class logits to steps of 4."""
    b = Builder()
    rows = b("Reshape", b.conv(b.input("image", [1, 3, 16, 16]), 3, 8, stride=2), [1, 8, 64])
    places, logits = b("Split", rows, [4, 4], axis=1, outputs=2)
    logits = b("Sub", b("Add", b("Sub", logits, 3.0), offset, name="up"), offset)
    saved(b.model(b("Concat", b("Mul", b("Sigmoid", places), 640.0), b("Sigmoid", logits), axis=1)), "detector.onnx")
    Path("photos").mkdir()
    for number in range(4):
        np.savez(f"photos/{number}.npz", image=RANDOM(number).standard_normal((1, 3, 16, 16), np.float32))
    run, fix = recipe(cli, "detector")
    assert (run.code, run.report["metrics"][0]["holds"]) == ((1, False) if offset else (0, True))
    assert fix.code == 0 and ("up" in [each["node"] for each in fix.report["kept"]]) == bool(offset)


def test_a_language_model(cli):
    four_bit(saved(decoder(), "decoder.onnx"), "decoder_q4.onnx")
    tokenizer("tokenizer")
    fp16, q4 = recipe(cli, "language model")
    assert (fp16.report["verdict"], fp16.report["generation"]["steps"]) == ("rounding", 32)
    assert q4.report["metrics"][0]["value"] == pytest.approx(q4.report["generation"]["mean_kl"])
    assert q4.code == 0 and q4.report["quantizers"] and len(q4.out.splitlines()) <= 60
