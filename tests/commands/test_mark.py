"""The trip to a device and back. ONNX Runtime under Polygraphy stands where the device would."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from benchmarks.diagnosis import every_tensor
from benchmarks.graphs import Builder, chain, transformer
from layerdiff.data.files import safe_name
from tests.support import FIXTURES, changed, expected, live, polygraphy, saved, small, tensors_of


def on_device(model, inputs, outputs):
    assert not polygraphy("run", model, "--onnxrt", "--load-inputs", inputs, "--save-outputs", outputs).returncode


def test_each_trip_narrows_the_stretch(cli):
    model, _ = chain(40)
    node = model.graph.node[22].name
    saved(changed(model, node, "Div"), "device.onnx")
    choice = ["--every", "8"]
    for nodes in (8, 1):
        assert cli("mark", "device.onnx", *choice, "-o", "marked.onnx").code == 0
        on_device("marked.onnx", "marked.inputs/inputs.json", "marked.json")
        result = cli("run", saved(model), "--inputs", "marked.inputs/inputs.json", "--candidate", "marked.json")
        [finding] = result.report["findings"]
        assert node in finding["nodes"] and len(finding["nodes"]) == nodes
        choice = shlex.split(finding["advice"].split("`")[1])[3:7]


def test_the_marked_model_keeps_its_versions_and_is_valid(cli):
    model, _ = transformer(0)
    model.ir_version = 9
    result = cli("mark", saved(model), "-o", "marked.onnx")
    marked = onnx.load("marked.onnx")
    onnx.checker.check_model(marked, full_check=True)
    assert (marked.ir_version, marked.opset_import, marked.graph.node) == (9, model.opset_import, model.graph.node)
    assert {each.type.tensor_type.elem_type for each in marked.graph.output} == {TensorProto.FLOAT, TensorProto.INT64}
    today, old = (shlex.split(lines[0]) for lines in list(result.report["commands"].values())[:2])
    for words, dtype in ((today, np.int64), (old, np.int32)):
        files = dict(each.split(":") for each in words[-2].removeprefix("--loadInputs=").split(","))
        assert (
            np.fromfile(files["attention_mask"], dtype).tolist()
            == [1] * 2 * model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
        )
    assert "--explicitBatch" in old and "--explicitBatch" not in today


def test_open_shapes_reach_the_commands(cli):
    Path("in.json").write_text(json.dumps([{"x": np.ones((rows, 16)).tolist()} for rows in (3, 2)]))
    text = cli("mark", saved(small()[0]), "--inputs", "in.json", "--precision", "fp32", "-o", "m.onnx").out
    assert all(each in text for each in ("--shapes=x:3x16", "--trt-min-shapes 'x:[2,16]'", "--noTF32", "first.json"))


def test_nothing_of_the_users_is_overwritten(cli):
    before = saved(small()[0]).read_bytes()
    assert cli("mark", "model.onnx", "-o", "model.onnx").code == 2 and Path("model.onnx").read_bytes() == before
    assert cli("mark", "model.onnx", "-o", "m.onnx").code == 0
    assert cli("mark", "model.onnx", "--inputs", "m.inputs/inputs.json", "-o", "m.onnx").code == 2
    assert 'Did you mean "first"' in cli("mark", "model.onnx", "--from", "frist", "-o", "m.onnx").err


def as_printed(tensors, path):
    entries = [
        f'{{ "name" : "{name}"\n, "dimensions" : "{"x".join(map(str, x.shape))}"\n'
        f', "values" : [ {", ".join(f"{value:g}" for value in x.flat)} ]\n}}'
        for name, x in tensors.items()
    ]
    Path(path).write_text("[\n" + "\n, ".join(entries) + "]\n")


def as_raw(tensors, path):
    Path(path).mkdir()
    for name, x in tensors.items():
        kind = x.dtype.name.replace("float", "fp")
        x.tofile(Path(path, f"{safe_name(name)}.output.{'.'.join(map(str, x.shape))}.{kind}.raw"))


def as_npy(tensors, path):
    Path(path).mkdir()
    for name, x in tensors.items():
        np.save(Path(path, f"{name}.npy"), x)


def as_old_polygraphy(tensors, path):
    source = "trt.json" if len(tensors) > 2 else "trt-plain.json"
    text = (FIXTURES / Path(path).parent.name / source).read_text()
    for kind in ("ndarray", "LazyArray", "IterationResult", "RunResults"):
        text = text.replace(f'"polygraphy_class": "{kind}"', f'"__polygraphy_encoded_{kind}": true')
    Path(path).write_text(text.replace("LazyArray", "LazyNumpyArray"))


@pytest.mark.parametrize("write", [as_printed, as_raw, as_npy, as_old_polygraphy])
@pytest.mark.parametrize("name", ["head-tf32", "triangle-fault"])
def test_every_form_that_comes_back(cli, name, write):
    Path(name).mkdir()
    write(tensors_of(name), f"{name}/marked")
    write(tensors_of(name, "trt-plain.json"), f"{name}/plain")
    result = cli("run", *live(name), "--candidate", f"{name}/marked", "--candidate-plain", f"{name}/plain")
    assert result.report["verdict"] == expected(name)["verdict"]
    assert result.findings == [(each["cause"], [each["node"]]) for each in expected(name)["findings"]]
    assert ("six digits" in result.text) == (write is as_printed)


def test_fp16_shows_in_the_outputs_alone(cli):
    result = cli(
        "run", *live("detector-fp16"), "--candidate", FIXTURES / "detector-fp16/trt-plain.json", "--precision", "fp32"
    )
    assert [cause for cause, _ in result.findings] == ["lower-precision"]
    assert set(result.report["emulated"]) == {"tf32", "fp16", "bf16"}


def deciding():
    """A mask and indices on the way, beside a shape and a constant."""
    b = Builder()
    x = b.input("x", [6, 16])
    kept = b("Where", b("Greater", x, b("Neg", 0.5, name="constant"), name="mask"), x, 0.0, name="kept")
    rows = b("Gather", b.normal(16, 16), b("ArgMax", kept, axis=1, keepdims=0, name="best"), name="rows")
    return b.model(b("Reshape", rows, b("Shape", x, name="shape"), name="y"))


def test_int64_and_bool_are_marked_unless_the_target_refuses_them(cli):
    report = cli("mark", saved(deciding()), "-o", "m.onnx").report
    assert report["tensors"] == ["mask_out", "kept_out", "best_out", "rows_out"]
    assert sum("--no-int64-bool" in note for note in report["notes"]) == 1
    onnx.checker.check_model("m.onnx", full_check=True)
    report = cli("mark", "model.onnx", "--no-int64-bool", "-o", "old.onnx").report
    assert report["tensors"] == ["kept_out", "rows_out"] and "--no-int64-bool" not in str(report["notes"])


def as_tensorrt_8(tensors, path):
    as_raw({name: np.int32(x) if x.dtype == np.int64 else x for name, x in tensors.items()}, path)


def by_polygraphy(_, path):
    on_device("m.onnx", "m.inputs/inputs.json", path)


@pytest.mark.parametrize("write", [as_printed, as_tensorrt_8, by_polygraphy])
def test_a_wrong_mask_and_wrong_indices_come_back(cli, write):
    faulty = changed(changed(deciding(), "best", "ArgMin"), "mask", "Less")
    np.savez("in.npz", **(feeds := {"x": Builder(1).normal(6, 16)}))
    marks = cli("mark", saved(faulty, "device.onnx"), "--inputs", "in.npz", "-o", "m.onnx").report["tensors"]
    write({name: x for name, x in every_tensor(faulty, feeds).items() if name in (*marks, "y_out")}, "marked")
    result = cli("run", saved(deciding()), "--inputs", "in.npz", "--candidate", "marked")
    assert result.findings == [("fault", ["mask"]), ("fault", ["best"])]


def one_node():
    b = Builder()
    return b.model(b("Relu", b.input("x", [4])))


@pytest.mark.parametrize(
    ("build", "choice", "advice"),
    [
        (one_node, [], "Run it on the device as it is"),
        (deciding, ["--every", "5"], "Give at most 4"),
        (deciding, ["--node", "constant"], "Choose other nodes"),
        (deciding, ["--node", "mask", "--no-int64-bool"], "Leave out --no-int64-bool"),
    ],
)
def test_marking_nothing_is_an_error_and_writes_nothing(cli, build, choice, advice):
    result = cli("mark", saved(build()), *choice, "-o", "m.onnx")
    assert result.code == 2 and advice in " ".join(result.err.split()) and not list(Path().glob("m.*"))


def trtexec_lines(result):
    """By version, the flags for the plain model."""
    return {
        re.sub(r".*(with trtexec|of TensorRT )", "", heading) or "10": shlex.split(lines[1])[2:-1]
        for heading, lines in result.report["commands"].items()
        if lines[0].startswith("trtexec")
    }


def named_as_in_tensorflow():
    b = Builder()
    rows = b("Reshape", b.input("input:0", ["n", 8]), b("Mul", b.input("size", [2], np.int64), np.int64([1, 1])))
    picked = b("Gather", b("Tanh", rows), b.input("index", [2], np.int64))
    np.savez("in.npz", **{"input:0": b.normal(2, 8), "size": [4, 4], "index": [3, 0]})
    return [saved(b.model(picked)), "--inputs", "in.npz"]


def test_a_colon_needs_no_quotes_and_a_shape_input_gets_its_values(cli):
    lines = trtexec_lines(cli("mark", *named_as_in_tensorflow(), "-o", "a:b,c.onnx"))
    assert list(lines) == ["10", "7 or 8"] and lines["10"] == [
        "--shapes=input:0:2x8,size:4x4",
        "--loadInputs=input:0:a_b_c.inputs/0-input_0.bin,index:a_b_c.inputs/2-index.bin",
    ]
    assert lines["7 or 8"][2:] == [each.replace("index.bin", "index.int32.bin") for each in lines["10"]]


@pytest.mark.parametrize(
    ("name", "flags", "wanted"),
    [
        ("mlp-int8", [], {"10": ["--int8"], "7 or 8": ["--int8"], "11": []}),
        ("head-tf32", ["--precision", "bf16"], {"10": ["--bf16"], "11": []}),
        (
            "head-tf32",
            ["--precision", "int8", "--calibration-cache", "c"],
            {"10": ["--int8", "--calib=c"], "7 or 8": ["--int8", "--calib=c"]},
        ),
        (
            "head-tf32",
            ["--like-trtexec=--builderOptimizationLevel=5 --plugins=p.so", "--workspace", "1536K"],
            {
                "10": ["--memPoolSize=workspace:1.5", "--staticPlugins=p.so", "--builderOptimizationLevel=5"],
                "7 or 8": ["--workspace=2", "--plugins=p.so"],
            },
        ),
    ],
)
def test_each_trtexec_gets_only_flags_that_it_has(cli, name, flags, wanted):
    result = cli("mark", *live(name), *flags, "-o", "m.onnx")
    usual = ("--explicitBatch", "--workspace=1024", "--loadInputs")
    assert {key: [x for x in line if not x.startswith(usual)] for key, line in trtexec_lines(result).items()} == wanted
    assert ("cannot be given the optimization level" in result.text) == ("--workspace" in flags)
    assert Path("m.layerdiff-bf16-plain.onnx").exists() == ("bf16" in flags)


def test_a_number_that_reaches_a_size_only_through_the_data_is_loaded_from_its_file(cli):
    b = Builder()
    voice = b("Gather", np.abs(b.normal(4, 8)), b.input("speaker", [1], np.int64))
    length = b("Cast", b("ReduceSum", voice, keepdims=0), to=7)
    np.savez("in.npz", speaker=[2])
    model = saved(b.model(b("Range", np.int64(0), length, np.int64(1))))
    lines = trtexec_lines(cli("mark", model, "--inputs", "in.npz", "-o", "m.onnx"))
    assert lines["10"] == ["--loadInputs=speaker:m.inputs/0-speaker.bin"]


def test_a_comma_in_a_name_is_matched_by_a_wildcard_or_reported(cli):
    b = Builder()
    result = cli("mark", saved(b.model(b("Tanh", b("Relu", b.input("a,b", [4]))))), "-o", "m.onnx")
    assert trtexec_lines(result)["10"] == ["--loadInputs=a*b:m.inputs/0-a_b.bin"]
    assert 'cannot be given "a,b" in --loadInputs' in result.text


@pytest.mark.parametrize("pin", ["a*", "*"])
def test_a_pin_that_an_old_version_would_pass_over_is_named(cli, pin):
    model, _ = small(["a1", "a2", "b"])
    like = f"--like-trtexec=--fp16 --precisionConstraints=obey --layerPrecisions={pin}:fp32"
    result = cli("mark", saved(model), like, "-o", "m.onnx")
    notes, lines = " ".join(result.report["notes"]), trtexec_lines(result)
    assert f"--layerPrecisions={pin}:fp32" in lines["10"] and ("8.6" in lines) == (pin != "*")
    assert ('8.6 cannot be given the wildcard in "a*"' in notes) == (pin != "*")
    assert ("8.6, use the first two trtexec commands" in notes) == (pin == "*")


def selecting():
    b = Builder()
    x = b("Sigmoid", b.input("x", [2, 8]), name="s")
    found = b("Transpose", b("NonZero", b("Greater", x, 0.5)), name="found")
    np.savez("in.npz", **(feeds := {"x": b.normal(2, 8)}))
    return (model := b.model(b("ReduceSum", b("GatherND", x, found), name="y"))), every_tensor(model, feeds)


@pytest.mark.parametrize("version", ["10.3", "10.4", "wrong"])
def test_an_output_whose_shape_depends_on_the_data(cli, version):
    model, tensors = selecting()
    found = tensors["found_out"][::-1] if version == "wrong" else tensors["found_out"]
    as_printed({"s_out": tensors["s_out"], "found_out": found, "y_out": tensors["y_out"]}, "out.json")
    values = "" if version == "10.3" else rf"Final shape is {len(found)}x2 reported by the output allocator.\n\1"
    old = rf'"{len(found)}x2"\n, "values" : \[ ([^\]]*)'
    Path("out.json").write_text(re.sub(old, rf'"-1x2"\n, "values" : [ {values}', Path("out.json").read_text()))
    report = cli("run", saved(model), "--inputs", "in.npz", "--candidate", "out.json").report
    assert ("found" in [each["node"] for each in report["layers"]]) == (version != "10.3")
    assert (report["verdict"] == "match") == (version != "wrong")


@pytest.mark.parametrize("length", [125, 140, 200])
@pytest.mark.parametrize("shortens", [False, True])
def test_long_names_of_raw_files(cli, length, shortens):
    """From 10.13 on, trtexec keeps 73 characters at each end of the whole name."""
    model, feeds = small(["/" + "a" * (length - 6) + str(number) for number in range(3)])
    Path("dump").mkdir()
    for name, x in {**every_tensor(model, feeds), **feeds}.items():
        file = f"{name.replace('/', '_')}.{'input' if name in feeds else 'output'}.4.16.fp32.raw"
        x.tofile(Path("dump", f"{file[:73]}...{file[-73:]}" if shortens and len(file) > 150 else file))
    report = cli("run", saved(model), "--inputs", "dump", "--candidate", "dump").report
    assert (report["verdict"], len(report["layers"])) == ("match", 3)
