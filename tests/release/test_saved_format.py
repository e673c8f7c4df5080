"""Saved-run format 1: what is written has the release's keys, and what the release wrote is read whole."""

import json
import shutil
import struct
from pathlib import Path

from tests.support import FIXTURES, changed, recorded, saved, small


def index_of(folder):
    return json.loads(Path(folder, "run.json").read_text())


def test_a_run_is_written_with_the_keys_of_format_1(cli):
    cli("run", *recorded("triangle-fault"), "--save", "kept")
    ours, theirs = index_of("kept"), index_of(FIXTURES / "saved-run-1")
    assert ours.keys() == theirs.keys() and ours["format"] == 1
    assert ours["origin"].keys() == theirs["origin"].keys()
    assert all(each.keys() == {"size", "modified", "checksum"} for each in ours["origin"]["files"].values())
    for role, side in theirs["sides"].items():
        assert ours["sides"][role].keys() == side.keys()
        assert ours["sides"][role]["trace"].keys() == side["trace"].keys()
    assert ours["sides"]["reference"]["assumed"] == theirs["sides"]["reference"]["assumed"]
    # The fixture was a live run. Of a recording less is known, so two formats cannot be ruled out.
    assert ours["sides"]["candidate"]["assumed"] == theirs["sides"]["candidate"]["assumed"] | {
        "presumed": ["fp16", "bf16"]
    }


def test_every_argument_is_kept_under_its_name_and_repeated(cli):
    model = small()[0]
    saved(model), saved(changed(model, "act", "Softsign"), "other.onnx")
    Path("scales.cache").write_text(f"TRT-8600\nx: {struct.pack('>f', 0.5).hex()}\n")
    Path("plugin.so").write_text("unused by this candidate")
    flags = (
        "--candidate ort --reference ort:plain --candidate-model other.onnx --precision fp32 --atol 9 --rtol 0.5 "
        "--max-error 0.25 --allow act --shapes x:2x16 --samples 2 --seed 7 --min-shapes x:1x16 --opt-shapes x:2x16 "
        "--max-shapes x:3x16 --workspace 1K --plugins plugin.so --calibration-cache scales.cache --timeout 99 "
        "--memory 1G --max-builds 50"
    )
    first = cli("bisect", "model.onnx", *flags.split(), "--save", "kept").report
    index = index_of("kept")
    assert index["origin"]["arguments"] == {
        "model": "../model.onnx",
        "candidate": "ort",
        "reference": "ort:plain",
        "candidate_model": "../other.onnx",
        "precision": "fp32",
        "atol": 9,
        "rtol": 0.5,
        "max_error": 0.25,
        "allow": ["act"],
        "shapes": {"x": [2, 16]},
        "samples": 2,
        "seed": 7,
        "min_shapes": {"x": [1, 16]},
        "opt_shapes": {"x": [2, 16]},
        "max_shapes": {"x": [3, 16]},
        "workspace": 1024,
        "plugins": ["../plugin.so"],
        "calibration_cache": "../scales.cache",
        "timeout": 99,
        "memory": 2**30,
        "max_builds": 50,
    }
    assert index["sides"]["candidate"]["assumed"]["scales"] == {"x": 0.5}
    assert cli("bisect", "--run", "kept").report == first


def test_saved_outputs_and_inputs_are_kept_as_paths(cli):
    shutil.copytree(FIXTURES / "head-tf32", "case")
    flags = "--inputs case/inputs.json --candidate case/trt.json --candidate-plain case/trt-plain.json --save kept"
    cli("run", "case/model.onnx", *flags.split())
    assert index_of("kept")["origin"]["arguments"] == {
        "model": "../case/model.onnx",
        "inputs": "../case/inputs.json",
        "candidate": "../case/trt.json",
        "candidate_plain": "../case/trt-plain.json",
    }
    assert cli("bisect", "--run", "kept").report["verdict"] == "rounding"
