"""A graph's floats in another format, node by node, with Casts only where two formats meet."""

import itertools
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto, numpy_helper

from layerdiff.core.vocabulary import Precision
from layerdiff.graph import weights
from layerdiff.graph.files import relocate
from layerdiff.graph.float_types import ELEMENT_TYPES, Slots, convertible, format_of, slots_of
from layerdiff.graph.model import Model, Node, drop_inputs
from layerdiff.graph.operators import Trait
from layerdiff.graph.round_trip import lazy_constant
from layerdiff.graph.surgery import Surgery
from layerdiff.graph.weights import WeightFile
from layerdiff.graph.within import everywhere
from layerdiff.numerics.formats import DTYPES, FORMATS, Array, Mode, round_to


def retype(model: Model, precision: Precision, scratch: Path, keep: Collection[str] = ()) -> Model:
    """The model computing in `precision`, but for the nodes in `keep`. Inputs and outputs keep their types."""
    model = _inlined(model, scratch)
    with WeightFile(scratch, "retyped.bin") as file:
        return _Retyper(model, Precision(precision), keep, file).build()


def retype_throughout(model: Model, precision: Precision, scratch: Path) -> Model:
    """Inside If, Loop and Scan too. What goes into a body, or from one iteration to the next, keeps its type."""
    folders = (scratch / str(number) for number in itertools.count())
    return everywhere(_inlined(model, scratch), lambda each: retype(each, precision, next(folders)))


def _inlined(model: Model, scratch: Path) -> Model:
    if not model.proto.functions:
        return model
    from onnx import inliner

    return relocate(inliner.inline_local_functions(model.proto), model.folder, model.label, scratch / "inlined")


def _rounded(values: Array, precision: Precision, name: str = "") -> TensorProto:
    """Constants past the format's range stop at its largest value, as in TensorRT: a mask stays a mask."""
    rounded = round_to(values, FORMATS[precision], Mode.CLAMP)
    return numpy_helper.from_array(rounded.astype(DTYPES.get(precision, np.dtype(np.float32))), name)


class _Retyper:
    """Walks the nodes in order. A tensor's first form keeps its name, to be compared by; further ones get a suffix."""

    def __init__(self, model: Model, precision: Precision, keep: Collection[str], file: WeightFile) -> None:
        self.model, self.precision, self.keep, self.file = model, precision, keep, file
        self.surgery = Surgery(model)
        self.chosen = {node.index for node in convertible(model, precision)}
        self.forms: dict[str, dict[Precision, gs.Tensor]] = {}

    def build(self) -> Model:
        model, surgery = self.model, self.surgery
        surgery.graph.nodes = []
        for name in sorted(model.pinned):
            if self._is_float_constant(name):
                surgery.redirect(surgery.tensor(name), self._form(name, format_of(model, name)))
        for node in model.nodes:
            if not (node.op == "Constant" and self._is_float_constant(node.outputs[0])):
                self._convert(node)
        proto = surgery.export()
        drop_inputs(proto, model.initializers)  # a weight may have another type now, so no feed can override it
        proto.ir_version = max(proto.ir_version, 4)
        return surgery.finish_in(self.file, proto)

    def _is_float_constant(self, name: str) -> bool:
        node = self.model.producer.get(name)
        in_node = node is not None and node.op == "Constant" and weights.of_constant(node.proto) is not None
        return (in_node or name in self.model.initializers) and format_of(self.model, name) is not None

    def _form(self, name: str, precision: Precision | None) -> gs.Tensor:
        """This tensor in the format, made when first asked for."""
        original = format_of(self.model, name)
        if precision is None or original is None:
            return self.surgery.tensor(name)
        constant = self._is_float_constant(name)
        forms = self.forms.setdefault(name, {} if constant else {original: self.surgery.tensor(name)})
        if precision not in forms:
            form_name = self.surgery.fresh(f"{name}.{precision}") if forms else name
            if constant and (values := self.model.value(name)) is not None:
                forms[precision] = lazy_constant(self.file.store(_rounded(values, precision, form_name)))
            else:
                self._cast(name, precision, gs.Variable(form_name))
        return forms[precision]

    def _first_form(self, name: str) -> gs.Tensor:
        return next(iter(self.forms[name].values()))

    def _cast(self, name: str, precision: Precision, result: gs.Tensor) -> None:
        label = self.surgery.fresh(f"{name}.to_{precision}")
        self.surgery.add("Cast", [self._first_form(name)], result, label, to=ELEMENT_TYPES[precision])
        self.forms[name][precision] = result

    def _convert(self, node: Node) -> None:
        slots = slots_of(node.op, self.model.opset, self.precision) if node.index in self.chosen else None
        precision = Precision.FP32 if node.name in self.keep else self.precision
        edited = self.surgery.node(node)
        for index, name in enumerate(node.inputs):
            if (node.op == "Cast" or node.has(Trait.READS_SHAPE)) and self.forms.get(name):
                operand = self._first_form(name)  # any form will do
            elif slots and slots.takes(index) and node.op != "Cast":
                operand = self._form(name, precision)
            else:
                operand = self._form(name, format_of(self.model, name))
            if operand is not edited.inputs[index]:
                edited.inputs[index] = operand
        self.surgery.graph.nodes.append(edited)
        if slots:
            self._convert_results(node, slots, precision)

    def _convert_results(self, node: Node, slots: Slots, precision: Precision) -> None:
        edited = self.surgery.node(node)
        for index, name in enumerate(node.outputs):
            original = format_of(self.model, name)
            if original is None or not slots.gives(index):
                continue
            self._set_type(node, precision)
            cast_back = name in self.model.pinned and precision != original
            if cast_back:
                edited.outputs[index] = self.surgery.variable(f"{name}.{precision}")
            self.forms[name] = {precision: edited.outputs[index]}
            if cast_back:
                self._cast(name, original, self.surgery.tensor(name))

    def _set_type(self, node: Node, precision: Precision) -> None:
        """Most operators take their type from their operands. These two have it in an attribute."""
        attributes = self.surgery.node(node).attrs
        if node.op == "Cast":
            attributes["to"] = ELEMENT_TYPES[precision]
        elif node.op == "ConstantOfShape":
            filler = numpy_helper.to_array(node.attributes["value"]) if node.attributes else np.zeros(1)
            attributes["value"] = lazy_constant(_rounded(filler, precision))
