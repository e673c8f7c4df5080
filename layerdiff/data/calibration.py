"""TensorRT's calibration cache: a header line, then `name: scale`, with the scale's bits in hexadecimal."""

import re
import struct

from layerdiff.core.errors import InputError
from layerdiff.data.decode import text_of
from layerdiff.data.files import existing


def read_scales(source: str) -> dict[str, float]:
    path = existing(source, "calibration cache")
    entries = re.findall(r"^(.+): ([0-9a-fA-F]{1,8})\s*$", text_of(path), re.MULTILINE)
    if not entries:
        raise InputError(f"{path} holds no `name: scale` lines. Give the cache that TensorRT's calibrator wrote.")
    return {name: struct.unpack(">f", bytes.fromhex(bits.zfill(8)))[0] for name, bits in entries}
