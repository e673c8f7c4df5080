"""Initializers, inside a model or in files beside it."""

import math
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from layerdiff.data.store import read_array
from layerdiff.numerics.formats import Array

SMALL = 1024  # elements; shape inference has to read such tensors, so they stay in the graph
_PAGE = 4096
_CONSTANTS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def nbytes(tensor: TensorProto) -> int:
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    packed = next((bits for bits in (2, 4, 6) if f"t{bits}" in dtype.name[:6] and "64" not in dtype.name), None)
    return math.ceil(math.prod(tensor.dims) * (packed or 8 * dtype.itemsize) / 8)


def whereabouts(tensor: TensorProto) -> tuple[str, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return entries.get("location", ""), int(entries.get("offset", 0))


def point(tensor: TensorProto, location: str, offset: int) -> None:
    tensor.ClearField("raw_data")
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", nbytes(tensor))):
        tensor.external_data.add(key=key, value=str(value))


def raw(tensor: TensorProto, folder: Path) -> Array:
    location, offset = whereabouts(tensor)
    return read_array(folder / location, offset, np.dtype(np.uint8), [nbytes(tensor)])


def read(tensor: TensorProto, folder: Path) -> Array:
    if not is_external(tensor):
        return numpy_helper.to_array(tensor)
    data, dtype = raw(tensor, folder), helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if data.size == math.prod(tensor.dims) * dtype.itemsize:
        return data.view(dtype).reshape(tensor.dims)
    return numpy_helper.to_array(TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()))


def take_in(tensor: TensorProto, folder: Path) -> None:
    tensor.raw_data = raw(tensor, folder).tobytes()
    del tensor.external_data[:]
    tensor.ClearField("data_location")


def align(file: BinaryIO) -> int:
    """Pad a file to where the next tensor can be mapped from, and return that offset."""
    file.write(bytes(-file.tell() % _PAGE))
    return file.tell()


def put_out(tensor: TensorProto, folder: Path, file: BinaryIO, location: str) -> None:
    """Move a large tensor's data, from the graph or from under `folder`, to the end of `file`."""
    if is_external(tensor) or (tensor.HasField("raw_data") and math.prod(tensor.dims) > SMALL):
        offset = align(file)
        file.write(raw(tensor, folder).data if is_external(tensor) else tensor.raw_data)
        point(tensor, location, offset)


def of_constant(node: onnx.NodeProto) -> TensorProto | None:
    for attribute in node.attribute:
        if attribute.name == "value":
            return attribute.t
        if attribute.name in _CONSTANTS:
            return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), _CONSTANTS[attribute.name]))
    return None
