"""What a user can get wrong is named, with its fix. The fuzzer's finds are kept here."""

import base64
import bz2
import gzip
import io
import itertools
import json
import lzma
import os
import re
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings, strategies

import layerdiff
from benchmarks.fuzz.parsers import PARSERS, RUN_FILES, feed
from layerdiff import api
from layerdiff.backends.ort import installation
from layerdiff.core.options import Options
from layerdiff.core.text import shortened
from layerdiff.graph import files
from tests.support import FIXTURES, ROOT, changed, interpreter, parsed, saved, small, wide


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--shapes", "x:99999999999x16"], "too large to make"),
        (["--shapes", f"x:{2**62}x16"], "too large to make"),
        (["--shapes", f"x:{2**63}x16"], "no axis can have"),
        (["--max-shapes", f"x:{'9' * 5000}x16"], "no axis can have"),
        (["--memory", "9" * 400], "is not a size"),
        (["--samples", 100_001], "at most 100,000"),
        (["--steps", 100_001], "at most 100,000"),
    ],
)
def test_a_huge_number_is_refused(cli, flags, words):
    result = cli("run", saved(small()[0]), *flags)
    assert result.code == 2 and words in result.err


def test_the_largest_count_is_taken_and_a_fraction_is_not():
    assert Options(samples=100_000).samples == 100_000
    assert Options(samples=np.int64(3), seed=np.uint8(0)).samples == 3
    for name, value in itertools.product(("samples", "steps", "seed"), (2.5, 3.0, "3", -1)):
        with pytest.raises(layerdiff.InputError, match="whole number"):
            Options(**{name: value})


def test_a_size_is_at_least_a_byte_and_trtexecs_0_is_none():
    assert Options(memory="1").memory == 1
    with pytest.raises(layerdiff.InputError, match="not a size"):
        Options(memory="0.5")
    assert Options(like_trtexec="trtexec --memPoolSize=workspace:0").for_reference().workspace is None


def test_a_huge_input_or_state_that_the_model_declares_is_refused(cli):
    model = parsed("(float[2] x, float[9999999, 9999999] s) => (float[2] y, float[?, ?] t) {y = Neg(x) t = Neg(s)}")
    np.savez("in.npz", x=np.ones(2, np.float32))
    for flags in ([], ["--inputs", "in.npz", "--feedback", "t=s", "--steps", 2]):
        result = cli("run", saved(model), *flags)
        assert result.code == 2 and '"s" of 9999999x9999999 is too large' in result.err


@pytest.mark.parametrize("function", ["compare", "bisect", "assert_close"])
def test_a_mistyped_keyword_names_the_function_and_the_nearest(function):
    with pytest.raises(TypeError, match=rf"layerdiff\.{function}\(\) got .*'precison'\. Did you mean \"precision\""):
        getattr(layerdiff, function)("model.onnx", precison="fp16")


def test_every_option_but_the_cache_is_a_keyword():
    assert vars(Options()).keys() - {"candidate", "reference", *api.Keywords.__annotations__} == {"cache"}


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("kind", ["json", "textproto", "onnxtxt"])
def test_a_model_in_a_text_format_is_read_whatever_its_name(cli, kind):
    model = small()[0]
    onnx.save(changed(model, "act", "Softsign"), "other.onnx", kind)
    assert cli("run", saved(model), "--candidate-model", "other.onnx").findings == [("fault", ["act"])]
    assert "text format" in cli("mark", "other.onnx", "-o", "marked.onnx").err
    os.truncate("other.onnx", Path("other.onnx").stat().st_size // 2)
    assert "is text, but no ONNX model" in cli("run", "other.onnx").err


def in_tar(data):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(saved(onnx.load_from_string(data), "inner.onnx"))
    return file.getvalue()


def as_ort(data):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "converted.ort"
    onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    return Path("converted.ort").read_bytes()


@pytest.mark.parametrize(
    ("pack", "words"),
    [
        (gzip.compress, "gunzip"),
        (bz2.compress, "bunzip2"),
        (lzma.compress, "unxz"),
        (in_tar, "a tar archive"),
        (as_ort, ".ort format"),
        (lambda _: b"\n<!DOCTYPE html><html>", "a web page"),
        (lambda data: data[:100], "cut off"),
    ],
)
def test_another_kind_of_file_is_named(cli, pack, words):
    Path("model.bin").write_bytes(pack(small()[0].SerializeToString()))
    result = cli("run", "model.bin")
    assert result.code == 2 and words in result.err


def test_a_model_is_not_taken_for_another_format_by_its_producers_name():
    model = small()[0]
    model.producer_name = "ORTModule"
    assert saved(model).read_bytes()[4:8] == b"ORTM" and len(files.load("model.onnx").nodes) == 3


@given(strategies.lists(strategies.text("abc", min_size=1, max_size=12), max_size=60), strategies.integers(60, 200))
def test_a_message_is_shortened_between_words_and_keeps_both_ends(words, most):
    short = shortened(" ".join(words), most)
    start, _, end = (part.split() for part in short.partition(" … "))
    assert len(short) <= most and start == words[: len(start)] and end == words[len(words) - len(end) :]
    assert start == words if len(" ".join(words)) <= most else start and end


def test_a_runtimes_long_error_keeps_its_cause(cli):
    model = parsed("(float[n] x) => (float[2, 3] y) {y = Reshape(x, to)}", to=[2, 3])
    model.graph.node[0].name = "a very long name " * 60
    error = cli("run", saved(model)).err
    assert re.search(r" (a|very|long|name) … ", error)
    assert "requested shape:{2,3}" in error


def test_a_runtime_below_the_minimum_is_blamed_before_the_inputs(cli, monkeypatch):
    pinned = re.findall(r'"onnxruntime(?:-gpu)?>=(\d+)\.(\d+)', (ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert {tuple(map(int, each)) for each in pinned} == {installation.MINIMUM}
    model = saved(parsed("(float[n] x) => (float[2, 3] y) {y = Reshape(x, to)}", to=[2, 3]))
    assert "the inputs suit" in cli("run", model).err
    monkeypatch.setattr(installation, "MINIMUM", (99, 0))
    error = cli("run", model).err
    assert "is older than the 99.0" in error and "pip install" in error and "the inputs suit" not in error


def test_a_far_runtime_that_is_older_than_the_model_is_told_so(cli):
    model = small()[0]
    model.ir_version = 11
    error = cli("run", saved(model), "--candidate", "ort", "--candidate-python", interpreter("ort-1.19")).err
    assert "newer version of ONNX than ONNX Runtime 1.19.2" in error and "bisect" not in error


def test_a_saved_run_with_cut_weights_is_shown_without_its_replay(cli):
    cli("run", saved(wide()[0]), "--save", "kept")
    assert cli("show", "first", "--run", "kept").report["against"] == "replay"
    [weights] = Path("kept/weights").iterdir()
    os.truncate(weights, weights.stat().st_size - 1)
    result = cli("show", "last", "--run", "kept", "--html", "page.html")
    assert result.report["against"] == "other side" and "gone or changed" in result.text


@pytest.mark.parametrize("index", ["", "\n", "{}\n", "[]\n", '{"x": [0, "object", [1]]}\n'])
@pytest.mark.parametrize("command", ["show", "bisect"])
def test_a_saved_run_with_an_empty_or_odd_index_is_refused(cli, command, index):
    Path(shutil.copytree(FIXTURES / "saved-run-1", "kept"), "tensors-1", "index.jsonl").write_text(index)
    result = cli(command, "--run", "kept")
    assert result.code == 2 and "is damaged (" in result.err


def _run_file(name, old, new):
    content = (FIXTURES / "saved-run-1" / name).read_bytes()
    assert old in content
    return bytes([RUN_FILES.index(name)]) + content.replace(old, new, 1)


def _with_weight(**fields):
    model = small()[0]
    model.graph.initializer[0].CopyFrom(onnx.TensorProto(name="w0", data_type=1, **fields))
    return b"\0" + model.SerializeToString()


def _printed(values):
    return b"\x08" + json.dumps([{"name": "x", "dimensions": "1", "values": values}]).encode()


FOUND = [
    ("wire", _with_weight(dims=[2], raw_data=bytes(32)), "is damaged"),
    ("wire", _with_weight(dims=[3], float_data=[1, 2]), "is damaged"),
    ("wire", _with_weight(dims=[0, 2**62, 2**62]), "is damaged"),
    ("wire", b"\0g (" + b"seq(" * 50_000, "nest too deeply"),
    ("outputs", _printed(["nan"]), "no numbers"),
    ("inspector", b'\x02[{"name": "a", "averageMs": 1%s}]' % (b"0" * 400), "no layer times"),
    ("saved", _run_file("run.json", b'"mismatched": []', b'"mismatched": 1e308'), "is damaged ("),
    ("saved", _run_file("report.json", b'"tensor": "c1_out"}', b'"tensor": "none"}'), "is damaged ("),
    ("saved", _run_file("report.json", b'"notes": []', b'"notes": [null]'), "is damaged ("),
    ("saved", _run_file("report.json", b'"steps": null', b'"steps": "inf"'), None),
    ("saved", _run_file("graph.onnx", b"\n\x06c2_out\x12\x0ctriangle_out", b"\n\x06c2_out\x12\x0c_riangle_out"), None),
    ("far", b'\x01{"error": ["RunFailure", "", "refused", "", Infinity]}', None),
]


@pytest.mark.parametrize(("parser", "data", "words"), FOUND, ids=[f"{each[0]}-{at}" for at, each in enumerate(FOUND)])
def test_what_fuzzing_found(parser, data, words):
    message = feed(parser, data)
    assert words in message if words else message is None


@pytest.mark.xfail(strict=True, raises=TypeError, reason="`_revive` takes the class for text unchecked")
def test_an_array_of_raw_bytes_in_place_of_a_polygraphy_class_is_refused():
    np.save(file := io.BytesIO(), np.zeros(2, "V4"))
    array = {"array": base64.b64encode(file.getvalue()).decode(), "polygraphy_class": "ndarray"}
    assert feed("outputs", b"\0" + json.dumps([{"x": array | {"polygraphy_class": array}}]).encode())


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="no file's length bounds the axes of an empty tensor")
def test_a_saved_empty_tensor_with_a_long_axis_takes_no_memory():
    old, new = b'"c2_out": [5120, "float32", [1, 8, 8, 8]]', b'"c2_out": [5120, "float32", [0, 8000000, 8]]'
    tracemalloc.start()
    feed("saved", _run_file("tensors-1/index.jsonl", old, new))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64e6


@pytest.mark.parametrize("parser", PARSERS)
@settings(max_examples=25)
@given(data=strategies.data())
def test_a_changed_byte_is_read_or_refused(parser, data):
    """`feed` lets any other exception through."""
    seeds = list(PARSERS[parser].seeds())
    content = bytearray(data.draw(strategies.sampled_from(seeds)))
    content[data.draw(strategies.integers(1, len(content) - 1))] = data.draw(strategies.integers(0, 255))
    assert feed(parser, bytes(content)) != ""
