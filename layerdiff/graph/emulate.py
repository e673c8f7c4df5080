"""Graphs that compute in FP32 and round as a narrower format would.

ONNX Runtime's CPU provider skips most FP16 rounding and has no BF16 arithmetic, but it honours explicit Casts.
"""

from collections.abc import Container
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.graph.float_types import ELEMENT_TYPES, FIRST_OPSET_WITH_BF16, convertible, format_of, narrow_formats
from layerdiff.graph.model import Model, Node
from layerdiff.graph.operators import Trait
from layerdiff.graph.opset import raise_opset
from layerdiff.graph.retype import retype
from layerdiff.graph.round_trip import lazy_constant
from layerdiff.graph.surgery import Surgery
from layerdiff.graph.within import everywhere
from layerdiff.numerics.formats import FP32, TF32

_FIRST_OPSET_WITH_WHERE = 9

Factor = tuple[str, int]  # a product's name, and the position of one of its two factors


def emulated(model: Model, precision: Precision | None, folder: Path) -> Model:
    """A graph that an FP32 runtime turns into `precision`. With none, the model's own types decide, and TF32."""
    if precision is Precision.BF16 and model.opset < FIRST_OPSET_WITH_BF16:
        model = raise_opset(model, FIRST_OPSET_WITH_BF16)
    if precision in SIXTEEN_BIT or (precision is Precision.FP32 and narrow_formats(model)):
        model = retype(model, precision, folder)
    if precision in (None, Precision.TF32):
        model = round_products(model)
    return round_for_real(model) if narrow_formats(model) else model


def round_for_real(model: Model) -> Model:
    """Each FP16 or BF16 node computes in FP32, and its result is rounded once. Tensors keep their names.

    The tensors inside the graph become FP32; its inputs and outputs keep their types.
    """
    return everywhere(model, lambda each: _RealRounding(each).build())


class _RealRounding:
    """Walks the nodes in order. Each 16-bit tensor has a rounded form and, for nodes that compute, an FP32 copy."""

    def __init__(self, model: Model) -> None:
        self.model, self.surgery = model, Surgery(model)
        self.in_fp32 = {node.index for node in convertible(model, Precision.FP32) if node.op != "Cast"}
        self.fp32_copies: dict[str, gs.Tensor] = {}
        self.rounded: dict[str, gs.Tensor] = {}

    def build(self) -> Model:
        self.surgery.graph.nodes = []
        for node in self.model.nodes:
            widened = self._widen_filler(node) if node.op == "ConstantOfShape" else node.index in self.in_fp32
            self._rewire_operands(node, widened)
            self.surgery.graph.nodes.append(self.surgery.node(node))
            if node.op != "Constant":
                self._round_results(node, widened)
        return self.surgery.finish()

    def _narrow_format(self, name: str) -> Precision | None:
        precision = format_of(self.model, name)
        return precision if precision in SIXTEEN_BIT else None

    def _cast(self, source: gs.Tensor, precision: Precision, result: gs.Tensor) -> gs.Tensor:
        name = self.surgery.fresh(f"{result.name}.cast")
        return self.surgery.add("Cast", [source], result, name, to=ELEMENT_TYPES[precision])

    def _widen_filler(self, node: Node) -> bool:
        if not self._narrow_format(node.outputs[0]):
            return False
        value = numpy_helper.to_array(node.attributes["value"]).astype(np.float32)
        self.surgery.node(node).attrs["value"] = lazy_constant(numpy_helper.from_array(value))
        return True

    def _rewire_operands(self, node: Node, widened: bool) -> None:
        surgery, operands = self.surgery, self.surgery.node(node).inputs
        reads_fp32 = widened or node.op == "Cast" or node.has(Trait.READS_SHAPE)
        for index, name in enumerate(node.inputs):
            if reads_fp32 and self._narrow_format(name):
                if name not in self.fp32_copies:
                    copy = surgery.variable(f"{name}.wide")
                    self.fp32_copies[name] = self._cast(surgery.tensor(name), Precision.FP32, copy)
                operands[index] = self.fp32_copies[name]
            elif name in self.rounded:
                operands[index] = self.rounded[name]

    def _round_results(self, node: Node, widened: bool) -> None:
        surgery, results = self.surgery, self.surgery.node(node).outputs
        for index, name in enumerate(node.outputs):
            if not (precision := self._narrow_format(name)):
                continue
            if name in self.model.pinned:
                rounded, copy = surgery.tensor(name), surgery.variable(f"{name}.wide")
            else:
                rounded, copy = surgery.variable(f"{name}.rounded"), surgery.tensor(name)
            results[index] = surgery.variable(f"{name}.exact") if widened else rounded
            if widened:
                self._cast(results[index], precision, rounded)
            self.rounded[name] = rounded
            self.fp32_copies[name] = self._cast(rounded, Precision.FP32, copy)


def round_products(model: Model, truncated: Container[Factor] = ()) -> Model:
    """TF32: the two factors of every product are rounded to eleven bits, by Veltkamp's splitting, or truncated."""
    return everywhere(model, lambda each: _round_products(each, truncated))


def _round_products(model: Model, truncated: Container[Factor]) -> Model:
    surgery = Surgery(model)
    splitter = surgery.constant("tf32.splitter", np.array(2.0 ** (FP32.bits - TF32.bits) + 1, np.float32))

    def step(op: str, *inputs: gs.Tensor) -> gs.Tensor:
        return surgery.add(op, inputs, surgery.variable(f"tf32.{len(surgery.graph.nodes)}"))

    def split(value: gs.Tensor) -> gs.Tensor:
        scaled = step("Mul", value, splitter)
        high = step("Sub", scaled, step("Sub", scaled, value))
        if model.opset < _FIRST_OPSET_WITH_WHERE:
            return high
        return step("Where", step("IsNaN", high), value, high)  # a huge value overflows, and so stays as it is

    def truncate(value: gs.Tensor) -> gs.Tensor:
        """Where rounding went outwards, one unit less than that rounds to the neighbour inside."""
        nearest = split(value)
        inside = split(step("Mul", nearest, surgery.constant("tf32.less", np.array(1 - TF32.unit, np.float32))))
        return step("Where", step("Greater", step("Abs", nearest), step("Abs", value)), inside, nearest)

    rounded: dict[tuple[str, bool], gs.Tensor] = {}
    surgery.graph.nodes = []
    for node in model.nodes:
        factors = node.inputs[:2] if node.standard and node.has(Trait.PRODUCT) else []
        for index, name in enumerate(factors):
            if format_of(model, name) is Precision.FP32:
                cuts = (node.name, index) in truncated and model.opset >= _FIRST_OPSET_WITH_WHERE
                if (name, cuts) not in rounded:
                    rounded[name, cuts] = truncate(surgery.tensor(name)) if cuts else split(surgery.tensor(name))
                surgery.node(node).inputs[index] = rounded[name, cuts]
        surgery.graph.nodes.append(surgery.node(node))
    return surgery.finish()
