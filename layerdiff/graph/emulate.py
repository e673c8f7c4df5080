"""Graphs that compute in FP32 and round as a narrower format would.

ONNX Runtime's CPU provider skips most FP16 rounding and has no BF16 arithmetic, but it honours explicit Casts.
"""

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from layerdiff.graph.edit import copy_of, with_nodes
from layerdiff.graph.model import Model, captured
from layerdiff.graph.operators import Trait
from layerdiff.graph.retype import ELEMENT_TYPES, convertible, format_of
from layerdiff.numerics.formats import FP32, TF32


def round_for_real(model: Model) -> Model:
    """Each FP16 or BF16 node computes in FP32, and its result is rounded once. Tensors keep their names.

    The tensors inside the graph become FP32; its inputs and outputs keep their types.
    """
    fresh, nodes = model.namer(), []
    wide = {node.index for node in convertible(model, "fp32") if node.op not in ("Cast", "ConstantOfShape")}
    pinned = {*model.outputs, *(name for node in model.nodes for name in captured(node.proto))}
    as_wide: dict[str, str] = {}
    as_narrow: dict[str, str] = {}

    def cast(source: str, target: str, result: str) -> str:
        nodes.append(helper.make_node("Cast", [source], [result], fresh(f"{result}.cast"), to=ELEMENT_TYPES[target]))
        return result

    def narrow(name: str) -> str | None:
        return fmt if (fmt := format_of(model, name)) != "fp32" else None

    for node in model.nodes:
        proto, widened = copy_of(node.proto), node.index in wide
        for index, name in enumerate(node.inputs):
            if narrow(name) and (widened or node.op in ("Cast", "Shape", "Size")):
                if name not in as_wide:
                    as_wide[name] = cast(name, "fp32", fresh(f"{name}.wide"))
                proto.input[index] = as_wide[name]
            else:
                proto.input[index] = as_narrow.get(name, name)
        if node.op == "ConstantOfShape" and narrow(node.outputs[0]):
            value = numpy_helper.to_array(proto.attribute[0].t).astype(np.float32)
            proto.attribute[0].t.CopyFrom(numpy_helper.from_array(value))
            widened = True
        nodes.append(proto)
        for index, name in enumerate(node.outputs):
            if not (fmt := narrow(name)) or node.op == "Constant":
                continue
            rounded = as_narrow[name] = name if name in pinned else fresh(f"{name}.rounded")
            proto.output[index] = fresh(f"{name}.exact") if widened else rounded
            if widened:
                cast(proto.output[index], fmt, rounded)
            as_wide[name] = cast(rounded, "fp32", fresh(f"{name}.wide") if name in pinned else name)
    return with_nodes(model, nodes)


def round_products(model: Model) -> Model:
    """TF32: the two operands of every product are rounded to eleven bits, by Veltkamp's splitting."""
    fresh, nodes = model.namer(), list[NodeProto]()
    splitter = numpy_helper.from_array(np.array(2.0 ** (FP32.bits - TF32.bits) + 1, np.float32), fresh("tf32.splitter"))
    rounded: dict[str, str] = {}

    def step(op: str, *inputs: str) -> str:
        result = fresh(f"tf32.{len(nodes)}")
        nodes.append(helper.make_node(op, inputs, [result], fresh(f"{result}.node")))
        return result

    for node in model.nodes:
        proto = copy_of(node.proto)
        for index, name in enumerate(node.inputs[:2] if node.standard and node.has(Trait.PRODUCT) else ()):
            if format_of(model, name) == "fp32":
                if name not in rounded:
                    scaled = step("Mul", name, splitter.name)
                    high = step("Sub", scaled, step("Sub", scaled, name))
                    # Splitting a huge value overflows; such a one stays as it is.
                    rounded[name] = step("Where", step("IsNaN", high), name, high) if model.opset >= 9 else high
                proto.input[index] = rounded[name]
        nodes.append(proto)
    return with_nodes(model, nodes, [splitter])
