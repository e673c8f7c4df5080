"""Safetensors, raw data, tables and images, and saved outputs without a name."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save

from layerdiff import InputError
from layerdiff.backends.recording.files import SavedOutputs
from layerdiff.core.vocabulary import Role
from layerdiff.data.outputs import read_outputs
from layerdiff.data.scratch import Scratch
from layerdiff.data.spec import Spec
from layerdiff.graph.files import load
from tests.data.test_inputs import IDS, ONE, TWO, X, packed, read, written
from tests.support import small

RAW, NPY, NARROW = X.tobytes(), packed(np.save, X), np.int32(IDS).tobytes()
BOTH = [*ONE, Spec("i:0", IDS.dtype, (1, None))]
FLAT = [Spec("x", X.dtype, ("N", 2))]


@pytest.mark.parametrize(
    "files",
    [
        {"a.bin": RAW},
        {"a.bin": NPY},
        {"d/a.raw": RAW, "d/labels.csv": "1"},
        {"d/a.safetensors": save({"x": X})},
        {"d/a.npy": NPY, "d/w/a.bin": RAW, "d/a.png": "1", "d/w.safetensors": "1"},
    ],
)
def test_one_input(files):
    np.testing.assert_equal(read(written(files), ONE), [{"x": X}])


def test_raw_files_by_name():
    written({"d/0-x.bin": RAW, "d/1-i_0.bin": IDS.tobytes(), "d/1-i_0.int32.bin": NARROW})
    for source in ("d", "x:d/0-x.bin,'i:0':d/1-i_0.int32.bin"):
        np.testing.assert_equal(read(source, BOTH), [{"x": X, "i:0": IDS}])


@pytest.mark.parametrize(
    "content",
    [
        "1.5,2\n3,-4",
        "Title;;\n\na;b;\n1,5;2;\n;;\n3;-4;\n",
        "a\tb\r\n1.5\t2\r\n3\t-4".encode("utf-16"),
    ],
)
def test_a_table(content):
    np.testing.assert_equal(read(written({"a.csv": content}), FLAT), [{"x": [[1.5, 2]]}, {"x": [[3, -4]]}])
    np.testing.assert_equal(read("a.csv", [Spec("x", X.dtype, (2, 2))]), [{"x": [[1.5, 2], [3, -4]]}])


@pytest.mark.parametrize(
    ("files", "specs", "cause"),
    [
        ({"a.safetensors": save({"x": X})[:-1]}, ONE, "cut off"),
        ({"a.bin": RAW * 2}, ONE, "192 bytes.* takes 96"),
        ({"a.bin": RAW}, TWO[1:], "does not tell"),
        ({"a.bin": NARROW * 2}, BOTH[1:], "another type"),
        ({"d/x.bin": RAW, "d/y.bin": RAW}, ONE, "not named after"),
        ({"a.csv": "0,1.5,2"}, FLAT, "index or label"),
        ({"a.csv": "x,label\n1.5,2"}, FLAT, "index or a label"),
        ({"a.csv": "0,1\n1.5,2"}, FLAT, "pandas"),
        ({"a.csv": "1.234;2"}, FLAT, "thousands"),
        ({"a.csv": "N/A,2\n3,4"}, FLAT, "line 1, column 1"),
        ({"a.csv": "a,b\n,2"}, FLAT, "column 1 is empty"),
        ({"a.csv": "1,2"}, ONE, "NxF"),
        ({"a.png": "1"}, FLAT, "No input is shaped"),
    ],
)
def test_a_near_miss_is_refused(files, specs, cause):
    with pytest.raises(InputError, match=cause):
        read(written(files), specs)


@pytest.mark.parametrize(
    ("dtype", "shape", "first"), [("f4", ("N", 3, 4, 6), [1, 1, 1]), ("u1", (2, 4, 6, 3), [255, 0, 0])]
)
def test_the_loader_for_images_runs(dtype, shape, first):
    written({"it's/labels.csv": "1", "it's/cat/a.png": ""})
    pytest.importorskip("PIL.Image").new("RGB", (9, 9), "red").save("it's/cat/a.png")
    specs = [Spec("'\n", np.dtype(dtype), shape), TWO[1]]
    with pytest.raises(InputError, match="CHECK") as caught:
        read("it's", specs)
    [sample] = read(written({"loader.py": str(caught.value).partition("\n\n")[2]}), specs)
    assert sample["'\n"].flat[:3].tolist() == first


def outputs(files, names=("y",)):
    specs = dict.fromkeys([*names, "a/b"], ONE[0])
    return read_outputs(Path(written(files)), Path("store"), lambda: specs, names, "candidate", bool).store.sample(0)


def test_saved_outputs_without_a_name():
    for files in ({"a.npy": NPY}, {"d/a.npy": NPY}, {"a.npz": packed(np.savez, X)}):
        np.testing.assert_equal(outputs(files), {"y": X})
    assert list(outputs({"a_b.npy": NPY})) == ["a/b"]
    with pytest.raises(InputError, match="Name the file"):
        outputs({"a.npy": NPY}, ("y", "z"))


def test_saved_outputs_in_bf16():
    y = X.astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(outputs({"d/a.safetensors": save({"y": y})})["y"], y, strict=True)


def test_chosen_samples_of_saved_outputs():
    model = load(small()[0])
    folder = written({f"d/{i}.npz": packed(np.savez, X + i) for i in range(3)})
    whole = SavedOutputs(Path(folder), model, Scratch(Path()), Role.CANDIDATE, None)
    for side, wanted in ((whole.for_samples([2, 0]), [2, 0]), (whole, [0, 1, 2])):
        store = side.tensors(model, wanted)
        assert [store.get(model.outputs[0], i).min() for i in range(len(store))] == wanted
