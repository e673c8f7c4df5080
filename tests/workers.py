"""ONNX Runtime's workers outlive a test, since to start one takes longer than most comparisons do."""

import sys

import pytest

from layerdiff.backends.ort.runtime import WORKER
from layerdiff.hosts import host
from layerdiff.hosts.host import LocalWorker


class Pool:
    """Real workers, each lent to one runtime at a time. One is reused only where it would be started alike."""

    def __init__(self):
        self.idle, self.all = {}, []

    def lend(self, module, title, timeout, environment):
        if module != WORKER:
            return LocalWorker(module, title, timeout, environment)
        idle = self.idle.setdefault((timeout, *environment.items(), *sys.path), [])
        if not idle:
            self.all.append(LocalWorker(module, title, timeout, environment))
            idle.append(self.all[-1])
        return Lent(idle.pop(), idle)


class Lent:
    def __init__(self, worker, idle):
        self._worker, self._idle = worker, idle

    def __getattr__(self, name):
        return getattr(self._worker, name)

    def close(self):
        if self._idle is not None:
            self._idle.append(self._worker)
        self._idle = None


@pytest.fixture(scope="session")
def pool():
    yield (made := Pool())
    for worker in made.all:
        worker.close()


@pytest.fixture(autouse=True)
def _reused_workers(request, monkeypatch, pool):
    """Not for the tests that are about workers, installations or whole commands."""
    if request.path.parent.name in ("diagnosis", "judge", "session"):
        monkeypatch.setattr(host, "LocalWorker", pool.lend)
