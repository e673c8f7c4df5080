"""The quantizers of a quantized model, and what each stands for in the float model."""

import re
from dataclasses import dataclass, field

import numpy as np

from layerdiff.core.vocabulary import QuantizerKind
from layerdiff.graph.lower import Lowered
from layerdiff.graph.model import Model, Node
from layerdiff.graph.operators import Trait
from layerdiff.numerics.formats import Array, is_unquantized_float
from layerdiff.numerics.quantize import Grid

_SUFFIX = re.compile(r"((_Transposed)?_quantized|_DQ_Q4|_QuantizeLinear_(Input|Output))_*$")


def is_quantized(model: Model) -> bool:
    return any(node.has(Trait.QUANTIZED) or node.op == "MatMulNBits" for node in model.nodes)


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
    transposed: bool = False
    folded: Node | None = None  # a Relu or Clip of the float model that the quantizer's range replaces

    @property
    def dynamic(self) -> bool:
        return self.quantize is not None and self.quantize.op == "DynamicQuantizeLinear"

    def float_weights(self, original: Model) -> Array:
        values = original.value(self.tensor)
        assert values is not None
        return values.T if self.transposed else values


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
    names = [_SUFFIX.sub("", site.codes)]
    result = site.readers[0].outputs[0]
    for user in () if site.moving else model.consumers.get(result, ()):
        twin = original.by_name.get(user.name) or original.by_name.get(user.name.removesuffix("_quant"))
        if not (twin and twin.op == user.op and result in user.inputs[: len(twin.inputs)]):
            continue
        if all(after.op != "BatchNormalization" for after in original.consumers.get(twin.outputs[0], ())):
            names.append(twin.inputs[user.inputs.index(result)])
    for name in names:
        values = original.value(name)
        if values is None or not is_unquantized_float(values):
            continue
        if (transposed := _is_transposed(site, model, codes, values)) is not None:
            site.tensor, site.transposed = name, transposed
            return True
    return False


def _is_transposed(site: Site, model: Model, codes: Array, values: Array) -> bool | None:
    """A Gemm that became a MatMul has its weights transposed. None if the shapes fit neither way."""
    as_is, transposed = values.shape == codes.shape, values.ndim == 2 and values.T.shape == codes.shape
    if not (as_is and transposed):
        return transposed if as_is or transposed else None
    grid = grid_of(model, site.readers[0], codes.shape)  # a square shape does not tell, but the signs do
    signs = np.sign(codes.astype(np.float32) - (grid.zero if grid else 0))
    return bool(abs(np.vdot(signs, np.sign(values.T))) > abs(np.vdot(signs, np.sign(values))))
