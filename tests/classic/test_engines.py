"""Engines that someone else built, through the real bindings and Polygraphy's real runner."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.graphs import Builder
from layerdiff.data import encode
from tests.classic.conftest import only
from tests.support import behind_metadata, saved, small


def built(classic, model, *flags, name="m.engine"):
    classic.polygraphy(*(f"polygraphy convert {saved(model)} --convert-to trt -o {name} {each}" for each in flags))
    return name


def test_open_shapes_a_second_profile_and_metadata(classic, cli):
    shapes = "--trt-min-shapes x:[{0},16] --trt-opt-shapes x:[{0},16] --trt-max-shapes x:[{1},16]"
    engine = behind_metadata(built(classic, small()[0], f"{shapes.format(1, 2)} {shapes.format(5, 8)}"), "yolo.bin")
    assert cli("inspect", engine).report["layer_shares"] == {"fp32": 1}
    for rows, code in (((6, 1, 8), 0), ((1, 3), 2)):
        Path("in.json").write_text(encode.polygraphy_inputs([{"x": Builder(x).normal(x, 16)} for x in rows]))
        result = cli("run", "model.onnx", "--inputs", "in.json", "--candidate", engine)
        assert result.code == code
    assert '"x" is 3x16, and profile 1 goes from 5x16 to 8x16' in " ".join(result.err.split())


def picture():
    b = Builder()
    np.savez("in.npz", x=np.round(b.normal(2, 3, 4, 5) * 16) / 32)
    return b.model(b("Concat", b("Neg", b.input("x", [2, 3, 4, 5])), b("Abs", "x"), axis=1, name="y"))


@only("10.3")
def test_vectorized_bindings_are_packed_and_unpacked(classic, cli):
    pairs = [("CHW4", "HWC8"), ("HWC", "CHW16"), ("CHW16", "HWC"), ("HWC16", "CHW32"), ("DLA_LINEAR", "LINEAR")]
    built(classic, picture(), *(f"--tensor-formats x:[{x}] y_out:[{y}] -o {x}.engine" for x, y in pairs))
    results = [cli("run", "model.onnx", "--inputs", "in.npz", "--candidate", f"{x}.engine") for x, _ in pairs]
    assert [each.report["outputs"][0]["rel_l2"] for each in results[:-1]] == [0] * 4
    assert results[-1].code == 2 and "DLA_LINEAR" in results[-1].err


@only("8.6")
def test_int8_bindings_need_their_scales(classic, cli):
    engine = built(classic, picture(), "--tensor-dtypes x:int8 y_out:int8 --tensor-formats x:[CHW4]")
    flags = ["model.onnx", "--inputs", "in.npz", "--candidate", engine]
    result = cli("run", *flags)
    assert result.code == 2 and "--calibration-cache" in result.err
    Path("scales").write_text("TRT-8601-EntropyCalibration2\nx: 3d000000\ny_out: 3d000000\n")
    assert cli("run", *flags, "--calibration-cache", "scales").report["outputs"][0]["rel_l2"] == 0


def reshaping():
    b = Builder()
    return b.model(b("Relu", b("Reshape", b.input("x", [4, 4]), b.input("size", [2], np.int64)), name="act"))


@only("8.6", "10.16")
@pytest.mark.parametrize("fails", [False, True])
def test_timing_keeps_a_shape_input_and_notices_a_failed_run(classic, cli, monkeypatch, fails):
    if fails:
        monkeypatch.setenv("FAILS_AFTER", "3")
    result = cli("inspect", saved(reshaping()), "--like-trtexec=--shapes=size:2x8", "--profile")
    assert classic.builds()[0]["profiles"][0]["size"] == [[2, 8]] * 3
    assert (
        (result.code == 3 and "to be timed" in " ".join(result.err.split())) if fails else result.report["latency_ms"]
    )
