"""The quantizers of a quantized model, and what each stands for in the float model."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerdiff.core.vocabulary import QuantizerKind
from layerdiff.graph.lower import PACKING, Lowered
from layerdiff.graph.model import Model, Node
from layerdiff.graph.operators import Trait
from layerdiff.numerics import packing
from layerdiff.numerics.formats import Array, is_unquantized_float
from layerdiff.numerics.packing import Stored
from layerdiff.numerics.quantize import Grid

# What the quantizers add to a tensor's name: `_Q4`, `_DQ_Q4` and `_Q4G32` are for weights in blocks.
_SUFFIX = re.compile(r"((_Transposed)?_quantized|(_DQ)?_Q\d(G-?\d+)?|_Bnb4|_QuantizeLinear_(Input|Output))_*$")


def is_quantized(model: Model) -> bool:
    return any(node.has(Trait.QUANTIZED, Trait.PACKED_WEIGHTS) for node in model.nodes)


@dataclass
class Site:
    """One quantizer: the tensor of its codes, the nodes that make and read them, and its float counterpart."""

    codes: str
    quantize: Node | None  # None for weights that are stored as codes
    readers: list[Node] = field(default_factory=list)  # the DQ nodes
    moving: dict[str, Node] = field(default_factory=dict)  # the nodes between
    node: str = ""  # as the user's file names it
    tensor: str = ""  # in the float model, if it has one
    kind: QuantizerKind = QuantizerKind.ACTIVATION
    shape: tuple[int, ...] = ()  # of stored weights, once they are unpacked
    transposed: bool = False  # in their last two axes, against the float model's
    folded: Node | None = None  # a Relu or Clip of the float model that the quantizer's range replaces

    @property
    def dynamic(self) -> bool:
        return self.quantize is not None and self.quantize.op == "DynamicQuantizeLinear"

    def float_weights(self, original: Model) -> Array:
        values = original.value(self.tensor)
        assert values is not None
        values = values.swapaxes(-1, -2) if self.transposed else values
        return values.reshape(self.shape)

    def stored(self, model: Model) -> Stored | None:
        """Of weights that are stored as codes. None if their scales are no constants, or do not fit."""
        reader, codes = self.readers[0], model.value(self.codes)
        assert codes is not None
        if (unpack := _UNPACKING.get(reader.attributes.get(PACKING, ""))) is None:
            grid = grid_of(model, reader, codes.shape)
            return None if grid is None else Stored(codes, grid)
        try:
            return unpack([model.value(name) for name in reader.inputs], reader.attributes)
        except (ValueError, LookupError, AttributeError):
            return None


def _recurrent(operands: Sequence[Any], _: Mapping[str, Any]) -> Stored:
    """DynamicQuantizeLSTM has a scale for each direction, or for each of its columns too."""
    codes, scale, zero = operands
    scale, zero = (each.astype(np.float64).reshape(len(codes), 1, -1) for each in (scale, zero))
    return Stored(codes, Grid(scale, zero, codes.dtype))


_UNPACKING: dict[str, Callable[[Sequence[Any], Mapping[str, Any]], Stored]] = {
    "MatMulNBits": lambda operands, attributes: packing.NBits(operands, attributes).stored(),
    "MatMulBnb4": packing.bnb4,
    "GatherBlockQuantized": packing.gathered,
    "DynamicQuantizeLSTM": _recurrent,
}


def grid_of(model: Model, node: Node, shape: tuple[int, ...]) -> Grid | None:
    """A Q or DQ node's parameters, if they are constants that fit this shape."""
    scale, zero = (model.value(name) for name in node.padded_inputs(3)[1:3])
    dtype = model.specs[node.inputs[0] if node.op == "DequantizeLinear" else node.outputs[0]].dtype
    if scale is None:
        return None
    zero = np.zeros((), dtype or np.uint8) if zero is None else zero
    try:
        grid = Grid.along(
            scale, zero, zero.dtype, shape, node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
        )
        return grid if np.broadcast_shapes(grid.scale.shape, grid.zero.shape, shape) == shape else None
    except (ValueError, IndexError, ZeroDivisionError):
        return None


def find_sites(lowered: Lowered, original: Model) -> tuple[list[Site], list[Site]]:
    """The quantizers whose float values are known, and the stored weights that the float model does not have."""
    model, sites = lowered.model, dict[str, Site]()
    for reader in (node for node in model.nodes if node.op == "DequantizeLinear"):
        codes, moving = reader.inputs[0], []
        while (node := model.producer.get(codes)) and node.has(Trait.CARRIES_CODES):
            moving.append(node)
            codes = node.inputs[0]
        quantize = node if node and node.has(Trait.QUANTIZES) else None
        if quantize or codes in model.initializers or (node and node.op == "Constant"):
            site = sites.setdefault(codes, Site(codes, quantize))
            site.readers.append(reader)
            site.moving |= {node.name: node for node in moving}
    known, unknown = list[Site](), list[Site]()
    for site in sites.values():
        own = (site.quantize or site.readers[0]).name
        site.node = lowered.origin.get(own, own)
        if _place(site, lowered, original):
            known.append(site)
        else:
            unknown.append(site)
    return known, unknown


def _place(site: Site, lowered: Lowered, original: Model) -> bool:
    model = lowered.model
    if site.quantize is None:
        return _place_weights(site, model, original)
    source = site.quantize.inputs[0]
    names = [source, _SUFFIX.sub("", source), _SUFFIX.sub("", site.codes)]
    site.tensor = next((name for name in names if name in original.specs), source)
    site.kind = QuantizerKind.WEIGHT if source in model.static else QuantizerKind.ACTIVATION
    before, here = original.producer.get(site.tensor), model.producer.get(source)
    after = original.consumers.get(site.tensor, [])
    readers = {user.op for reader in site.readers for user in model.consumers.get(reader.outputs[0], ())}
    if before and here and before.has(Trait.CLAMPS) and here.op not in (before.op, "DequantizeLinear"):
        site.folded = before
    elif (
        len(after) == 1
        and after[0].has(Trait.CLAMPS)
        and after[0].op not in readers
        and after[0].outputs[0] not in model.producer
    ):
        site.folded = after[0]
    if site.folded and any(original.value(name) is None for name in site.folded.reads[1:]):
        site.folded = None
    return True


def _place_weights(site: Site, model: Model, original: Model) -> bool:
    codes = model.value(site.codes)
    assert codes is not None
    site.kind = QuantizerKind.BIAS if codes.dtype == np.int32 else QuantizerKind.WEIGHT
    site.shape = _unpacked_shape(site.readers[0], codes)
    names = [_SUFFIX.sub("", site.codes)]
    result = site.readers[0].outputs[0]
    for user in () if site.moving else model.consumers.get(result, ()):
        twin = original.by_name.get(user.name) or original.by_name.get(user.name.removesuffix("_quant"))
        twin = twin or original.producer.get(user.outputs[0])
        if not (twin and twin.op == user.op and result in user.inputs[: len(twin.inputs)]):
            continue
        if all(after.op != "BatchNormalization" for after in original.consumers.get(twin.outputs[0], ())):
            names.append(twin.inputs[user.inputs.index(result)])
    for name in names:
        values = original.value(name)
        if values is None or not is_unquantized_float(values):
            continue
        shape = values.shape  # a quantizer drops axes of 1 in front
        shape = shape[-2:] if len(site.shape) == 2 and math.prod(shape[:-2]) == 1 else shape
        as_is, swapped = shape == site.shape, len(shape) > 1 and (*shape[:-2], shape[-1], shape[-2]) == site.shape
        if as_is or swapped:
            site.tensor = name
            site.transposed = swapped and (not as_is or _is_read_otherwise(model, site.codes, original, name))
            return True
    return False


def _unpacked_shape(reader: Node, codes: Array) -> tuple[int, ...]:
    attributes = reader.attributes
    if "K" in attributes:
        terms, columns = attributes["K"], attributes["N"]
        return (terms, columns) if attributes.get("transB", 1) else (columns, terms)
    if attributes.get(PACKING) == "GatherBlockQuantized" and codes.dtype == np.uint8:
        return (*codes.shape[:-1], codes.shape[-1] * 8 // attributes.get("bits", 4))
    return codes.shape


def _is_read_otherwise(model: Model, codes: str, original: Model, weights: str) -> bool:
    """Whether just one of two square tensors is transposed on its way into a product: a Gemm became a MatMul."""
    ours, theirs = set(_transpositions(model, codes)), set(_transpositions(original, weights))
    return bool(ours and theirs) and ours.isdisjoint(theirs)


def _transpositions(model: Model, name: str, transposed: bool = False) -> Iterator[bool]:
    """For each node that uses these weights, whether it gets their last two axes swapped."""
    for node in model.consumers.get(name, ()):
        if node.op == "Transpose":
            order = node.attributes.get("perm", [1, 0])
            yield from _transpositions(model, node.outputs[0], transposed ^ (order[-2:] != sorted(order[-2:])))
        elif node.op in ("DequantizeLinear", "Identity", "Cast"):
            yield from _transpositions(model, node.outputs[0], transposed)
        else:
            flag = dict(zip(node.inputs, ("transA", "transB"), strict=False)).get(name, "")
            yield transposed ^ bool(node.attributes.get(flag))
