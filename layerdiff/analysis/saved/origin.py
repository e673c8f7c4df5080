"""The arguments that a run was made with, and the state that its files were in."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from layerdiff.backends import select
from layerdiff.core.options import Options
from layerdiff.data.fingerprint import Fingerprint

_PATHS = ("model", "inputs", "candidate", "reference", "candidate_model", "candidate_plain", "calibration_cache")


@dataclass
class Origin:
    arguments: dict[str, Any] | None = None  # None where the Python API was given objects
    files: dict[str, Fingerprint] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, inputs: Any, options: Options, more_files: Iterable[Path]) -> "Origin":
        origin, usual = cls(), vars(Options())
        given = {name: value for name, value in vars(options).items() if value != usual[name]}
        given |= {"model": model, "inputs": inputs, "repro": None, "workaround": None}
        if all(isinstance(given.get(name), str | os.PathLike | None) for name in _PATHS):
            origin.arguments = {name: value for name, value in given.items() if value is not None}
        for source in (model, inputs, *options.files, *more_files):
            if isinstance(source, str | os.PathLike) and not select.is_name(source):
                with contextlib.suppress(OSError):
                    origin.files[os.fspath(source)] = Fingerprint.of(Path(source).expanduser())
        return origin

    def with_paths(self, change: Callable[[str], str]) -> "Origin":
        arguments = self.arguments and {
            name: change(os.fspath(value)) if name in _PATHS and not select.is_name(value) else value
            for name, value in self.arguments.items()
        }
        if arguments and "plugins" in arguments:
            arguments["plugins"] = list(map(change, arguments["plugins"]))
        return dataclasses.replace(
            self, arguments=arguments, files={change(path): each for path, each in self.files.items()}
        )

    def changes(self) -> dict[str, str]:
        return {path: change for path, each in self.files.items() if (change := each.change(Path(path)))}
