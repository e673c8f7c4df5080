"""Runtimes that are missing, refuse, crash or hang, and the processes that they leave."""

import contextlib
import signal
import time

import numpy as np
import psutil
import pytest
from onnx import parser

from benchmarks.graphs import Builder
from layerdiff.core.errors import RunFailure
from layerdiff.hosts.worker import Worker
from tests.support import process, saved, small

ENDLESS = """<ir_version: 10, opset_import: ["": 20]> g (float[4] x) => (float[4] y) <int64 n = {1000000000000}> {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[4] s) => (bool d, float[4] r) {
        d = Identity(c) r = Cos(s) }> }"""
CRASHING = """import os
from layerdiff.hosts.worker import announce
def run(samples):
    for sample in samples:
        announce(sample)
        print(end=".")
    os.abort()
"""


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", ["trt", "ort:cuda", "ort:tensorrt"])
def test_a_named_backend_never_falls_back(cli, name):
    result = cli("run", saved(small()[0]), "--candidate", name)
    assert (result.code, result.report) == (3, None) and ("doctor" in result.err or "pip install" in result.err)


@pytest.mark.no_gpu
@pytest.mark.parametrize(("flags", "backend"), [([], "ort"), (["--precision", "fp16"], "emulate")])
def test_the_default_candidate_says_why(cli, flags, backend):
    result = cli("run", saved(small()[0]), *flags)
    assert result.report["candidate"]["backend"] == backend and "so the candidate is" in result.text


def test_a_refusal_quotes_the_runtime(cli):
    b = Builder()
    result = cli("run", saved(b.model(b("Mystery", b.input("x", [2]), domain="vendor"))), "--candidate", "ort")
    assert result.code == 3 and "Mystery" in result.err and "last words" in result.err


def test_a_hang_ends_at_the_timeout(cli):
    result = cli("run", saved(parser.parse_model(ENDLESS)), "--candidate", "ort", "--timeout", 1)
    assert result.code == 3 and "--timeout" in result.err


def test_a_crashed_worker_is_reported_and_replaced():
    with contextlib.closing(Worker("os", "The runtime", 30)) as worker:
        first = worker.call("getpid")
        with pytest.raises(RunFailure, match="SIGABRT"):
            worker.call("abort")
        assert worker.call("getpid") != first


@pytest.mark.parametrize(("announced", "sample"), [([0, 1, 2], 2), ([0, 1, 2, None], None), ([], None)])
def test_a_crash_is_placed_at_the_sample_that_was_running(tmp_path, monkeypatch, announced, sample):
    (tmp_path / "crashing.py").write_text(CRASHING)
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.closing(Worker("crashing", "The runtime", 30)) as worker, pytest.raises(RunFailure) as caught:
        worker.call("run", samples=announced)
    assert (caught.value.sample, caught.value.words) == (sample, "." * len(announced))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_command(number):
    np.savez("x.npz", x=np.zeros(4))
    with process("run", saved(parser.parse_model(ENDLESS)), "--inputs", "x.npz", "--candidate", "ort") as running:
        while len(workers := psutil.Process(running.pid).children()) < 2:
            assert running.poll() is None
            time.sleep(0.05)
        time.sleep(1)
        running.send_signal(number)
        assert "Traceback" not in running.communicate(timeout=60)[0]
    _, left = psutil.wait_procs(workers, 5)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)


def test_doctor_names_what_works_and_mends_the_rest(cli):
    result = cli("doctor", "--capability", "5.3")
    components = {each["name"]: each for each in result.report["components"]}
    assert (
        result.code == 0
        and components["ort"]["ok"]
        and (components["trt"]["ok"] or "GPU" in components["trt"]["state"])
    )
    assert result.report["fast_precisions"] == ["fp16"] and "no fast" in result.text
