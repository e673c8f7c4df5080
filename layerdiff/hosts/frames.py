"""The messages of a link: a length, that much JSON, and then any bytes that the JSON announces."""

from __future__ import annotations

import json
import struct
import threading
import time
from typing import Any, BinaryIO, Iterable, Iterator

BLOCK = 1 << 20
PULSE_EVERY = 2.0  # seconds between the empty messages by which each end shows that it is still there
_LENGTH = struct.Struct("!I")
_LONGEST = 1 << 28  # bytes of JSON; text that strays into the stream reads as a length beyond this


class Garbled(Exception):
    """What arrived is no message."""


class Channel:
    """Both directions of a link, over unbuffered streams. Any thread may send, and one receives."""

    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._sending = threading.Lock()
        self.last_sign = time.monotonic()  # that the other end lives: it sent something, or took a block

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._outgoing.write(rest) :]

    def send(self, message: dict[str, Any], blocks: Iterable[bytes] = ()) -> None:
        text = json.dumps(message).encode()
        with self._sending:
            self.write(_LENGTH.pack(len(text)) + text)
            for block in blocks:
                self.write(block)
                self.last_sign = time.monotonic()

    def pulse(self) -> None:
        self.send({})

    def read_some(self, most: int) -> bytes:
        data = self._incoming.read(most)
        if not data:
            raise EOFError
        self.last_sign = time.monotonic()
        return data

    def blocks(self, size: int) -> Iterator[bytes]:
        """The next so many bytes."""
        while size:
            block = self.read_some(min(size, BLOCK))
            size -= len(block)
            yield block

    def receive(self) -> dict[str, Any]:
        """The next message that is no pulse."""
        while True:
            [size] = _LENGTH.unpack(b"".join(self.blocks(_LENGTH.size)))
            try:
                message = json.loads(b"".join(self.blocks(size))) if size < _LONGEST else None
            except (ValueError, RecursionError):
                raise Garbled from None
            if not isinstance(message, dict):
                raise Garbled
            if message:
                return message


def blocks_of(file: BinaryIO, start: int, size: int) -> Iterator[bytes]:
    """A stretch of a file."""
    file.seek(start)
    while size:
        block = file.read(min(size, BLOCK))
        if not block:
            raise OSError("A file became shorter while it was being sent.")
        size -= len(block)
        yield block
