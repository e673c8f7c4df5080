"""Starting a far interpreter, and what may come back from it."""

import ast
import io
import json
import pickle
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerdiff import BackendError, compare
from layerdiff.core.errors import Absent, Failure, RunFailure
from layerdiff.core.options import Options
from layerdiff.data import dtypes
from layerdiff.data.capture import Capture, Instability, Loop, Step
from layerdiff.data.store import Store
from layerdiff.hosts import machine, values
from layerdiff.hosts.frames import Channel, Garbled
from layerdiff.hosts.opening import open_host
from layerdiff.hosts.receiving import check_store, receive_store
from layerdiff.hosts.shipping import Shipping
from layerdiff.session.opening import open_session
from layerdiff.session.room import batches
from tests.support import ROOT, interpreter, saved, small, wide


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("no-such-python", 3, "cannot be started"),
        (".", 3, "./bin/python"),
        ("sh -c 'echo No route to host >&2'", 3, "No route to host"),
        (f"sh -c 'exec {sys.executable} -i </dev/null'", 3, "needs -i"),
        ("sh -c 'printf \"[sudo] password for me: \" >&2; sleep 100'", 3, "answers no prompts"),
        ("sh -c 'read line; echo layerdiff hello 3 6 0; cat'", 3, "starts Python 3.6"),
        (f"env -u PYTHONPATH {sys.executable} -S", 3, "ONNX Runtime is not installed in `env"),
        ("python 'unclosed", 2, "Quote it"),
        (" ", 2, "is empty"),
    ],
)
def test_a_command_that_does_not_serve(cli, command, code, words):
    result = cli("run", saved(small()[0]), "--candidate", "ort", "--candidate-python", command)
    assert (result.code, result.report) == (code, None) and words in result.err


def test_a_path_is_one_word_and_words_may_come_as_a_list(tmp_path):
    (path := tmp_path / "my env's python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    path.chmod(0o755)
    for command in (path, str(path), ["env", "A=b c", path], f"A=1 {shlex.quote(str(path))}"):
        assert compare(*small(), candidate="ort", candidate_python=command).candidate.interpreter


def test_nothing_is_sent_where_files_are_shared(monkeypatch):
    copied, copy = [], Shipping.copy
    monkeypatch.setattr(Shipping, "copy", lambda *arguments: copied.append(arguments) or copy(*arguments))
    assert compare(*wide(), candidate="ort", candidate_python=sys.executable).verdict == "match" and not copied


def test_a_far_side_without_tensorrt_is_not_emulated():
    with pytest.raises(BackendError, match="an emulation would say nothing"):
        compare(*small(), precision="fp16", candidate_python=interpreter("ort-1.19"))


def test_a_batch_fits_in_the_far_memory():
    model, feeds = wide(4096)
    options = Options(candidate="ort", candidate_python=sys.executable, memory="200G")
    with open_session(model, feeds, options) as session:
        side, tensors = session.candidate, session.model.tensors
        assert 0 < side.traits.memory < side.source.host.machine.memory and len(batches(session, side, tensors)) == 1
        side.source._traits = type(side.traits)(side.traits.side, memory=200 << 20)
        assert len(batches(session, side, tensors)) == 2


@pytest.mark.parametrize(("limit", "free"), [(None, 8 << 30), ("max", 8 << 30), (4 << 30, 3 << 29)])
def test_a_containers_limit_bounds_its_memory(limit, free):
    files = {"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable:   {8 << 20} kB\n"}
    if limit:
        group = {"max": limit, "current": 3 << 30, "stat": f"anon 5\ninactive_file {1 << 29}"}
        files |= {f"sys/fs/cgroup/memory.{name}": f"{value}\n" for name, value in group.items()}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert machine.free_memory(".") == free


def far_modules():
    """Those that ruff holds to Python 3.8."""
    toml = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())
    for pattern in toml["tool"]["ruff"]["per-file-target-version"]:
        start, _, rest = pattern.partition("{")
        choices, _, end = rest.partition("}")
        yield from (path for choice in choices.split(",") for path in ROOT.glob(start + choice + end))


def test_what_runs_far_imports_only_its_like():
    paths = set(far_modules())
    names = {".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths}
    assert {f"layerdiff.backends.{each}.worker" for each in ("ort", "tensorrt", "openvino", "pytorch", "own")} < names
    for path in paths:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("layerdiff"):
                assert node.module in names or all(f"{node.module}.{each.name}" in names for each in node.names), path


def test_it_all_loads_in_python_3_8():
    """Those that import a runtime which is not there are only compiled."""
    polygraphy = Path(pytest.importorskip("polygraphy").__file__).parent
    Path("polygraphy").symlink_to(polygraphy)
    Path("layerdiff").symlink_to(ROOT / "layerdiff")
    code = """import importlib, sys
for path in sys.argv[1:]:
    compile(open(path).read(), path, "exec")
    try:
        importlib.import_module(path[:-3].replace("/", "."))
    except ModuleNotFoundError as error:
        print(error.name)"""
    paths = [str(path.relative_to(ROOT)) for path in far_modules()]
    printed = subprocess.check_output([*shlex.split(interpreter("ort-1.19")), "-B", "-c", code, *paths], text=True)
    assert {name.partition(".")[0] for name in printed.split()} == {"tensorrt", "openvino", "torch"}


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    PLAIN | st.frozensets(st.text()),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


def across(value):
    return values.decode(json.loads(json.dumps(values.encode(value))))


@given(VALUES)
def test_a_value_arrives_as_it_left(value):
    assert across(value) == value


def test_records_and_errors_arrive_as_they_left():
    step = Step("k", "add", "m", None, [], ["w"], {"eps": 1e-5}, Instability.RANDOM)
    capture = Capture({"k": step}, outputs=[("y", "k")], training={"m"}, loops=[Loop("a.py:1", "m", [["k"]])])
    assert across(capture) == capture and across(capture).steps["k"].unstable is Instability.RANDOM
    for error in (RunFailure("no", Failure.HUNG, "words", 3), Absent("problem", "advice")):
        again = values.decode_error(json.loads(json.dumps(values.encode_error(error))))
        assert (type(again), str(again), vars(again)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize("value", [{"other": {"shared": "/etc/passwd"}}, {"Path": "x"}, {"Store": {"folder": "x"}}, {}])
def test_an_answer_can_make_no_other_object(value):
    with pytest.raises((KeyError, TypeError, ValueError)):
        values.decode(value)


@pytest.mark.parametrize("data", [pickle.dumps(["done", 1]), b"Welcome back\n", b"\0\0\0\2[]", b"\0\0\0\1\xff"])
def test_what_is_no_message(data):
    with pytest.raises(Garbled):
        Channel(io.BytesIO(data), io.BytesIO()).receive()


def received(entries, data=bytes(16)):
    index = json.dumps(entries).encode() + b"\n"
    Path("store").mkdir()
    receive_store(Channel(io.BytesIO(index + data), io.BytesIO()), [len(index), len(data)], Path("store"))
    check_store(Path("store"))
    return Store.open(Path("store"))


def test_a_tensors_name_names_no_file():
    assert received({"../../x": [0, "float32", [4]]}).get("../../x").tolist() == [0] * 4
    assert sorted(path.as_posix() for path in Path().rglob("*")) == ["store", "store/0.bin", "store/index.jsonl"]


@pytest.mark.parametrize(
    "entry",
    [[0, "object", [2]], [0, "O,O", [1]], [0, "float32", [5]], [-8, "int8", [1]], [0, "int8", [-1]], ["0.bin"], 7],
)
def test_an_index_that_points_past_its_numbers(entry):
    with pytest.raises(Garbled):
        received({"x": entry})


def test_a_link_in_a_shared_folder_is_not_followed():
    store = received({"x": [0, "uint8", [16]]})
    Path("secret").write_bytes(bytes(16))
    (store.folder / "0.bin").unlink()
    (store.folder / "0.bin").symlink_to(Path("secret").absolute())
    with pytest.raises(Garbled):
        check_store(store.folder)


@given(st.lists(st.floats(width=32), max_size=20) | st.just([1 + 2.0**-8, 1 + 3 * 2.0**-8, 3.4e38]))
def test_bf16_as_bits_converts_as_ml_dtypes_does(numbers):
    x = np.array(numbers, np.float32)
    bits = dtypes.converted(x, dtypes.bits_of("bfloat16"))
    with np.errstate(all="ignore"):
        wanted = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    assert dtypes.name_of(bits.dtype) == "bfloat16" and dtypes.is_foreign(bits.dtype) and not dtypes.is_foreign(x.dtype)
    np.testing.assert_array_equal(dtypes.converted(bits, np.float32), wanted)


def test_a_later_step_finds_what_an_earlier_one_wrote():
    steps = [["-c", "open('made', 'w').write(open('given').read())"], ["-c", "exit(open('made').read())"], ["-V"]]
    Path("given").write_text("it is there")
    with open_host(sys.executable) as host:
        assert host.run_python(steps, Path(), 60, {}) == (1, "it is there\n") and not Path("made").exists()
        assert host.run_python([["-c", "import time; time.sleep(100)"]], Path(), 0.5, {}) is None


def test_a_search_goes_on_after_ctrl_c():
    """`fix` then verifies its best result, on a new link."""
    with open_host(sys.executable) as host:
        worker = host.worker("os", "The runtime", 60)
        first = worker.call("getpid")
        threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                worker.call("system", command="exec sleep 5")
        finally:
            signal.signal(signal.SIGUSR1, before)
        assert worker.call("getpid") != first and not psutil.pid_exists(first)
