"""Faults of a chosen size. Each adds an error of that relative L2 norm to one node's result, under its old name."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

KINDS = ("scale", "offset", "noise", "slice", "element")


def _error(kind, shape, random):
    """With a root mean square of 1."""
    if kind == "offset":
        return np.ones(())
    if kind == "noise":
        return random.standard_normal(shape)
    error = np.zeros(shape)
    if kind == "slice":
        error.swapaxes(0, axis := int(np.argmax(shape)))[random.integers(shape[axis])] = 1
    else:
        error.flat[random.integers(error.size)] = 1
    return error / np.sqrt(error.mean())


def plant(model, faults, random):
    """`faults` maps a tensor to its kind, its size, and its right value. Returns a copy of the model with them."""
    faulty = onnx.ModelProto()
    faulty.CopyFrom(model)
    graph = faulty.graph
    del graph.node[:], graph.value_info[:]
    for node in model.graph.node:
        graph.node.append(node)
        written = graph.node[-1].output
        for at, name in [(at, name) for at, name in enumerate(node.output) if name in faults]:
            kind, size, value = faults[name]
            written[at], error = f"{name}.right", f"{name}.error"
            if kind == "scale":  # not times 1 + size, which a narrow format would round to 1
                constant = f"{name}.size"
                graph.initializer.append(numpy_helper.from_array(np.array(size, np.float32), constant))
                graph.node.append(helper.make_node("Mul", [written[at], constant], [error], f"{name}.scaling"))
            else:
                shift = size * np.sqrt(np.mean(np.square(value, dtype=np.float64))) * _error(kind, value.shape, random)
                graph.initializer.append(numpy_helper.from_array(np.asarray(shift, np.float32), error))
            graph.node.append(helper.make_node("Add", [written[at], error], [name], f"{name}.planted"))
    return faulty
