"""The folder that one command works in."""

import itertools
import shutil
import tempfile
from pathlib import Path


class Scratch:
    """A temporary folder that hands out unused paths. Closing it removes them all."""

    def __init__(self, parent: Path | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="layerdiff-", dir=parent)).resolve()
        self._numbers = itertools.count()

    def new(self, purpose: str) -> Path:
        """A path in it that nothing uses yet."""
        return self.path / f"{purpose}-{next(self._numbers)}"

    def discard(self, folder: Path) -> None:
        if self.path in folder.parents:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
