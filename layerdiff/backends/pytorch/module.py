"""A PyTorch module as the reference: from a file, in a worker, or the caller's own, in this process."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from layerdiff.backends.base import Framework, Traits
from layerdiff.backends.loops import LoopWatcher
from layerdiff.core.errors import BackendError, InputError, LayerdiffError, RunFailure
from layerdiff.core.options import Options
from layerdiff.core.report import Side
from layerdiff.core.vocabulary import Precision
from layerdiff.data.capture import Capture, LoopChange
from layerdiff.data.files import head
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.hosts.cargo import Cargo, Files, Results, samples_of
from layerdiff.hosts.host import Calls, Host, unpacked

_WORKER = "layerdiff.backends.pytorch.worker"


def is_pytorch(choice: Any) -> bool:
    if isinstance(choice, str | os.PathLike):
        text = os.fspath(choice)
        return text.endswith((".pt2", ".py")) or text.rpartition(":")[0].endswith(".py")
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(choice, (torch.nn.Module, torch.export.ExportedProgram)))


class PyTorch(Framework, LoopWatcher):
    """`source` is `model.pt2`, `file.py:function`, a module or an exported program. It is left as it was found."""

    def __init__(self, source: Any, options: Options, scratch: Scratch, host: Host) -> None:
        self.source, self.scratch, self.label = source, scratch, type(source).__name__
        self.host = host
        self._worker: Calls | None = None
        if isinstance(source, str | os.PathLike):
            self.source, self.label = _located(os.fspath(source), host), Path(source).name
            if not host.has_module("torch"):
                raise BackendError(
                    f"The reference {source} needs PyTorch, which is not installed{host.where}. Name an interpreter "
                    "that has it with --reference-python, or `pip install torch`."
                )
            self._worker = host.worker(_WORKER, "PyTorch", options.timeout)
        elif host.is_far:
            raise InputError("A module in memory cannot go to another interpreter. Give FILE.py:FUNCTION, or a .pt2.")

    def _call(self, function: str, **arguments: Any) -> Any:
        if self._worker:
            return self._worker.call(function, source=self.source, **arguments)
        try:
            return getattr(importlib.import_module(_WORKER), function)(source=self.source, **unpacked(arguments))
        except LayerdiffError:
            raise
        except Exception as error:
            raise RunFailure(f"PyTorch failed. Its last words:\n  {error}", words=str(error)) from error

    def describe(self) -> Traits:
        facts = self._call("describe")
        title = f"{self.label} in PyTorch {facts['version']} on {facts['device']}"
        side = Side("pytorch", title, facts["version"], facts["device"])
        return Traits(side, frozenset(map(Precision, facts["formats"])), gpu=facts["device"] != "CPU")

    def capture(self, inputs: Store, *, every_value: bool = True) -> tuple[list[Capture], Store]:
        target = self.scratch.new("tensors")
        captures = self._call("capture", inputs=samples_of(inputs), target=Results(target), every_value=every_value)
        return captures, Store.open(target)

    def watch_loops(self, inputs: Store, change: LoopChange | None, *, every_value: bool) -> tuple[Capture, Store]:
        target = self.scratch.new("tensors")
        capture = self._call(
            "watch_loops", inputs=samples_of(inputs), target=Results(target), change=change, every_value=every_value
        )
        if isinstance(capture, str):
            raise RunFailure(f"PyTorch failed. Its last words:\n  {capture}", words=capture)
        return capture, Store.open(target)

    def weights(self, names: Sequence[str]) -> Store:
        target = self.scratch.new("tensors")
        self._call("weights", names=list(names), target=Results(target))
        return Store.open(target)

    def close(self) -> None:
        if self._worker:
            self._worker.close()


def _located(text: str, host: Host) -> tuple[Cargo, str]:
    """The file, and the function in it."""
    if text.endswith(".py"):
        raise InputError(f"--reference {text} names no function. Write {text}:function; it must return the module.")
    file, function = (text, "") if text.endswith(".pt2") else text.rsplit(":", 1)
    found = host.file(file, "reference")
    if isinstance(found, Files):
        head(found.here())
    return found, function
