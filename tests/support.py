"""Models and files that several tests use."""

import json
import lzma
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from benchmarks.graphs import Builder
from layerdiff.data.decode import json_documents
from layerdiff.graph.model import graphs

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"
OTHERS = ROOT / ".venv" / "others"


def fixture(name, file):
    """A recording's file. The larger ones are kept compressed, and are unpacked into the working folder."""
    path = FIXTURES / name / file
    if path.exists():
        return path
    unpacked = Path("unpacked", name, path.name)
    unpacked.parent.mkdir(parents=True, exist_ok=True)
    unpacked.write_bytes(lzma.decompress(path.with_name(f"{file}.xz").read_bytes()))
    return unpacked


def marked(name):
    return fixture(name, "trt.json")


def recorded(name, plain=True):
    """The arguments that compare a recording."""
    folder = FIXTURES / name
    arguments = [folder / "model.onnx", "--inputs", folder / "inputs.json", "--candidate", marked(name)]
    return arguments + ["--candidate-plain", folder / "trt-plain.json"] * plain


def live(name):
    return [FIXTURES / name / "model.onnx", "--inputs", FIXTURES / name / "inputs.json"]


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def feeds_of(name):
    return next(json_documents(FIXTURES / name / "inputs.json"))[0]


def tensors_of(name, file="trt.json"):
    return next(json_documents(fixture(name, file)))["lst"][0][1][0]["outputs"]


def saved(model, path="model.onnx"):
    onnx.save(model, path)
    return Path(path)


def small(names=("first", "act", "last")):
    """A product, a Tanh and a product, with a sample."""
    b = Builder()
    x = b("MatMul", b.input("x", ["batch", 16]), b.normal(16, 16, scale=0.25), name=names[0])
    model = b.model(b("MatMul", b("Tanh", x, name=names[1]), b.normal(16, 16, scale=0.25), name=names[2]))
    return model, {"x": b.normal(4, 16)}


def changed(model, name, op=None, **attributes):
    """A copy with another operator or other attributes in one node."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    node = next(node for node in copy.graph.node if node.name == name)
    node.op_type = op or node.op_type
    kept = [item for item in node.attribute if item.name not in attributes]
    del node.attribute[:]
    node.attribute.extend([*kept, *(onnx.helper.make_attribute(*item) for item in attributes.items())])
    return copy


def findings(report):
    return [(finding.cause, finding.nodes) for finding in report.findings]


def relative(actual, wanted):
    return np.linalg.norm(np.float64(actual) - wanted) / np.linalg.norm(wanted)


def environment(**more):
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {**os.environ, "PYTHONPATH": path, **more}


def process(*arguments, **more):
    """A command in a process of its own."""
    command = [sys.executable, "-m", "layerdiff", *map(str, arguments)]
    return subprocess.Popen(
        command,
        env=environment(**more),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would hand down SIG_IGN
    )


def polygraphy(*arguments, cwd=None, **more):
    boot = "import sys; sys.modules['torch'] = None; from polygraphy.tools._main import main; sys.exit(main())"
    command = [sys.executable, "-c", boot, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**more), text=True, capture_output=True)


def minilm(file="onnx/model.onnx"):
    """The published model and two padded sentences."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", file)
    except Exception as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")
    ids = np.array(
        [
            [101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102],
            [101, 7592, 2088, 999, 102, 0, 0, 0, 0, 0, 0, 0],
        ]
    )
    np.savez("sentences.npz", input_ids=ids, attention_mask=np.int64(ids > 0), token_type_ids=0 * ids)
    return path, "sentences.npz"


MARKUP = "[bold]<img src=x>[/red]"
HOSTILE = [
    MARKUP,
    "</script><script>alert(1)</script><!--$data",
    "a  b` `layerdiff mark x` $(touch pwned) 'c' \"d\"",
    "-x%zz#&=\x1b[2J\nrm -r \u202e.",
]


def faulty_run(cli, *more, name="act"):
    """A kept run of two samples, with a fault in the middle one of three nodes."""
    model, feeds = small(("first", name, "last"))
    Path("in.json").write_text(json.dumps([{"x": x.tolist()} for x in (feeds["x"], 2 * feeds["x"][:2])]))
    other = saved(changed(model, name, "Softsign"), "other.onnx")
    return cli("run", saved(model), "--inputs", "in.json", "--candidate", "ort", "--candidate-model", other, *more)


def parsed(text, opset=18, functions="", **weights):
    """From ONNX's text form, as `(float[2] x) => (float[2] y) {y = Neg(x)}`. A node is named after its result."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]> g {text} {functions}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    for holder in (*graphs(model.graph), *model.functions):
        for node in holder.node:
            node.name = f"{node.output[0]}_node"
    return model


def tokenizer(folder="words"):
    """A folder with a tokenizer in which "w7" is token 7."""
    words = {"type": "WordLevel", "vocab": {f"w{number}": number for number in range(80)}, "unk_token": "w0"}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "tokenizer.json").write_text(json.dumps({"model": words, "pre_tokenizer": {"type": "Whitespace"}}))
    return folder


def four_bit(model, path="q4.onnx"):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(model), bits=4, block_size=16)
    quantizer.process()
    return saved(quantizer.model.model, path)


def commands(manual):
    """The arguments of each command in a text's shell blocks."""
    lines = "".join(re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("layerdiff ")]


def interpreter(name):
    """One of those that `.ci/interpreters` makes. It has its runtime and NumPy, and sees nothing of this project."""
    path = OTHERS / name / "bin" / "python"
    if not path.exists():
        pytest.skip(f"needs {path}")
    return f"env -u PYTHONPATH {shlex.quote(str(path))}"


def with_pattern(pattern):
    """One of `benchmarks.patterns` between two products."""
    b = Builder()
    x = b("MatMul", b.input("x", [16, 16]), b.normal(16, 16, scale=0.25), name="first")
    return b.model(b("MatMul", pattern(b, x), b.normal(16, 16, scale=0.25), name="last"))


def wide(size=512):
    """As `small`, with weights that are too large to stay in the graph, and a sample."""
    b = Builder()
    x = b("MatMul", b.input("x", [4, size]), b.normal(size, size, scale=size**-0.5), name="first")
    y = b("MatMul", b("Tanh", x, name="act"), b.normal(size, size, scale=size**-0.5), name="last")
    return b.model(y), {"x": b.normal(4, size)}


def behind_metadata(engine, name):
    """As Ultralytics saves one."""
    text = json.dumps({"names": {0: "person"}, "stride": 32}).encode()
    Path(name).write_bytes(len(text).to_bytes(4, "little") + text + Path(engine).read_bytes())
    return name


def encoder(layers=4, loud=(), size=32):
    """Named as PyTorch's older exporter does, with a padded sample. In the `loud` layers, FP16 cannot hold a square."""
    b = Builder()
    x, mask = b.input("x", [2, 8, size]), b.input("mask", [2, 8], np.int64)
    hidden = b("Sub", 1.0, b("Cast", b("Unsqueeze", mask, [1], name="/Unsqueeze"), to=1, name="/Cast"), name="/Sub")
    bias = b("Mul", hidden, float(np.finfo(np.float32).min), name="/Mul")
    for number in range(layers):

        def node(path, *inputs, at=f"/encoder/layer.{number}", **attributes):
            return b(path.rpartition("/")[2].partition("_")[0], *inputs, name=f"{at}/{path}", **attributes)

        keys = node("attention/key/MatMul", x, b.normal(size, size, scale=1 / size))
        scores = node("attention/MatMul", x, node("attention/Transpose", keys, perm=[0, 2, 1]))
        weights = node("attention/Softmax", node("attention/Add", scores, bias))
        mixed = node("attention/output/dense/MatMul", node("attention/MatMul_1", weights, x), b.normal(size, size) / 8)
        gain = np.float32(np.where((np.arange(8) == number) & (number in loud), 200, 1))[:, None]
        x = node("Mul", node("Add", x, node("act/Tanh", mixed)), gain)
        centred = node("LayerNorm/Sub", x, node("LayerNorm/ReduceMean", x, [-1]))
        variance = node("LayerNorm/ReduceMean_1", node("LayerNorm/Pow", centred, 2.0), [-1])
        x = node("LayerNorm/Div", centred, node("LayerNorm/Sqrt", node("LayerNorm/Add", variance, 1e-3)))
    return b.model(x), {"x": b.normal(2, 8, size), "mask": np.int64(np.arange(8) < [[8], [5]])}


def in_fp16(cli, model, feeds, *more):
    """A kept run, emulated."""
    np.savez("in.npz", **feeds)
    return cli("run", saved(model), "--inputs", "in.npz", "--candidate", "emulate", "--precision", "fp16", *more)


def fault_in_a_stretch(cli, name, *more):
    """Saved outputs that lack the tensor of the node `name`, so that the advice has that name in a command."""
    model, feeds = small((name, "act", "last"))
    wrong = changed(model, "act", "Softsign")
    wrong.graph.output.append(onnx.ValueInfoProto(name="act_out"))
    results = onnxruntime.InferenceSession(wrong.SerializeToString()).run(None, feeds)
    np.savez("in.npz", **feeds)
    np.savez("out.npz", **dict(zip(("last_out", "act_out"), results, strict=True)))
    Path("my models").mkdir(exist_ok=True)
    return cli("run", saved(model, "my models/m.onnx"), "--inputs", "in.npz", "--candidate", "out.npz", *more)


def words_in_a_shell(command):
    """What bash hands to layerdiff when this is pasted."""
    stand_in = 'layerdiff() { printf "%s\\0" "$@"; }; '
    return subprocess.check_output(["bash", "-c", stand_in + command]).decode().split("\0")[:-1]
