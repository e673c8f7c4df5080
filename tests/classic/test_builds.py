"""Our own build, and the commands that we print for it, in each version's real bindings."""

import contextlib
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks.graphs import Builder
from layerdiff.backends import select
from layerdiff.backends.base import Request
from layerdiff.backends.recipes import Expectation, Reproduced
from layerdiff.backends.tensorrt.release import Release
from layerdiff.core.errors import BackendError
from layerdiff.core.options import Options
from layerdiff.data import encode
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph import files
from layerdiff.graph.retype import retype
from layerdiff.hosts.host import ThisHost
from tests.classic.conftest import only
from tests.support import changed, saved, small

FEED = {"x": Builder(1).normal(3, 16)}
SCALES = "TRT-8601-EntropyCalibration2\nx: 3d000000\n"


def mixed():
    """FP16, but for one node."""
    files.save(retype(files.load(small()[0]), "fp16", Path("weights").absolute(), ["act"]), Path("mixed.onnx"))
    return onnx.load("mixed.onnx")


def quantized(zero=None):
    b, zero = Builder(opset=21), np.int8(0) if zero is None else zero
    operands = (
        b("DequantizeLinear", b("QuantizeLinear", value, 0.03, zero), 0.03, zero)
        for value in (b.input("x", ["rows", 16]), b.normal(16, 16))
    )
    return b.model(b("Tanh", b("MatMul", *operands, name="first"), name="act"))


@contextlib.contextmanager
def opened(**options):
    with contextlib.closing(Scratch()) as scratch:
        runtime = select.open_candidate("trt", Options(**options), scratch, ThisHost())
        with contextlib.closing(runtime):
            yield runtime, Store.write(scratch.new("inputs"), [FEED.items()])


def polygraphy_line(commands, version):
    """That of the plain model, under the heading for this version."""
    own = f"or with Polygraphy and TensorRT {'11' if version == '11.4' else version}"
    return commands.get(own, commands["or with Polygraphy"])[-1]


def comparable(build):
    """Polygraphy cannot set a layer's output type, which follows the layer's precision anyway."""
    assert all(set(types) == {build["precisions"][name]} for name, types in build["output_types"].items())
    return {**build, "output_types": None}


# For the FP32, the mixed FP16 and the Q/DQ model: the flags besides TF32. None is a strongly typed build.
FLAGS = {
    "8.6": {
        None: ["", "FP16 OBEY_PRECISION_CONSTRAINTS", "INT8"],
        "fp32": ["", "", "INT8"],
        "fp16": ["FP16", "FP16", "FP16 INT8"],
    },
    "10": {
        None: ["", None, "INT8"],
        "fp32": ["", "", "INT8"],
        "fp16": ["FP16", "FP16", "FP16 INT8"],
        "bf16": ["BF16", "BF16 FP16", "BF16 INT8"],
    },
}


def test_the_printed_commands_build_what_we_do(classic, cli):
    np.savez("in.npz", **FEED)
    Path("inputs.json").write_text(encode.polygraphy_inputs([FEED]))
    paths = [saved(model, f"{at}.onnx") for at, model in enumerate((small()[0], mixed(), quantized()))]
    table, cases, own, lines = FLAGS.get(classic.version.replace("10.3", "10").replace("10.16", "10")), [], [], []
    for precision in (None, "fp32", "tf32", "fp16", "bf16")[: 4 if classic.version == "8.6" else None]:
        with opened(precision=precision) as (runtime, inputs):
            side = runtime.traits.side
            assert runtime._library.release == Release.numbered(side.version)
            for at, path in enumerate(paths):
                model, name = files.load(path), f"{precision}-{at}.onnx"
                runtime.run(Request(model, inputs))
                flags = ["--precision", precision] if precision else []
                commands = cli("mark", path, "--inputs", "in.npz", *flags, "-o", f"m{name}").report["commands"]
                files.save(prepared := runtime.prepared(model), Path(name))
                recipe = select.recipe_for(side, Expectation(Reproduced(prepared, inputs, runtime.settings.options)))
                lines += [polygraphy_line(commands, classic.version), recipe.command.replace("model.onnx", name)]
                cases.append((precision, at))
        own += classic.builds()
    printed = list(map(comparable, classic.polygraphy(*lines)))
    for (precision, at), build, marking, reproducing in zip(cases, own, printed[::2], printed[1::2], strict=True):
        assert comparable(build) == marking == reproducing, (precision, at)
        wanted = table["fp32" if precision == "tf32" else precision][at] if table else None
        assert build["strongly_typed"] == (wanted is None), (precision, at)
        assert build["flags"] == (wanted or "").split() + ["TF32"] * (precision != "fp32"), (precision, at)
        assert build["precisions"] == ({"act": "FLOAT"} if "OBEY" in (wanted or "") else {})
        if classic.version == "11.4" and precision and at < 2:
            assert build["weights"] == [{"fp16": "HALF", "bf16": "BF16"}.get(precision, "FLOAT")]


@only("8.6")
def test_a_version_without_bf16_says_so(classic, cli):
    result = cli("run", saved(small()[0]), "--candidate", "trt", "--precision", "bf16")
    assert result.code == 3 and "TensorRT 8.6 has no BF16" in result.err


@only("10.3")
def test_fp8_codes_are_strongly_typed_and_get_no_int8_flag(classic):
    with opened() as (runtime, inputs):
        runtime.run(Request(files.load(quantized(np.zeros((), "float8_e4m3fn"))), inputs))
    [build] = classic.builds()
    assert build["strongly_typed"] and build["flags"] == ["TF32"]


COMMAND = (
    "trtexec --onnx=m.onnx --fp16 --int8 --calib=scales.cache --noTF32 --precisionConstraints=prefer "
    "--layerPrecisions=*:fp16,act:fp32 --layerOutputTypes=act:fp32 --inputIOFormats=fp16:chw --minShapes=x:1x16 "
    "--optShapes=x:4x16 --maxShapes=x:8x16 --memPoolSize=workspace:512,dlaSRAM:1 --sparsity=enable "
    "--builderOptimizationLevel=5 --useDLACore=0 --allowGPUFallback --staticPlugins=./libm.so --saveEngine=m.plan"
)


def files_of_the_command():
    Path("scales.cache").write_text(SCALES)
    Path("libm.so").symlink_to(next(Path(np.__file__).parent.rglob("_umath_linalg*.so")))
    np.savez("in.npz", **FEED)


@only("8.6", "10.3", "10.16")
def test_like_trtexec_builds_what_it_says_and_prints_the_same(classic, cli):
    files_of_the_command()
    with opened(like_trtexec=COMMAND) as (runtime, inputs):
        runtime.run(Request(model := files.load(saved(small()[0])), inputs))
        assert runtime.departures(model) == [] and runtime.traits.formats == {"fp16", "int8"}
    [build] = classic.builds()
    assert build == {
        "flags": ["FP16", "GPU_FALLBACK", "INT8", "PREFER_PRECISION_CONSTRAINTS", "SPARSE_WEIGHTS"],
        "strongly_typed": False,
        "precisions": {"first": "HALF", "act": "FLOAT", "last": "HALF"},
        "output_types": {"act": ["FLOAT"]},
        "tensors": {"x": "HALF", "last_out": "FLOAT"},
        "weights": ["FLOAT"],
        "profiles": [{"x": [[1, 16], [4, 16], [8, 16]]}],
        "pools": {"WORKSPACE": 512 << 20, "DLA_MANAGED_SRAM": 1 << 20},
        "level": 5,
        "dla": 0,
        "scales": SCALES,
        "tf32_override": "0",
    }
    commands = cli("mark", "model.onnx", "--inputs", "in.npz", "--like-trtexec", COMMAND, "-o", "m.onnx").report
    [printed] = classic.polygraphy(line := polygraphy_line(commands["commands"], classic.version))
    assert comparable(printed) == comparable(build) and "--plugins ./libm.so" in line
    assert Path("scales.cache").read_text() == SCALES


@only("11.4")
def test_a_version_without_the_flags_names_them_and_passes_nothing(classic, cli):
    files_of_the_command()
    result = cli("run", saved(small()[0]), "--inputs", "in.npz", "--like-trtexec", f"{COMMAND} --tacticSources=-CUDNN")
    assert result.report["verdict"] == "inconclusive" and "built without --int8 and --calib" in result.text
    for words in ("has no --fp16", 'but for 1 pinned node ("act")', "--inputIOFormats", "--tacticSources=-CUDNN"):
        assert words in " ".join(result.report["setup"])
    assert {each["node"]: each["arithmetic"] for each in result.report["layers"]}["act"] == "fp32"
    assert {(each["level"], *each["weights"]) for each in classic.builds()} == {(5, "HALF")}


@only("10.3")
@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("--fp16", 0, None),
        ("--best", 4, "trtexec makes up the scales"),
        ("--sparsity=force", 4, "half of the weights"),
        ("--fp16 --layerPrecisions=act:fp32", 0, "Without --precisionConstraints"),
        ("--fp16 --precisionConstraints=obey --layerPrecisions=atc:fp32", 0, 'no node matches "atc"'),
    ],
)
def test_what_trtexec_would_get_wrong_is_said(classic, cli, flags, code, words):
    np.savez("in.npz", **FEED)
    result = cli("run", saved(small()[0]), "--inputs", "in.npz", f"--like-trtexec={flags}")
    assert result.code == code and (words in result.text if words else not result.report["setup"])
    assert not any(build["precisions"] or "INT8" in build["flags"] for build in classic.builds())


@only("10.3")
def test_a_dla_core_is_chosen_or_refused(classic):
    for core in (1, 2):
        outcome = pytest.raises(BackendError, match="has 2") if core == 2 else contextlib.nullcontext()
        with opened(like_trtexec=f"--useDLACore={core}") as (runtime, inputs), outcome:
            runtime.run(Request(files.load(small()[0]), inputs))
    [build] = classic.builds()
    assert (build["dla"], build["flags"]) == (1, ["DIRECT_IO", "FP16", "PREFER_PRECISION_CONSTRAINTS", "TF32"])


@only("8.6")
def test_the_description_and_its_files_cross_a_link(classic, cli):
    files_of_the_command()
    far = shlex.join(["env", f"PYTHONPATH={os.pathsep.join(classic.paths)}", sys.executable])
    flags = ["inspect", saved(small()[0]), "--inputs", "in.npz", "--like-trtexec", COMMAND]
    assert cli(*flags).code == cli(*flags, "--candidate-python", far).code == 0
    here, there = classic.builds()
    assert here == there and there["scales"] == SCALES


@only("8.6")
def test_a_saved_run_goes_on_to_a_reproducer_with_its_build(classic, cli):
    like = "--like-trtexec=--fp16 --builderOptimizationLevel=1 --minShapes=x:1x16 --optShapes=x:3x16"
    model = small()[0]
    assert cli("run", saved(model), like, "--candidate-model", saved(changed(model, "act", "Softsign"), "b.onnx")).code
    result = cli("bisect", "--repro", "repro")
    assert result.findings == [("fault", ["act"])] and {each["level"] for each in classic.builds()} == {1}
    assert "--trt --tf32 --fp16 --builder-optimization-level 1 " in result.report["reproducer"]["command"]
