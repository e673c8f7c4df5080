"""Faults to plant. Each changes what one node computes, and keeps its output's name and shape."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerdiff.graph.model import Node
from layerdiff.judge.as_if import changes

_OTHER_OPERATOR = {
    "Relu": "Abs",
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Add",
    "Div": "Mul",
    "Sigmoid": "HardSigmoid",
    "Tanh": "Softsign",
    "Erf": "Tanh",
    "Gelu": "Relu",
    "Softmax": "LogSoftmax",
    "MaxPool": "AveragePool",
    "AveragePool": "MaxPool",
    "GlobalAveragePool": "GlobalMaxPool",
    "ReduceMean": "ReduceMax",
    "HardSwish": "Mish",
    "Elu": "Selu",
    "Exp": "Softplus",
}
_OTHER_ATTRIBUTE = {
    "LeakyRelu": {"alpha": 0.2},
    "Elu": {"alpha": 0.9},
    "Gelu": {"approximate": "tanh"},
    "LayerNormalization": {"epsilon": 1e-2},
    "BatchNormalization": {"epsilon": 1e-2},
    "AveragePool": {"count_include_pad": 1},
    "Gemm": {"beta": 0.5},
    "GRU": {"linear_before_reset": 0},
    "Resize": {"coordinate_transformation_mode": "align_corners"},
    "TopK": {"largest": 0},
}
_OTHER_AXIS = {"Softmax": -2, "LogSoftmax": 0}


class Site:
    """A node in a copy of the model, and the right value of its first output."""

    def __init__(self, model, index, value, random):
        self.model = onnx.ModelProto()
        self.model.CopyFrom(model)
        self.index, self.node, self.value, self.random = index, self.model.graph.node[index], value, random

    def set(self, **attributes):
        kept = [item for item in self.node.attribute if item.name not in attributes]
        del self.node.attribute[:]
        self.node.attribute.extend([*kept, *(helper.make_attribute(*item) for item in attributes.items())])
        return True

    def weights(self):
        stored = {tensor.name: tensor for tensor in self.model.graph.initializer}
        return [stored[name] for name in self.node.input if name in stored and stored[name].data_type == 1]

    def then(self, *steps):
        """Pass the node's result through these (operator, constant) pairs, under its old name."""
        graph, result = self.model.graph, self.node.output[0]
        self.node.output[0] = current = f"{result}.right"
        for number, (op, constant) in enumerate(steps, 1):
            target = result if number == len(steps) else f"{result}.step{number}"
            graph.initializer.append(numpy_helper.from_array(np.asarray(constant), f"{target}.constant"))
            graph.node.insert(
                self.index + number,
                helper.make_node(op, [current, f"{target}.constant"], [target], f"{target}.planted"),
            )
            current = target
        return True


def attribute(site):
    return site.node.op_type in _OTHER_ATTRIBUTE and site.set(**_OTHER_ATTRIBUTE[site.node.op_type])


def operator(site):
    if site.node.op_type not in _OTHER_OPERATOR:
        return False
    site.node.op_type = _OTHER_OPERATOR[site.node.op_type]
    return True


def constant(site):
    """One weight tensor, scaled by 1% to 50%."""
    if not (weights := site.weights()) or site.node.op_type in ("Resize", "Pow"):
        return False
    tensor = weights[site.random.integers(len(weights))]
    factor = np.float32(1 - 10 ** site.random.uniform(-2, -0.3))
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * factor, tensor.name))
    return True


def axis(site):
    if site.node.op_type == "Concat":  # the right axis, in the wrong order
        site.node.input.reverse()
        return True
    return site.node.op_type in _OTHER_AXIS and site.set(axis=_OTHER_AXIS[site.node.op_type])


def padding(site):
    pads = next((list(item.ints) for item in site.node.attribute if item.name == "pads"), [0])
    return pads[0] > 0 and site.set(pads=[pads[0] + 1, pads[1], pads[2] - 1, pads[3]])


def layout(site):
    """Weights read in another order."""
    tensor = next((each for each in site.weights() if len(each.dims) > 1 and each.dims[-1] > 1), None)
    if tensor is None:
        return False
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(values.swapaxes(-1, -2).reshape(values.shape), tensor.name))
    return True


def element(site):
    """One element, off by a tenth to all of the tensor's largest value."""
    shift = np.zeros_like(site.value)
    shift.flat[site.random.integers(shift.size)] = np.abs(site.value).max() * 10 ** site.random.uniform(-1, 0)
    return np.abs(site.value).max() < 1e3 and site.then(("Add", shift))


def row(site):
    """The last row, zeroed or 20% low."""
    if site.value.ndim < 2 or np.abs(site.value).max() > 1e3:
        return False
    factor = np.ones(site.value.shape[-2:], np.float32)
    factor[-1] = site.random.choice([0, 0.8])
    return site.then(("Mul", factor))


KINDS = (attribute, operator, constant, axis, padding, layout, element, row)


def is_planted(change, model, twin, rank):
    """Whether an `as_if` change is the very one that makes `twin` of `model`, and not just one to the same effect."""
    node = change.node
    theirs = Node(next(each for each in twin.graph.node if each.name == node.name))
    if isinstance(change, changes.OtherOperator):
        return change.op == theirs.op
    if isinstance(change, changes.OtherOrder):
        return [node.inputs[at] for at in change.order] == theirs.inputs
    if isinstance(change, changes.OtherAttributes):
        return all(_is_same(key, value, theirs.attributes.get(key), rank) for key, value in change.values.items())
    if not isinstance(change, changes.Transposed | changes.Scaled) or change.position is None:
        return False
    stored = [
        {each.name: each for each in one.graph.initializer}.get(node.inputs[change.position]) for one in (model, twin)
    ]
    if stored[0] is None:
        return False
    right, wrong = map(numpy_helper.to_array, stored)
    changed = change.on(right) if isinstance(change, changes.Transposed) else right * change.factor
    return np.linalg.norm(changed.reshape(wrong.shape) - wrong) <= np.linalg.norm(right - wrong) / 5


def _is_same(key, value, planted, rank):
    if planted is None or not isinstance(value, int | float):
        return value == planted
    return value % rank == planted % rank if key == "axis" else np.isclose(value, planted, rtol=0.1, atol=0)


def overflowing(model, index, value):
    """A model that is the same in FP32, and the name of its new node that leaves FP16's range."""
    site = Site(model, index, value, None)
    gain = np.float32(2 ** np.ceil(np.log2(1e6 / np.abs(value).max()) / 2))
    site.then(("Mul", gain), ("Mul", gain), ("Div", gain), ("Div", gain))
    return site.model, f"{model.graph.node[index].output[0]}.step2.planted"
