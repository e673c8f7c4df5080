"""A decoder of Llama-2-7B's shape in FP16, written directly as ONNX: healthy, and with a fault in its last block.

python -m benchmarks.billions FOLDER [--candidate trt] [--layers 32] [--tokens 64] [--only healthy] [flags for `run`]

It needs 14 GB of disk for its seeded random weights. A folder that has them already is used as it is.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from benchmarks.graphs import Builder
from benchmarks.processes import layerdiff
from layerdiff.graph import weights

_WEIGHTS = "weights.bin"
_CASES = ("healthy", "changed")


class Decoder:
    """As transformers exports one: its norms and its softmax are in FP32, between Casts."""

    def __init__(self, file, tokens, size=4096, inner=11008, heads=32, vocabulary=32000):
        self.b, self.file = Builder(opset=18), file
        self.tokens, self.size, self.inner, self.heads, self.vocabulary = tokens, size, inner, heads, vocabulary
        # To draw each weight would take minutes. Each matrix is another stretch of these.
        self.drawn = np.float16(self.b.random.standard_normal(2 * size * vocabulary, np.float32) / size**0.5)

    def matrix(self, rows, columns):
        start = int(self.b.random.integers(self.drawn.size - rows * columns))
        tensor = TensorProto(name=f"w{len(self.b.weights)}", data_type=TensorProto.FLOAT16, dims=(rows, columns))
        weights.point(tensor, _WEIGHTS, weights.align(self.file))
        self.file.write(self.drawn[start : start + rows * columns].data)
        self.b.weights.append(tensor)
        return tensor.name

    def norm(self, x, at):
        b = self.b
        wide = b("Cast", x, to=TensorProto.FLOAT, name=f"{at}/Cast")
        mean = b("ReduceMean", b("Pow", wide, 2.0, name=f"{at}/Pow"), [-1], name=f"{at}/ReduceMean")
        root = b("Sqrt", b("Add", mean, 1e-5, name=f"{at}/Add"), name=f"{at}/Sqrt")
        narrow = b("Cast", b("Div", wide, root, name=f"{at}/Div"), to=TensorProto.FLOAT16, name=f"{at}/Cast_1")
        return b("Mul", narrow, np.float16(b.normal(self.size, scale=0.1, mean=1)), name=f"{at}/Mul")

    def by_head(self, x, at):
        b, shape = self.b, [1, self.tokens, self.heads, -1]
        projected = b("MatMul", x, self.matrix(self.size, self.size), name=f"{at}/MatMul")
        return b("Transpose", b("Reshape", projected, shape, name=f"{at}/Reshape"), perm=[0, 2, 1, 3], name=f"{at}/T")

    def rotated(self, x, at):
        b, width = self.b, self.size // self.heads
        angles = np.tile(np.outer(np.arange(self.tokens), 1e4 ** (-np.arange(0, width, 2) / width)), 2)
        first, second = b("Split", x, axis=-1, num_outputs=2, outputs=2, name=f"{at}/Split")
        turned = b("Concat", b("Neg", second, name=f"{at}/Neg"), first, axis=-1, name=f"{at}/Concat")
        cosine = b("Mul", x, np.float16(np.cos(angles)), name=f"{at}/Mul")
        return b("Add", cosine, b("Mul", turned, np.float16(np.sin(angles)), name=f"{at}/Mul_1"), name=f"{at}/Add")

    def attention(self, x, at):
        b, mask = self.b, np.triu(np.full((self.tokens, self.tokens), np.finfo(np.float16).min), 1)
        queries, keys = (self.rotated(self.by_head(x, f"{at}/{each}_proj"), f"{at}/{each}_rotary") for each in "qk")
        scores = b("MatMul", queries, b("Transpose", keys, perm=[0, 1, 3, 2], name=f"{at}/T"), name=f"{at}/MatMul")
        scores = b("Mul", scores, np.float16((self.size // self.heads) ** -0.5), name=f"{at}/Mul")
        scores = b("Cast", b("Add", scores, mask, name=f"{at}/Add"), to=TensorProto.FLOAT, name=f"{at}/Cast")
        shares = b("Cast", b("Softmax", scores, name=f"{at}/Softmax"), to=TensorProto.FLOAT16, name=f"{at}/Cast_1")
        mixed = b("MatMul", shares, self.by_head(x, f"{at}/v_proj"), name=f"{at}/MatMul_1")
        mixed = b("Transpose", mixed, perm=[0, 2, 1, 3], name=f"{at}/T_1")
        mixed = b("Reshape", mixed, [1, self.tokens, -1], name=f"{at}/Reshape")
        return b("MatMul", mixed, self.matrix(self.size, self.size), name=f"{at}/o_proj/MatMul")

    def mlp(self, x, at):
        b = self.b
        gate, up = (b("MatMul", x, self.matrix(self.size, self.inner), name=f"{at}/{n}/MatMul") for n in ("gate", "up"))
        gated = b("Mul", b("Mul", gate, b("Sigmoid", gate, name=f"{at}/Sigmoid"), name=f"{at}/Mul"), up, name=f"{at}/M")
        return b("MatMul", gated, self.matrix(self.inner, self.size), name=f"{at}/down/MatMul")

    def model(self, layers):
        b = self.b
        x = b("Gather", self.matrix(self.vocabulary, self.size), b.input("input_ids", [1, self.tokens], np.int64))
        for at in (f"/model/layers.{number}" for number in range(layers)):
            x = b("Add", x, self.attention(self.norm(x, f"{at}/input_norm"), f"{at}/self_attn"), name=f"{at}/Add")
            x = b("Add", x, self.mlp(self.norm(x, f"{at}/post_norm"), f"{at}/mlp"), name=f"{at}/Add_1")
        logits = b("MatMul", self.norm(x, "/model/norm"), self.matrix(self.size, self.vocabulary), name="/lm_head")
        return b.model(b("Cast", logits, to=TensorProto.FLOAT, name="logits"))


def write(folder, layers, tokens, **sizes):
    """`model.onnx`, and `changed.onnx` over the same weights. Returns the changed node, a Sigmoid made hard."""
    planted = f"/model/layers.{layers - 1}/mlp/Sigmoid"
    if not (folder / "changed.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / _WEIGHTS, "wb") as file:
            model = Decoder(file, tokens, **sizes).model(layers)
        onnx.save(model, folder / "model.onnx")
        next(node for node in model.graph.node if node.name == planted).op_type = "HardSigmoid"
        onnx.save(model, folder / "changed.onnx")
    return planted


def run(folder, case, flags):
    """In a folder of its own, so that both cases can run at once."""
    (place := folder / case).mkdir(exist_ok=True)
    other = ["--candidate-model", "../changed.onnx"] if case == "changed" else []
    cost, report = layerdiff("run", "../model.onnx", *other, "--no-cache", *flags, cwd=place)
    found = [(each["cause"], each["nodes"]) for each in report["findings"]]
    error = report["outputs"][0]["rel_l2"]
    print(cost.output)
    print(f"{case:8}{cost}, {report['builds']} builds: {report['verdict']} at {error:.1e}", found, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--candidate", default="trt")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--only", nargs="*", choices=_CASES, default=_CASES, help="with none, it only writes")
    arguments, more = parser.parse_known_args()
    top = arguments.folder.absolute()
    node = write(top, arguments.layers, arguments.tokens)
    print(f"{(top / _WEIGHTS).stat().st_size / 2e9:.2f} billion weights; the fault is at {node}", flush=True)
    for each in arguments.only:
        run(top, each, ["--candidate", arguments.candidate, *more])
