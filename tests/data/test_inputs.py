"""Every form of inputs gives the same samples, and every bad file a message."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polygraphy.json import save_json

from benchmarks.graphs import Builder, transformer
from layerdiff import InputError, compare
from layerdiff.data.conform import conform
from layerdiff.data.encode import polygraphy_inputs
from layerdiff.data.inputs import read_samples
from layerdiff.data.spec import Spec
from layerdiff.graph import files
from layerdiff.graph.synthesize import random_samples
from tests.support import saved, small

X = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4) / 7
IDS = np.array([[3, 1, 4]])
ONE = [Spec("x", X.dtype, (1, 2, 3, 4))]
TWO = [*ONE, Spec("ids", IDS.dtype, ("batch", None))]
PLAIN = {"x": X.tolist(), "ids": IDS.tolist()}


def read(source, specs=TWO):
    return list(conform(read_samples(source, specs), specs, "model.onnx"))


def packed(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def tensor(array, name=""):
    return onnx.numpy_helper.from_array(array, name).SerializeToString()


def written(contents):
    """Files by name. The first one's top folder, or the file itself, is the source."""
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(next(iter(contents))).parts[0]


GOOD = {
    "dict": {"a.json": json.dumps(PLAIN)},
    "list": {"a.json": json.dumps([PLAIN])},
    "lines": {"a.jsonl": "\r\n" + json.dumps(PLAIN) + "\r\n\r\n"},
    "bom": {"a.json": json.dumps(PLAIN).encode("utf-8-sig")},
    "utf-16": {"a.json": json.dumps(PLAIN, indent=1).replace("\n", "\r\n").encode("utf-16")},
    "utf-16-be": {"a.json": json.dumps(PLAIN).encode("utf-16-be")},
    "whole floats": {"a.json": json.dumps(PLAIN | {"ids": [[3.0, 1.0, 4.0]]})},
    "npz": {"a.npz": packed(np.savez_compressed, ids=IDS, x=X)},
    "other types": {"a.npz": packed(np.savez, x=X.astype(">f8"), ids=IDS.astype(np.uint8))},
    "npy folder": {"d/x.npy": packed(np.save, np.asfortranarray(X)), "d/ids.npy": packed(np.save, IDS)},
    "test data": {"d/set_0/input_0.pb": tensor(X), "d/set_0/input_1.pb": tensor(IDS), "d/set_0/output_0.pb": tensor(X)},
    "json folder": {"d/a.json": json.dumps(PLAIN), "d/README": "notes"},
}
BARE = {
    "json": {"a.json": json.dumps(X.tolist())},
    "npy": {"a.npy": packed(np.save, X)},
    "fortran": {"a.npy": packed(np.save, np.asfortranarray(X))},
    "pb": {"a.pb": tensor(X)},
}
BAD = {
    "misspelt": ({"a.json": json.dumps({"x": X.tolist(), "idz": [[1]]})}, "Rename the key"),
    "missing": ({"a.json": json.dumps({"x": X.tolist()})}, 'lacks "ids"'),
    "extra": ({"a.json": json.dumps(PLAIN | {"y": 1})}, "Remove the key"),
    "layout": ({"a.npz": packed(np.savez, x=X.transpose(0, 2, 3, 1), ids=IDS)}, "channels-last"),
    "no batch": ({"a.npz": packed(np.savez, x=X[0], ids=IDS)}, "batch axis"),
    "fractions": ({"a.json": json.dumps(PLAIN | {"ids": [[1.5]]})}, "whole numbers"),
    "ragged": ({"a.json": json.dumps(PLAIN | {"ids": [[1], [1, 2]]})}, "different lengths"),
    "null": ({"a.json": json.dumps(PLAIN | {"ids": [[None]]})}, "null"),
    "text": ({"a.json": json.dumps(PLAIN | {"ids": [["one"]]})}, "text"),
    "twice": ({"a.json": '{"x": 1, "x": 2}'}, "twice"),
    "empty": ({"a.json": ""}, "empty"),
    "no samples": ({"a.json": "[]"}, "no sample"),
    "cut json": ({"a.json": json.dumps(PLAIN)[:60]}, "cut off"),
    "cut npz": ({"a.npz": packed(np.savez, x=X, ids=IDS)[:200]}, "cut-off"),
    "pickle": ({"a.json": pickle.dumps(PLAIN)}, "pickle"),
    "objects": ({"a.npz": packed(np.savez, x=np.array([{}]))}, "pickle"),
    "deep": ({"a.json": "[" * 100_000 + "]" * 100_000}, "limit"),
    "unnamed": ({"a.npy": packed(np.save, X)}, "without a name"),
    "pointer": ({"a.npz": "version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
}


@pytest.mark.parametrize("form", GOOD)
def test_a_form_gives_the_clean_sample(form):
    [sample] = read(written(GOOD[form]))
    np.testing.assert_array_equal(sample["x"], X, strict=True)
    np.testing.assert_array_equal(sample["ids"], IDS, strict=True)


@pytest.mark.parametrize("form", BARE)
def test_one_input_needs_no_name(form):
    np.testing.assert_array_equal(read(written(BARE[form]), ONE)[0]["x"], X, strict=True)


def test_polygraphys_own_file():
    save_json([{"x": X, "ids": IDS}, {"x": -X, "ids": IDS[:, :2]}], "a.json")
    first, second = read("a.json")
    np.testing.assert_array_equal(first["x"], -second["x"])
    assert second["ids"].shape == (1, 2)


def test_nan_and_infinity_are_numbers():
    [sample] = read(written({"a.json": "[NaN, Infinity, -Infinity]"}), [Spec("x", X.dtype, (3,))])
    np.testing.assert_array_equal(sample["x"], [np.nan, np.inf, -np.inf])


@pytest.mark.parametrize("form", BAD)
def test_a_bad_file_is_named_with_its_cause(form):
    contents, cause = BAD[form]
    with pytest.raises(InputError, match=cause) as caught:
        read(source := written(contents))
    assert source in str(caught.value)


WHOLE = {
    "a.json": polygraphy_inputs([{"x": X, "ids": IDS}]).encode(),
    "b.json": json.dumps(PLAIN).encode(),
    "c.npz": packed(np.savez, x=X, ids=IDS),
    "d.npy": packed(np.save, X),
    "e.pb": tensor(X, "x"),
}


def damaged(content, data):
    at, patch = data.draw(st.integers(0, len(content))), data.draw(st.binary(max_size=4))
    return content[:at] + patch + data.draw(st.sampled_from([content[at + len(patch) :], content[at:], b""]))


@settings(max_examples=400)
@given(st.sampled_from(sorted(WHOLE)), st.data())
def test_damaged_inputs_are_read_or_refused(name, data):
    try:
        samples = read(written({name: damaged(WHOLE[name], data)}), TWO if name < "d" else ONE)
    except InputError as error:
        assert name in str(error)
    else:
        assert all(sample["x"].shape == X.shape for sample in samples)


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_model_is_loaded_or_refused(data):
    b = Builder()
    content = b.model(b("Softmax", b("Add", b.input("x", [2]), b.normal(2)), axis=0)).SerializeToString()
    try:
        model = files.load(written({"m.onnx": damaged(content, data)}))
    except InputError as error:
        assert "m.onnx" in str(error)
    else:
        assert model.outputs and all(isinstance(str(node), str) for node in model.nodes)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("version https://git-lfs.github.com/spec/v1", "LFS"),
        ("hello", "no ONNX"),
        (b"PK\x03\x04", "PyTorch"),
    ],
)
def test_a_model_that_is_none(cli, content, cause):
    result = cli("run", written({"m.onnx": content}), "--candidate", "ort")
    assert result.code == 2 and "m.onnx" in result.err and cause in result.err


def test_missing_weights_are_named(cli):
    onnx.save(transformer(0)[0], "m.onnx", save_as_external_data=True, location="m.bin")
    Path("m.bin").unlink()
    result = cli("run", "m.onnx", "--candidate", "ort")
    assert result.code == 2 and "m.bin" in result.err


def test_a_file_and_arrays_give_the_same_outputs(cli):
    model, feeds = small()
    Path("a.json").write_text(json.dumps([{"x": feeds["x"].tolist()}, {"x": feeds["x"][:1].tolist()}]), "utf-16")
    from_file = cli("run", saved(model), "--inputs", "a.json", "--candidate", "emulate").report
    assert (
        from_file["outputs"] == compare(model, [feeds, {"x": feeds["x"][:1]}], candidate="emulate").to_dict()["outputs"]
    )
    assert from_file["samples"] == 2


def test_random_inputs_are_seeded_valid_and_announced(cli):
    model = files.load(transformer(0)[0])
    one, again = (next(random_samples(model, {}, 1, 5)) for _ in range(2))
    np.testing.assert_equal(one, again)
    assert 1 < one["input_ids"].max() < 100 and one["attention_mask"].all()
    floats = next(random_samples(files.load(small()[0]), {}, 1, 0))["x"]
    assert floats.min() < 0 < floats.max()
    assert "inputs are random" in cli("run", saved(small()[0]), "--candidate", "ort").text


@pytest.mark.parametrize("target", ["model.onnx", "a.npz", "./model.onnx"])
@pytest.mark.parametrize("flag", ["--json", "--html"])
def test_a_report_never_replaces_the_users_files(cli, flag, target):
    model, feeds = small()
    np.savez("a.npz", **feeds)
    before = saved(model).read_bytes(), Path("a.npz").read_bytes()
    assert cli("run", "model.onnx", "--inputs", "a.npz", flag, target, report=False).code == 2
    assert (Path("model.onnx").read_bytes(), Path("a.npz").read_bytes()) == before
