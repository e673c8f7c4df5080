"""Seeded ONNX graphs of four families, built without a framework. The tests use them too."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """Every node's output is `<name>_out`. An array among a node's inputs becomes an initializer."""

    def __init__(self, seed=0, opset=20):
        self.random = np.random.default_rng(seed)
        self.opset = opset
        self.nodes, self.weights, self.inputs = [], [], []

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def normal(self, *shape, scale=1.0, mean=0.0):
        return (self.random.standard_normal(shape) * scale + mean).astype(np.float32)

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, value):
        value = np.float32(value) if isinstance(value, float) else value
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __call__(self, op, *inputs, name=None, outputs=1, **attributes):
        name = name or f"{op.lower()}{len(self.nodes)}"
        results = [f"{name}_out{index or ''}" for index in range(outputs)]
        operands = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, operands, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def conv(self, x, channels, width, kernel=3, stride=1, group=1, **more):
        fan_in = channels // group * kernel * kernel
        weights = self.normal(width, channels // group, kernel, kernel, scale=(2 / fan_in) ** 0.5)
        return self(
            "Conv",
            x,
            weights,
            self.normal(width, scale=0.2),
            pads=[kernel // 2] * 4,
            strides=[stride] * 2,
            group=group,
            **more,
        )

    def linear(self, x, size, width):
        return self("Add", self("MatMul", x, self.normal(size, width, scale=size**-0.5)), self.normal(width, scale=0.2))

    def spelled_norm(self, x, size, prefix=None):
        """A layer norm in nine nodes, as exporters wrote it before opset 17."""

        def named(part):
            return prefix and f"{prefix}_{part}"

        centred = self("Sub", x, self("ReduceMean", x, [-1], name=named("mean")), name=named("sub"))
        variance = self("ReduceMean", self("Pow", centred, 2.0, name=named("pow")), [-1], name=named("var"))
        unit = self(
            "Div",
            centred,
            self("Sqrt", self("Add", variance, 1e-5, name=named("eps")), name=named("sqrt")),
            name=named("div"),
        )
        scaled = self("Mul", unit, self.normal(size, scale=0.1, mean=1), name=named("gain"))
        return self("Add", scaled, self.normal(size, scale=0.1), name=named("shift"))

    def model(self, *outputs, **more):
        graph = helper.make_graph(self.nodes, "graph", self.inputs, [], self.weights)
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10, **more)
        known = {value.name: value for value in onnx.shape_inference.infer_shapes(model).graph.value_info}
        unknown = onnx.TensorProto.FLOAT
        model.graph.output.extend(
            known.get(name) or helper.make_tensor_value_info(name, unknown, None) for name in outputs
        )
        return model


def _activation(b, x):
    op = b.pick("Relu", "Relu", "LeakyRelu", "HardSwish", "Swish", "Elu")
    return b("Mul", x, b("Sigmoid", x)) if op == "Swish" else b(op, x, **({"alpha": 0.1} if op == "LeakyRelu" else {}))


def convolutional(seed):
    b = Builder(seed)
    width, side = b.pick(16, 32, 64), b.pick(16, 24)
    x = b.conv(b.input("image", [2, 3, side, side]), 3, width, kernel=b.pick(3, 5))
    x = b("BatchNormalization", x, *(b.normal(width, scale=0.1, mean=mean) for mean in (1, 0, 0, 1)))
    x = b(b.pick("MaxPool", "AveragePool"), _activation(b, x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(b.pick(2, 3)):
        y = _activation(b, b.conv(x, width, width, group=b.pick(1, 1, 4, width)))
        x = b("Relu", b("Add", x, b.conv(y, width, width, kernel=b.pick(1, 3))))
    gate = b("Sigmoid", b.conv(b("GlobalAveragePool", x), width, width, kernel=1))
    pooled = b("Flatten", b("ReduceMean", b("Mul", x, gate), [2, 3]))
    model = b.model(b("Gemm", pooled, b.normal(10, width, scale=width**-0.5), b.normal(10), transB=1, name="logits"))
    return model, lambda random: {"image": random.standard_normal((2, 3, side, side), np.float32)}


def transformer(seed, layers=2, size=None, length=None, batch=2):
    b = Builder(seed)
    size, length, heads = size or b.pick(32, 64, 128), length or b.pick(12, 16, 32), 4
    ids, mask = (b.input(name, [batch, length], np.int64) for name in ("input_ids", "attention_mask"))
    x = b("Add", b("Gather", b.normal(100, size), ids), b.normal(length, size, scale=0.3))
    padding = b("Sub", 1.0, b("Cast", b("Unsqueeze", mask, [1, 2]), to=onnx.TensorProto.FLOAT))
    bias = b("Mul", padding, b.pick(-1e4, float(np.finfo(np.float32).min)))
    spelled = b.pick(True, False)

    def norm(x):
        if spelled:
            return b.spelled_norm(x, size)
        return b("LayerNormalization", x, b.normal(size, scale=0.1, mean=1), b.normal(size, scale=0.1), epsilon=1e-5)

    for _ in range(layers):
        q, k, v = (
            b("Transpose", b("Reshape", b.linear(x, size, size), [0, 0, heads, -1]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = b("Softmax", b("Add", b("Div", b("MatMul", q, k), (size / heads) ** 0.5), bias), axis=-1)
        mixed = b("Reshape", b("Transpose", b("MatMul", weights, v), perm=[0, 2, 1, 3]), [0, 0, -1])
        x = norm(b("Add", x, b.linear(mixed, size, size)))
        wide = b.linear(x, size, 4 * size)
        bent = (
            b("Mul", b("Mul", wide, b("Add", b("Erf", b("Div", wide, 2**0.5)), 1.0)), 0.5)
            if spelled
            else b("Gelu", wide)
        )
        x = norm(b("Add", x, b.linear(bent, 4 * size, size)))

    def sample(random):
        lengths = random.integers(length // 2, length + 1, (batch, 1))
        return {
            "input_ids": random.integers(0, 100, (batch, length)),
            "attention_mask": (np.arange(length) < lengths).astype(np.int64),
        }

    return b.model(b("MatMul", x, b.normal(size, size, scale=size**-0.5), name="embedding")), sample


def recurrent(seed):
    b = Builder(seed)
    size, steps = b.pick(16, 32), b.pick(6, 12)
    x, width = b("Tanh", b.linear(b.input("frames", [steps, 3, 20]), 20, size)), size
    for op, gates in (("LSTM", 4), ("GRU", 3))[:: b.pick(1, -1)]:
        ways = b.pick(1, 2)
        w, r = (b.normal(ways, gates * size, n, scale=n**-0.5) for n in (width, size))
        more = {"linear_before_reset": 1} if op == "GRU" else {}
        direction = "bidirectional" if ways == 2 else "forward"
        y = b(op, x, w, r, b.normal(ways, 2 * gates * size, scale=0.2), hidden_size=size, direction=direction, **more)
        x, width = b("Reshape", b("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1]), ways * size
    model = b.model(b("LogSoftmax", b.linear(b("Relu", b.linear(x, width, 32)), 32, 12), axis=-1, name="scores"))
    return model, lambda random: {"frames": random.standard_normal((steps, 3, 20), np.float32)}


def detection(seed):
    b = Builder(seed)
    width = b.pick(16, 32)
    fine = _activation(b, b.conv(b.input("image", [1, 3, 32, 32]), 3, width, stride=2))
    coarse = _activation(b, b.conv(fine, width, width, stride=2))
    if b.pick(True, False):
        up = b("Resize", coarse, "", np.float32([1, 1, 2, 2]), mode=b.pick("nearest", "linear"))
    else:
        up = b("ConvTranspose", coarse, b.normal(width, width, 2, 2, scale=width**-0.5), strides=[2, 2])
    neck = _activation(b, b.conv(b("Concat", up, fine, axis=1), 2 * width, width))
    rows = b("Transpose", b("Reshape", b.conv(neck, width, 7, kernel=1), [1, 7, -1]), perm=[0, 2, 1])
    centres, sides, classes = b("Split", rows, [2, 2, 3], axis=2, outputs=3)
    grid = np.stack(np.meshgrid(np.arange(16), np.arange(16)), -1).reshape(-1, 2).astype(np.float32)
    centres = b("Mul", b("Add", b("Sigmoid", centres), grid), 2.0)
    boxes = b("Concat", centres, b("Mul", b("Exp", b("Clip", sides, -2.0, 2.0)), 4.0), axis=2)
    scores, best = b("TopK", b("ReduceMax", b("Sigmoid", classes), [2], keepdims=0), [10], axis=1, outputs=2)
    model = b.model(scores, b("Gather", b("Squeeze", boxes, [0]), best, axis=0, name="boxes"))
    return model, lambda random: {"image": random.standard_normal((1, 3, 32, 32), np.float32)}


def decoder(seed=0, layers=2, size=32, vocabulary=64, heads=2, loud=False):
    """A language model with a cache under optimum's names. Its positions are learned, and there are 64.

    A `loud` one has its norms spelled out, and from the second layer on their squares overflow in FP16.
    """
    b = Builder(seed)
    ids, positions = (b.input(name, ["batch", "length"], np.int64) for name in ("input_ids", "position_ids"))
    mask = b.input("attention_mask", ["batch", "total"], np.int64)
    x = b("Add", b("Gather", b.normal(vocabulary, size), ids), b("Gather", b.normal(64, size), positions))
    seen = b(
        "LessOrEqual", b("Unsqueeze", b("CumSum", mask, 1), [1, 2]), b("Unsqueeze", b("Add", positions, 1), [1, 3])
    )
    seen = b("And", seen, b("Cast", b("Unsqueeze", mask, [1, 2]), to=onnx.TensorProto.BOOL))
    outputs = {}
    for layer in range(layers):
        x = b("Mul", x, 300.0) if loud and layer == 1 else x
        unit = b.spelled_norm(x, size) if loud else b("LayerNormalization", x, np.ones(size, np.float32))
        q, *new = (
            b("Transpose", b("Reshape", b.linear(unit, size, size), [0, 0, heads, -1]), perm=[0, 2, 1, 3])
            for _ in range(3)
        )
        for kind, values in zip(("key", "value"), new, strict=True):
            past = b.input(f"past_key_values.{layer}.{kind}", ["batch", heads, "past", size // heads])
            outputs[f"present.{layer}.{kind}"] = b("Concat", past, values, axis=2)
        k, v = list(outputs.values())[-2:]
        scores = b("Div", b("MatMul", q, b("Transpose", k, perm=[0, 1, 3, 2])), (size / heads) ** 0.5)
        mixed = b("MatMul", b("Softmax", b("Where", seen, scores, -1e4), axis=-1), v)
        x = b("Add", x, b.linear(b("Reshape", b("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, size]), size, size))
        x = b(
            "Add",
            x,
            b.linear(b("Tanh", b.linear(unit if loud else x, size, 2 * size), name=f"act{layer}"), 2 * size, size),
        )
    outputs["logits"] = b("MatMul", x, b.normal(size, vocabulary, scale=size**-0.5), name="head")
    b.nodes += [helper.make_node("Identity", [value], [name], f"to_{name}") for name, value in outputs.items()]
    return b.model(*outputs)


def chain(nodes, size=16, seed=0, middle=None):
    """About `nodes` nodes of small residual blocks. `middle(builder, x)` adds a pattern a third of the way along."""
    b = Builder(seed)
    x = b.input("x", [size, size])
    for block in range(nodes // 4):
        if middle and block == nodes // 12:
            x = middle(b, x)
        x = b("Add", x, b("Mul", b("Tanh", b("MatMul", x, b.normal(size, size, scale=size**-0.5))), 0.01))
    return b.model(x), lambda random: {"x": random.standard_normal((size, size), np.float32)}


FAMILIES = {each.__name__: each for each in (convolutional, transformer, recurrent, detection)}
