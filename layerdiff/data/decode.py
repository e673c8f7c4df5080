"""The file formats that hold arrays: JSON in Polygraphy's and in plain form, NumPy's, safetensors and ONNX's.

Polygraphy's own loader is not used: it imports torch and unpickles tensors.
"""

import base64
import binascii
import codecs
import contextlib
import io
import json
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from layerdiff.core.errors import InputError
from layerdiff.core.text import size
from layerdiff.data.dtypes import dtype_named
from layerdiff.data.files import head
from layerdiff.numerics.formats import Array

MAX_JSON_BYTES = 4 << 30
MAX_ARCHIVE_BYTES = 64 << 30
MAX_NESTING = 32
_DAMAGE = (ValueError, EOFError, OSError, MemoryError, SyntaxError, TypeError, RuntimeError, OverflowError)
_DAMAGED_ARCHIVE = (*_DAMAGE, zipfile.BadZipFile, zlib.error, tokenize.TokenError)
_BOMS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
# From 10.4 on, trtexec says the shape that depends on the data in a sentence, before that output's values.
_FINAL_SHAPE = re.compile(
    r'"dimensions"\s*:\s*"[^"]*"\s*,\s*"values"\s*:\s*\[\s*'
    r"Final shape is ([-\dx, ()]*?) ?reported by the output allocator\."
)
_C_NUMBERS = re.compile(r"(?<=[\s,\[])(-?inf|-?nan(?:\(ind\))?)(?=[\s,\]])")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_SAFETENSORS_TYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_SAFETENSORS_TYPES |= {"C64": "complex64", "F16": "float16", "F32": "float32", "F64": "float64"}
_SAFETENSORS_TYPES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
_NO_PICKLE = "Loading one can run code, so layerdiff never does. Save the arrays with numpy.savez."


def kind(path: Path) -> str:
    """`npy`, `npz`, `safetensors`, `pb` or `json`, by content where the content tells."""
    start, suffix = head(path), path.suffix.lower()
    if suffix == ".safetensors" and start[8:9] == b"{":  # the length before it can look like any other start
        return "safetensors"
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start.startswith(b"PK"):
        return "npz"
    if _PICKLE.match(start) or suffix in (".pkl", ".pickle"):
        raise InputError(f"{path} is a pickle. {_NO_PICKLE}")
    return suffix[1:] if suffix in (".pb", ".npy", ".npz", ".safetensors") else "json"


def has_own_format(path: Path) -> bool:
    """Whether a file is for `kind`, whatever its name. Raw data can start with any bytes, so those do not tell."""
    start = head(path)
    if start.startswith(b"PK"):
        return zipfile.is_zipfile(path)
    if _PICKLE.match(start):
        return path.read_bytes().endswith(b".")
    if start.decode(json.detect_encoding(start), "ignore").lstrip().startswith(("[", "{")):
        with contextlib.suppress(InputError):
            return bool(list(json_documents(path)))
    return start.startswith(b"\x93NUMPY")


def text_of(path: Path) -> str:
    start = head(path)
    if (nbytes := path.stat().st_size) > MAX_JSON_BYTES:
        raise InputError(f"{path} is {size(nbytes)}; the limit for JSON is {size(MAX_JSON_BYTES)}. Use .npz files.")
    encoding = next((name for mark, name in _BOMS if start.startswith(mark)), json.detect_encoding(start))
    try:
        return path.read_bytes().decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not JSON: byte {error.start} is not {encoding.upper()} text. Give JSON, .npz, .npy or .pb."
        ) from None


def json_documents(path: Path, strict: bool = True) -> Iterator[Any]:
    """Each top-level value of a JSON or JSON Lines file, with Polygraphy's arrays decoded.

    Without `strict`, a key may repeat and a string may hold control characters, as in what TensorRT writes.
    """

    def build(pairs: list[tuple[str, Any]]) -> Any:
        entries = dict(pairs)
        if strict and len(entries) != len(pairs):
            keys = [key for key, _ in pairs]
            raise InputError(f'{path} has the key "{max(keys, key=keys.count)}" twice in one object. Keep one.')
        return _revive(entries, path)

    text = text_of(path)
    if '"dimensions"' in text[:4096]:  # trtexec prints these as C does
        text = _FINAL_SHAPE.sub(r'"dimensions" : "\1", "values" : [', text)
        text = _C_NUMBERS.sub(lambda m: m[0].replace("inf", "Infinity") if "inf" in m[0] else "NaN", text)
    decoder = json.JSONDecoder(object_pairs_hook=build, strict=strict)
    position = _skip_space(text, 0)
    if position == len(text):
        raise InputError(f"{path} is empty. Write or copy it again.")
    while position < len(text):
        try:
            document, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            if "Unterminated" in error.msg or (not re.search(r"[\]}]", text[error.pos :]) and error.pos):
                raise InputError(f"{path} is cut off at line {error.lineno}. Write or copy it again.") from None
            raise InputError(
                f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
                "Mend it there, or give .npz, .npy or .pb."
            ) from None
        except RecursionError:
            raise _too_deep(str(path)) from None
        except ValueError:
            raise InputError(f"{path} holds a number too long to read. Mend it.") from None
        yield document
        position = _skip_space(text, position)


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _too_deep(where: str) -> InputError:
    return InputError(f"{where} nests lists deeper than the limit of {MAX_NESTING}. Give each tensor in its own shape.")


def _revive(entries: dict[str, Any], path: Path) -> Any:
    marker = entries.pop("polygraphy_class", None)
    for key in [key for key in entries if key.startswith("__polygraphy_encoded_")]:
        del entries[key]
        marker = key.removeprefix("__polygraphy_encoded_")
    if marker == "Tensor":
        raise InputError(f"{path} holds a torch tensor, which is a pickle. {_NO_PICKLE}")
    if marker in ("LazyArray", "LazyNumpyArray") and "values" in entries:
        return entries["values"]
    if marker != "ndarray":
        return entries
    payload = entries.get("array")
    if isinstance(payload, str):
        try:
            data = base64.b64decode(payload, validate=True)
        except (binascii.Error, ValueError):
            data = payload.encode("latin-1", errors="replace")
        for _, array in _arrays(io.BytesIO(data), path):
            return array
    raise InputError(f"{path} holds a Polygraphy array without its data. Save it again.")


def numpy_arrays(path: Path) -> Iterator[tuple[str | None, Array]]:
    """The arrays of an .npz file by name, or the one of an .npy file."""
    with open(path, "rb") as file:
        yield from _arrays(file, path)


def _arrays(file: Any, path: Path) -> Iterator[tuple[str | None, Array]]:
    try:
        archived = file.read(2) == b"PK"
        file.seek(0)
        if not archived:
            yield None, np.lib.format.read_array(file, allow_pickle=False)
            return
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if any(member.filename.endswith(".pkl") for member in members):
                raise InputError(f"{path} is a torch file, which is a pickle. {_NO_PICKLE}")
            if sum(member.file_size for member in members) > MAX_ARCHIVE_BYTES:
                raise InputError(f"{path} unpacks to more than the limit of {size(MAX_ARCHIVE_BYTES)}. Split it.")
            for member in members:
                with archive.open(member) as stream:
                    yield member.filename.removesuffix(".npy"), np.lib.format.read_array(stream, allow_pickle=False)
    except _DAMAGED_ARCHIVE as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{path} holds Python objects, which are stored as a pickle. {_NO_PICKLE}") from None
        raise InputError(f"{path} holds a damaged or cut-off NumPy array ({error}). Write or copy it again.") from None


def safetensors_arrays(path: Path) -> dict[str, Array]:
    import safetensors  # its NumPy reader has no BF16

    try:
        tensors = dict(safetensors.deserialize(path.read_bytes()))
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is cut off or is no safetensors file ({error}). Write or copy it again.") from None
    arrays = {}
    for name, tensor in sorted(tensors.items()):
        if tensor["dtype"] not in _SAFETENSORS_TYPES:
            raise InputError(f'"{name}" in {path} has the type {tensor["dtype"]}. Save it as float32.')
        dtype = dtype_named(_SAFETENSORS_TYPES[tensor["dtype"]])
        arrays[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    return arrays


def onnx_tensor(path: Path) -> tuple[str, Array]:
    import onnx
    from google.protobuf.message import DecodeError

    head(path)
    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if tensor.data_location == tensor.EXTERNAL:
            raise ValueError("its data is in another file")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (DecodeError, KeyError, AssertionError, *_DAMAGE) as error:
        raise InputError(f"{path} is cut off or is no ONNX tensor ({error}). Write or copy it again.") from None


def is_array(value: Any) -> bool:
    """NumPy's, or another library's."""
    marks = ("__array__", "__array_interface__", "numpy")
    return isinstance(value, memoryview | bytearray) or any(hasattr(value, mark) for mark in marks)


def from_lists(value: Any, where: str) -> Array:
    """An array from an array, a tensor of another library, or nested lists."""
    inner, depth = value, 0
    while isinstance(inner, list | tuple) and inner:
        inner, depth = inner[0], depth + 1
        if depth > MAX_NESTING:
            raise _too_deep(where)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    elif hasattr(value, "numpy") and not hasattr(value, "__array__"):  # Polygraphy's DeviceView, an OrtValue
        value = value.numpy()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        raise InputError(f"{where} has rows of different lengths. Pad them to one length.") from None
    if array.dtype.kind == "O":
        odd = next((item for item in array.flat if not isinstance(item, str | int | float)), "")
        if array.size and all(isinstance(item, int | float) for item in array.flat):
            raise InputError(f"{where} holds an integer past 64 bits. Mend it.")
        if not isinstance(odd, str):
            found = "null" if odd is None else f"a {type(odd).__name__}"
            raise InputError(f"{where} holds {found} where a number belongs. Give nested lists of numbers; NaN is one.")
        return array.astype(str)
    return array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
