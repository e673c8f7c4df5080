"""Loader scripts, and iterables in Python."""

import itertools
from collections import deque

import numpy as np
import pytest

import layerdiff.wording.loaders  # noqa: F401
from layerdiff import InputError
from layerdiff.data import loaders
from layerdiff.data.inputs import files_of, read_samples
from layerdiff.data.spec import Spec
from layerdiff.wording.say import say
from tests.data.test_inputs import IDS, ONE, TWO, X, read, written
from tests.support import polygraphy, saved, small

ROWS = [Spec("x", X.dtype, ("batch", 16))]
GENERATOR = """import argparse, numpy as np, sizes
argparse.ArgumentParser().parse_known_args()
def load_data():
    import step
    print("loading")
    x = np.zeros((2, sizes.WIDTH))
    for _ in range(3):
        x += step.STEP
        yield {"input": x}
if __name__ == "__main__":
    raise SystemExit
"""
OBJECT = "from polygraphy.comparator import DataLoader\ndef own(): return DataLoader(seed=3, iterations=2)"


@pytest.mark.parametrize("source", ["d/a.py", "d/b.py:own"])
def test_a_script_gives_what_polygraphy_feeds(source, capsys):
    written({"d/a.py": GENERATOR, "d/b.py": OBJECT, "d/sizes.py": "WIDTH = 16", "d/step.py": "STEP = 0.5"})
    flags = ["--onnxrt", "--data-loader-script", source, "--save-inputs", "fed.json"]
    assert polygraphy("run", saved(small()[0]), *flags, PYTHONPATH="d").returncode == 0
    fed = [next(iter(feed.values())) for _, feed in read_samples("fed.json", ROWS)]
    np.testing.assert_equal([each["x"] for each in read(source, ROWS)], fed)
    assert len(fed) > 1 and not capsys.readouterr().out and files_of(source) == [source[:6]]


def test_torch_workers_and_their_errors():
    torch = pytest.importorskip("torch")
    rows = [{"x": torch.full((16,), float(i)), "label": i} for i in range(4)]
    assert read(torch.utils.data.DataLoader(rows, 2, num_workers=1), ROWS)[1]["x"][:, 0].tolist() == [2, 3]
    assert [len(read([torch.ones(shape)] * 3, ROWS)) for shape in ([16], [1, 16])] == [1, 3]
    with pytest.raises(InputError, match=r"test_loaders.py, line \d+: .* KeyError: 'y'\n.*collate_fn"):
        read(torch.utils.data.DataLoader(rows, num_workers=1, collate_fn=lambda batch: batch[0]["y"]), ROWS)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def load_data():\n    yield 1 / 0", "a.py, line 2: .* sample 1. ZeroDivisionError.*\n    yield 1 / 0$"),
        ("import sys\nsys.exit(3)", "line 2: .* exits with 3"),
        ("def load_data(:", "line 1: .* SyntaxError"),
        ("def load_date(): pass", 'Did you mean "load_date"'),
        ("def load_data(): pass", "gives None"),
    ],
)
def test_a_bad_script(code, message):
    with pytest.raises(InputError, match=message):
        read(written({"a.py": code}))


@pytest.mark.parametrize(
    ("feed", "words"), [({"x": X, "y": "cat"}, '"y"'), ({"z": X}, "fed as"), (X[0], "added"), (X[None], "removed")]
)
def test_an_adjustment_is_told_once(feed, words):
    told = []
    for _, sample in read_samples(lambda: [feed] * 2, ONE, tell=told.append):
        np.testing.assert_equal(sample, {"x": X})
    assert [words in say(each) for each in told] == [True]


@pytest.mark.parametrize(
    ("feed", "specs", "message"),
    [
        ({"x": X, "input_ids": IDS}, TWO, "Names must match"),
        ({"x": X, "masks": 1}, [*ONE, Spec("mask", None, None, True)], "Rename"),
        ((X, IDS), ONE, "Yield a dict"),
        (np.ones((5, 5, 1)), [Spec("x", X.dtype, ("batch", 1, None, None))], "shape 5x5x1"),
        (X[0, 0, 0], [Spec("x", X.dtype, (None, None))], "batch axis"),
    ],
)
def test_nothing_is_guessed(feed, specs, message):
    with pytest.raises(InputError, match=message):
        read(iter([feed]), specs)


def test_a_sequence_of_rows_stays_one_array():
    assert [len(read(deque([np.ones(shape)] * 3), ROWS)) for shape in ([16], [1, 16])] == [1, 3]


@pytest.mark.parametrize("bound", ["ENDLESS_SAMPLES", "ENDLESS_BYTES"])
def test_an_endless_loader(bound, monkeypatch):
    monkeypatch.setattr(loaders, bound, 3)
    endless = (X + i for i in itertools.count())
    assert len(list(read_samples(endless, ONE, 5))) == 5 and next(endless).min() == 5
    assert len(read(lambda: [X] * 5, ONE)) == len(list(read_samples([X] * 5, ONE, 2))) == 5
    with pytest.raises(InputError, match="--samples"):
        read(endless, ONE)
