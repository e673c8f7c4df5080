"""Parsing an ONNX file without its large weights ever being in memory.

Protobuf can only parse a message whole, which would hold each weight three times over. So the file's wire format is
walked down to the initializers' raw data, and that goes straight to another file.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from layerdiff.graph import weights

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in onnx.proto
_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_LARGE = 8 * weights.SMALL  # bytes
_BLOCK = 1 << 20


def _varint(data: mmap.mmap | bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError("a number does not end")


def _fields(data: mmap.mmap | bytes, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """For each field: its number if it has a length, else 0; where it starts, where its content does, and its end."""
    while at < end:
        tag, content = _varint(data, at)
        if tag & 7 in _FIXED_WIDTHS:
            stop = content + _FIXED_WIDTHS[tag & 7]
        else:
            length, stop = _varint(data, content)
            content, stop = stop, stop + length if tag & 7 == _LENGTH_DELIMITED else stop
        if stop > end or tag & 7 not in (0, _LENGTH_DELIMITED, *_FIXED_WIDTHS):
            raise DecodeError("a field is cut off")
        yield tag >> 3 if tag & 7 == _LENGTH_DELIMITED else 0, at, content, stop
        at = stop


def large_parts(data: bytes) -> list[tuple[int, int]]:
    """The offset and size of each node or initializer of a serialized model that holds a large weight."""
    graphs = [(content, stop) for number, _, content, stop in _fields(data, 0, len(data)) if number == _GRAPH]
    parts = ((at, stop - at) for graph in graphs for _, at, _, stop in _fields(data, *graph))
    return [part for part in parts if part[1] > _LARGE]


def parse(path: Path, target: BinaryIO, location: str) -> onnx.ModelProto:
    """The model, with those weights at the end of `target`, which it knows as `location`. Raises DecodeError."""
    proto = onnx.ModelProto()

    def initializer(start: int, end: int) -> None:
        tensor, raw = proto.graph.initializer.add(), None
        for number, at, content, stop in _fields(data, start, end):
            if number == _RAW_DATA:
                raw = content, stop
            else:
                tensor.MergeFromString(data[at:stop])
        if (
            raw
            and tensor.data_type in onnx.helper.get_all_tensor_dtypes()
            and weights.nbytes(tensor) == raw[1] - raw[0]
        ):
            weights.point(tensor, location, weights.align(target))
            file.seek(raw[0])
            for at in range(*raw, _BLOCK):
                target.write(file.read(min(_BLOCK, raw[1] - at)))
        elif raw:
            tensor.raw_data = data[raw[0] : raw[1]]

    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for number, at, content, stop in _fields(data, 0, len(data)):
            if number != _GRAPH:
                proto.MergeFromString(data[at:stop])
                continue
            for inner, start, inside, end in _fields(data, content, stop):
                if inner == _INITIALIZER and end - inside > _LARGE:
                    initializer(inside, end)
                else:
                    proto.graph.MergeFromString(data[start:end])
    return proto
