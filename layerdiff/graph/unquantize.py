"""A quantized model with some of its quantizers taken out."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerdiff.graph import weights
from layerdiff.graph.edit import copy_of, pruned, with_nodes
from layerdiff.graph.lower import lower
from layerdiff.graph.model import Model
from layerdiff.graph.quantizers import Site, find_sites, grid_of
from layerdiff.numerics.formats import Array


class _Bypass:
    def __init__(self, model: Model, original: Model, folder: Path) -> None:
        self.model, self.original, self.fresh = model, original, model.namer()
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder

    def build(self, sites: Sequence[Site], unknown: Sequence[Site]) -> tuple[Model, dict[str, str]]:
        with open(self.folder / "weights.bin", "wb") as self.file:
            floats = {site.codes: self._around(site, self._source(site)) for site in sites}
            gone = {reader.name for site in sites for reader in site.readers}
            for site in unknown:
                codes = self.model.value(site.codes)
                if codes is not None and (grid := grid_of(self.model, site.readers[0], codes.shape)):
                    self._around(site, self._stored(f"{site.codes}.restored", grid.restore(codes).astype(np.float32)))
                    gone.update(reader.name for reader in site.readers)
            kept = [node.proto for node in self.model.nodes if node.name not in gone]
            proto = pruned(with_nodes(self.model, [*kept, *self.nodes], self.constants)).proto
            for tensor in proto.graph.initializer:
                if tensor.name in self.model.initializers:
                    weights.put_out(tensor, self.model.folder, self.file, "weights.bin")
        return Model(onnx.ModelProto.FromString(proto.SerializeToString()), self.folder, self.model.label), floats

    def _stored(self, name: str, values: Array) -> str:
        tensor = numpy_helper.from_array(values, self.fresh(name))
        weights.put_out(tensor, self.folder, self.file, "weights.bin")
        self.constants.append(onnx.TensorProto.FromString(tensor.SerializeToString()))
        return tensor.name

    def _source(self, site: Site) -> str:
        if site.quantize is None:
            return self._stored(site.tensor, site.float_weights(self.original))
        node = copy_of(site.folded.proto) if site.folded else helper.make_node("Identity", [""], [""])
        node.input[0], node.output[0] = site.quantize.inputs[0], self.fresh(f"{site.tensor}.unquantized")
        node.name = self.fresh(node.name or node.output[0])
        for index, name in enumerate(node.input):
            if index and (bound := self.original.value(name)) is not None:
                node.input[index] = self._stored(name, bound)
        self.nodes.append(node)
        return node.output[0]

    def _around(self, site: Site, source: str) -> str:
        """Lead the float tensor along the way that the codes took."""
        floats = {site.codes: source}
        for moving in sorted(site.moving.values(), key=lambda node: node.index):
            node = copy_of(moving.proto) if moving.op != "Cast" else helper.make_node("Identity", [""], moving.outputs)
            node.name, node.input[0] = self.fresh(f"{moving.name}.unquantized"), floats[moving.inputs[0]]
            floats |= {name: self.fresh(f"{name}.unquantized") for name in moving.writes}
            node.output[:] = [floats.get(name, "") for name in moving.outputs]
            if moving.op == "Pad" and any(moving.inputs[2:3]):  # its constant is a code too
                node.input[2] = value = self.fresh(f"{moving.inputs[2]}.unquantized")
                parameters = site.readers[0].inputs[1:]
                self.nodes.append(helper.make_node("DequantizeLinear", [moving.inputs[2], *parameters], [value]))
            self.nodes.append(node)
        for reader in site.readers:
            self.nodes.append(helper.make_node("Identity", [floats[reader.inputs[0]]], reader.outputs, reader.name))
        return source


def without_any(
    model: Model, original: Model, folder: Path, sites: Sequence[Site], unknown: Sequence[Site]
) -> tuple[Model, dict[str, str]]:
    """A lowered model in float, and for each site's codes the tensor that now stands in their place."""
    return _Bypass(model, original, folder).build(sites, unknown)


def without(model: Model, original: Model, folder: Path, removed: Collection[str]) -> Model:
    """`removed` names sites by their codes. An integer operator that touches one runs in float, with float weights."""
    everything = lower(model)
    touched = {
        everything.origin.get(node.name, node.name)
        for site in find_sites(everything, original)[0]
        if site.codes in removed
        for node in filter(None, (site.quantize, *site.readers))
    }
    lowered = lower(model, touched)
    known, unknown = find_sites(lowered, original)

    def serves_only_floats(site: Site) -> bool:
        return (site.dynamic or site.quantize is None) and all(node.name in lowered.origin for node in site.readers)

    sites = [site for site in known if site.codes in removed or serves_only_floats(site)]
    return _Bypass(lowered.model, original, folder).build(sites, list(filter(serves_only_floats, unknown)))[0]
