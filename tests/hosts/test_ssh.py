"""Through real ssh, to an interpreter that sees none of the test's files."""

import contextlib
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

import onnx
import psutil
import pytest

from benchmarks import loopback, patterns
from benchmarks.graphs import Builder
from layerdiff import BackendError, bisect, compare
from layerdiff.hosts import link as link_module
from tests.backends.test_own import WRONG_TANH
from tests.support import changed, findings, interpreter, live, process, saved, small, wide, with_pattern

CODE = 1.5e6  # bytes: layerdiff's and Polygraphy's, zipped, and ssh's own


@pytest.fixture(scope="module")
def ssh():
    if not loopback.is_possible():
        pytest.skip("needs sshd, and mount namespaces")
    with loopback.sshd() as server:
        yield server


@pytest.fixture
def far(ssh, tmp_path, monkeypatch):
    """The command. Whatever the test does, it must leave nothing there."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    yield ssh.command(sys.executable, tmp_path)
    wait_until(lambda: not any(ssh.far_files.iterdir()) and not processes_behind(ssh))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def processes_behind(ssh):
    found = []
    for each in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if each.environ().get("TMPDIR", "").startswith(str(ssh.far_files)):
                found.append(each)
    return found


def essence(report):
    layers = [(row["node"], row["own_error"], row["rel_l2"]) for row in report["layers"]]
    return report["verdict"], report["findings"], report["outputs"], report["steps"], report["builds"], layers


@pytest.mark.parametrize("command", ["run", "bisect"])
@pytest.mark.parametrize("case", ["hidden", "changed"])
def test_the_findings_are_the_local_ones(cli, far, command, case):
    arguments = live("ort-hidden-matvec")
    if case == "changed":
        model, _ = wide()
        arguments = [saved(model), "--candidate-model", saved(changed(model, "act", "Softsign"), "other.onnx")]
    words = [command, *arguments, "--candidate", "ort"]
    here, there = cli(*words), cli(*words, "--candidate-python", far)
    assert essence(there.report) == essence(here.report) and (there.findings or case == "hidden")
    assert there.report["candidate"]["interpreter"] and not here.report["candidate"]["interpreter"]


def test_a_reproducer_is_verified_there(ssh, far, tmp_path):
    old = ssh.command(shlex.split(interpreter("ort-1.19"))[-1], tmp_path)
    report = bisect(with_pattern(patterns.zero_pad), candidate="ort", candidate_python=old, repro="repro")
    assert report.findings[0].passes == ["Pad_Fusion"] and report.reproducer.verified


def in_constants(model):
    """As some exporters write weights."""
    constants = [onnx.helper.make_node("Constant", [], [each.name], value=each) for each in model.graph.initializer]
    nodes = [*constants, *model.graph.node]
    return onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "g", model.graph.input, model.graph.output),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )


@pytest.mark.parametrize("form", ["initializers", "constants", "both sides", "own runtime"])
def test_weights_cross_once(ssh, far, form):
    model, feeds = wide(1024)
    sides = {"candidate": "ort", "candidate_python": far}
    if form == "both sides":
        sides["reference_python"] = far
    if form == "own runtime":
        Path("mine.py").write_text(WRONG_TANH)
        sides["candidate"] = "mine.py:load"
    report = bisect(in_constants(model) if form == "constants" else model, feeds, **sides)
    assert findings(report) == ([("fault", ["act"])] if form == "own runtime" else []) and report.builds >= 2
    assert model.ByteSize() < ssh.traffic()[0] < model.ByteSize() + CODE


def test_fix_sends_each_weight_once_in_each_format(cli, ssh, far):
    b = Builder()
    x = b.input("x", [4, 512])
    for layer in range(6):
        x = b("MatMul", x, b.normal(512, 512, scale=512**-0.5))
        x = b("Sqrt", b("Pow", b("Mul", x, 300.0), 2.0)) if layer == 3 else x
    model = b.model(b("Mul", x, 1e-3))
    words = ["fix", saved(model), "--precision", "fp16", "--max-error", 7e-4, "--candidate", "emulate"]
    here, there = cli(*words, "-o", "here.onnx"), cli(*words, "-o", "there.onnx", "--candidate-python", far)
    assert there.code == 0 and there.report["kept"] == here.report["kept"] and there.report["builds"] > 10
    assert ssh.traffic()[0] < 1.5 * model.ByteSize() + CODE


def test_a_pytorch_reference_there(far):
    torch = pytest.importorskip("torch")
    source = "import torch\ndef build():\n    torch.manual_seed(0)\n    return torch.nn.Sequential({}).eval()\n"
    Path("net.py").write_text(source.format("torch.nn.Linear(8, 8), torch.nn.Tanh()"))
    scope = {}
    exec(Path("net.py").read_text(), scope)
    torch.onnx.export(scope["build"](), (torch.ones(2, 8),), "net.onnx", input_names=["x"], dynamo=False)
    model = changed(onnx.load("net.onnx"), "/1/Tanh", "Softsign")
    here, there = (compare(model, candidate="ort", reference="net.py:build", reference_python=x) for x in (None, far))
    assert findings(there) == findings(here) == [("export", ["/1/Tanh"])] and there.pairing == here.pairing


def test_a_crash_there_is_the_runtimes_and_not_the_links(far):
    Path("mine.py").write_text("import os\ndef load(path):\n    os.abort()\n")
    with pytest.raises(BackendError, match="SIGABRT"):
        compare(*small(), candidate="mine.py:load", candidate_python=far)


def test_a_hang_there_ends_at_the_timeout(cli, far):
    Path("mine.py").write_text("import time\ndef load(path):\n    time.sleep(1000)\n")
    result = cli("run", saved(small()[0]), "--candidate", "mine.py:load", "--candidate-python", far, "--timeout", 3)
    assert result.code == 3 and "--timeout" in result.err


@pytest.mark.parametrize(
    ("victim", "number", "code", "words"),
    [
        ("ssh", signal.SIGKILL, 3, "was lost"),
        ("server", signal.SIGKILL, 3, "was lost"),
        ("layerdiff", signal.SIGINT, 130, "Interrupted"),
        ("layerdiff", signal.SIGKILL, -9, ""),
    ],
)
def test_a_link_that_ends_midway_leaves_nothing(ssh, far, victim, number, code, words):
    Path("mine.py").write_text(
        "import pathlib, time\ndef load(path):\n    pathlib.Path(path + '.loaded').touch()\n    time.sleep(1000)\n"
    )
    with process("run", saved(small()[0]), "--candidate", "mine.py:load", "--candidate-python", far) as running:
        wait_until(lambda: any(ssh.far_files.rglob("*.loaded")))
        near = psutil.Process(running.pid)
        victims = {
            "layerdiff": [near],
            "ssh": [each for each in near.children() if each.name() == "ssh"],
            "server": [each for each in processes_behind(ssh) if each.cmdline()[-1:] == ["-i"]],
        }
        victims[victim][0].send_signal(number)
        printed = running.communicate(timeout=60)[0]
    assert (running.returncode, words in printed, "Traceback" in printed) == (code, True, False)


def test_a_lost_link_is_not_taken_for_a_tensor_that_cannot_be_marked(cli, far):
    """Each build of a bisection but the first kills the far end."""
    Path("mine.py").write_text(
        WRONG_TANH + "import os, signal\nbuilds = []\ndef dying(path):\n"
        "    builds.append(path)\n    if len(builds) > 1:\n        os.kill(os.getppid(), signal.SIGTERM)\n"
        "    return load(path)\n"
    )
    result = cli("bisect", saved(small()[0]), "--candidate", "mine.py:dying", "--candidate-python", far)
    assert (result.code, result.report) == (3, None) and "was lost" in result.err


def test_a_link_that_goes_quiet(ssh, far, monkeypatch):
    monkeypatch.setattr(link_module, "SILENCE", 8.0)
    Path("mine.py").write_text("import os, signal\ndef load(path):\n    os.kill(os.getppid(), signal.SIGSTOP)\n")
    with pytest.raises(BackendError, match="has been silent"):
        compare(*small(), candidate="mine.py:load", candidate_python=far)
    for each in processes_behind(ssh):
        with contextlib.suppress(psutil.Error):
            each.resume()


def test_a_slow_build_is_no_silence(far, monkeypatch):
    monkeypatch.setattr(link_module, "SILENCE", 8.0)
    Path("mine.py").write_text(
        WRONG_TANH + "import time\npause = [10]\ndef slow(path):\n"
        "    time.sleep(pause.pop() if pause else 0)\n    return load(path)\n"
    )
    assert findings(compare(*small(), candidate="mine.py:slow", candidate_python=far)) == [("fault", ["act"])]


@pytest.mark.parametrize(("room", "words"), [("100k", "no temporary folder with room"), ("12m", "The disk is full")])
@pytest.mark.parametrize("large", ["weights", "results"])
def test_a_full_disk_there(cli, ssh, far, tmp_path, room, words, large):
    b = Builder()
    model = wide(2048)[0] if large == "weights" else b.model(b("Exp", b("Expand", b.input("x", [1]), [2048, 2048])))
    python = ssh.command(sys.executable, tmp_path, room)
    result = cli("run", saved(model), "--candidate", "ort", "--candidate-python", python)
    assert result.code == 3 and words in result.err and "TMPDIR" in result.err


@pytest.mark.parametrize("stranger", ["user", "host"])
def test_a_login_that_would_ask(cli, ssh, stranger):
    words = ssh.ssh(key="stranger") if stranger == "user" else ssh.ssh("-oUserKnownHostsFile=/dev/null")
    result = cli("run", saved(small()[0]), "--candidate", "ort", "--candidate-python", shlex.join([*words, "python3"]))
    assert result.code == 3 and "cannot log in by itself" in result.err and "ssh-copy-id" in result.err


def test_a_terminal_is_refused(cli, ssh):
    python = shlex.join([*ssh.ssh("-tt"), sys.executable])
    result = cli("run", saved(small()[0]), "--candidate", "ort", "--candidate-python", python)
    assert result.code == 3 and "Leave out its -t" in result.err
