"""The parts that need no TensorRT."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerdiff.backends import select
from layerdiff.backends.tensorrt.layouts import LAYOUTS
from layerdiff.backends.tensorrt.plan import Plan
from layerdiff.backends.tensorrt.plan_file import read_engine
from layerdiff.backends.tensorrt.release import EIGHT
from layerdiff.core.options import Options
from layerdiff.core.vocabulary import Precision
from layerdiff.data.scratch import Scratch
from layerdiff.graph import files
from layerdiff.graph.retype import retype
from layerdiff.hosts.host import ThisHost
from tests.support import FIXTURES, behind_metadata, small


@given(st.sampled_from(sorted(LAYOUTS)), st.lists(st.integers(1, 9), max_size=5))
def test_a_tensor_comes_back_from_each_format(name, shape):
    array = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
    packed = LAYOUTS[name].pack(array)
    assert np.count_nonzero(packed) == array.size and packed.size % LAYOUTS[name].vector == 0
    assert np.array_equal(LAYOUTS[name].unpack(np.append(packed, 7), shape), array)


def test_precision_comes_before_the_command_and_before_the_models_types():
    plans = [Plan(EIGHT, Options(like_trtexec="--noTF32 --fp16"), each) for each in (Precision.FP16, Precision.TF32)]
    assert [plan.formats for plan in plans] == [{"fp16"}, {"tf32"}]
    model = retype(files.load(small()[0]), Precision.BF16, Path("weights").absolute())
    assert [Plan(EIGHT, Options(), each).lacks(model) for each in (None, Precision.FP32)] == ["bf16", None]


def test_only_json_of_the_stated_length_is_metadata():
    Path("plan").write_bytes(b"ftrt engine")
    Path("odd").write_bytes(odd := b"\x05\0\0\0{oops ftrt")
    assert read_engine(Path(behind_metadata("plan", "a.bin"))) == b"ftrt engine" and read_engine(Path("odd")) == odd
    assert select.is_engine(Path("a.bin")) and not select.is_engine(Path("odd"))


@pytest.mark.parametrize(
    ("converted_to", "quantized", "given_options", "wanted"),
    [
        (Precision.FP16, False, {}, {"trt_fp16_enable": "True"}),
        (Precision.FP16, False, {"trt_fp16_enable": "False"}, {"trt_fp16_enable": "False"}),
        (Precision.FP32, True, {}, {"trt_int8_enable": "True"}),
        (None, False, {}, {}),
    ],
)
def test_the_tensorrt_provider_is_switched_to_what_fix_builds(converted_to, quantized, given_options, wanted):
    model = files.load(FIXTURES / "mlp-int8/model.onnx" if quantized else small()[0])
    with contextlib.closing(Scratch()) as scratch:
        options = Options(provider_options=given_options)
        with contextlib.closing(select.open_candidate("ort:tensorrt", options, scratch, ThisHost(), converted_to)) as x:
            assert x._options_for(model) == wanted
            assert bool(x.caveats_of_a_mix()) == (wanted.get("trt_fp16_enable") == "True")
