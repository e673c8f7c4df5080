"""Running scripts one after the other, each in a new interpreter that finds what this one does."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Mapping, Sequence


class StepRunner:
    """Another thread may `kill` the script that is running."""

    _process: subprocess.Popen[bytes] | None = None

    def run(
        self, steps: Sequence[Sequence[str]], folder: Path, timeout: float, environment: Mapping[str, str]
    ) -> tuple[int, str] | None:
        """The exit code and the output of the first that fails, or else of the last. None if one takes too long."""
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **environment}
        result = None
        for arguments in steps:
            self._process = process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=folder,
                env=variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            try:
                printed, _ = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                return None
            finally:
                self.kill()
            result = process.returncode, printed.decode(errors="replace")
            if process.returncode:
                break
        return result

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
