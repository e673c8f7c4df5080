"""Getting files to the far end, with no weight sent twice.

A file that the far end can see is left where it lies. Any other is made there from the bytes that are new, and from
stretches of the files that went before.
"""

import hashlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

from layerdiff.core.errors import DiskFull
from layerdiff.core.text import size
from layerdiff.graph import wire
from layerdiff.hosts import machine
from layerdiff.hosts.cargo import Contents, Files
from layerdiff.hosts.frames import blocks_of

_KEPT_FOR = 8  # calls since a parcel was last used. A search changes between a few models, and `fix` makes hundreds.


class Requests(Protocol):
    """Makes a request of `server.Server`, with these bytes after it."""

    def __call__(self, request: str, blocks: Iterable[bytes] = (), /, **arguments: Any) -> Any: ...


class Place(NamedTuple):
    """Where a weight lies in a far file."""

    file: str
    start: int
    size: int


@dataclass
class Parcel:
    """A far folder with copies of some of our files."""

    name: str
    last_used: int
    weights: dict[bytes, Place] = field(default_factory=dict)  # by their hashes


class Shipping:
    """What one link has carried. The far end only does as it is told, so all of the bookkeeping is here."""

    def __init__(self, request: Requests) -> None:
        self._request, self._numbers, self._calls = request, itertools.count(), 0
        self._parcels: dict[object, Parcel] = {}
        self._spared: dict[bytes, Place] = {}  # weights that were saved from parcels which are gone
        self._shared: set[object] = set()
        self._writable: dict[Path, bool] = {}

    def new_name(self) -> str:
        return f"parcel-{next(self._numbers)}"

    def send_files(self, files: Files) -> dict[str, str]:
        """Returns how the far end finds them."""
        contents = files.contents()
        states = [(name, os.stat(files.folder / name)) for name in sorted(contents)]
        key = files.folder, *((name, state.st_size, state.st_mtime_ns) for name, state in states)
        if key in self._shared or (key not in self._parcels and self._is_seen(files.folder, sorted(contents))):
            self._shared.add(key)
            return {"shared": str(files.here().absolute())}
        if key not in self._parcels:
            self._parcels[key] = self.copy(files.folder, contents)
        self._parcels[key].last_used = self._calls
        return {"path": f"{self._parcels[key].name}/{files.name}"}

    def send_model(self, data: bytes) -> dict[str, str]:
        """It serves one call. Some exporters keep their weights in the graph, as Constant nodes."""
        parcel = Parcel(self.new_name(), last_used=-_KEPT_FOR)
        self._write(parcel, "model", io.BytesIO(data), wire.large_parts(data))
        self._parcels[parcel.name] = parcel
        return {"bytes": f"{parcel.name}/model"}

    def copy(self, folder: Path, contents: Contents) -> Parcel:
        parcel = Parcel(self.new_name(), self._calls)
        self._check_room(sum(os.path.getsize(folder / name) for name in contents))
        for name, weights in contents.items():
            with open(folder / name, "rb") as file:
                self._write(parcel, name, file, weights)
        return parcel

    def can_write_in(self, folder: Path) -> bool:
        """Whether the far end sees this folder of ours, and may write there."""
        if folder not in self._writable:
            probe = folder / "probe"
            probe.write_bytes(os.urandom(16))
            try:
                seen = self._is_seen(folder, [probe.name])
            finally:
                probe.unlink()
            self._writable[folder] = (
                seen and self._request("ask", function="can_write", arguments=[str(folder)]) is True
            )
        return self._writable[folder]

    def after_call(self, finished: Sequence[str]) -> None:
        """Remove these far folders, and the parcels that have lain unused. Their weights stay."""
        self._calls += 1
        stale = [key for key, parcel in self._parcels.items() if self._calls - parcel.last_used > _KEPT_FOR]
        gone = [self._parcels.pop(key) for key in stale]
        held = self._held()
        self._spare({digest: at for parcel in gone for digest, at in parcel.weights.items() if digest not in held})
        if names := [*finished, *(parcel.name for parcel in gone)]:
            self._request("remove", names=names)

    def _is_seen(self, folder: Path, names: list[str]) -> bool:
        arguments = str(folder.absolute()), names
        theirs = self._request("ask", function="fingerprint", arguments=arguments)
        return theirs is not None and theirs == machine.fingerprint(*arguments)

    def _check_room(self, needed: int) -> None:
        _, free = self._request("disk")
        if needed > free:
            raise DiskFull(f"{size(needed)} were to be sent")

    def _held(self) -> dict[bytes, Place]:
        return self._spared | {key: at for parcel in self._parcels.values() for key, at in parcel.weights.items()}

    def _write(self, parcel: Parcel, name: str, file: BinaryIO, weights: Sequence[tuple[int, int]]) -> None:
        name, held, end = f"{parcel.name}/{name}", self._held(), file.seek(0, os.SEEK_END)
        sent, copied, done = [], [], 0
        for start, length in sorted(weights):
            if start < done:  # two tensors may share their bytes
                continue
            digest = _hash(blocks_of(file, start, length))
            parcel.weights[digest] = Place(name, start, length)
            if digest in held:
                sent.append((done, start - done))
                copied.append((start, length, held[digest].file, held[digest].start))
            else:
                sent.append((done, start + length - done))
            done = start + length
        sent.append((done, end - done))
        blocks = (block for stretch in sent for block in blocks_of(file, *stretch))
        self._request("write", blocks, name=name, sent=sent, copied=copied)

    def _spare(self, weights: dict[bytes, Place]) -> None:
        if not weights:
            return
        name = f"{self.new_name()}/weights"
        starts = itertools.accumulate((each.size for each in weights.values()), initial=0)
        moved = {key: Place(name, start, at.size) for (key, at), start in zip(weights.items(), starts, strict=False)}
        copied = [(moved[key].start, at.size, at.file, at.start) for key, at in weights.items()]
        self._request("write", name=name, sent=[], copied=copied)
        self._spared |= moved


def _hash(blocks: Iterator[bytes]) -> bytes:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.digest()
