"""A trtexec command line: read, and written again."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerdiff.backends.tensorrt.commands import trtexec_flags
from layerdiff.backends.tensorrt.release import EIGHT, TEN
from layerdiff.core.build import BOUNDS, POOLS, Build, entry_for
from layerdiff.core.options import Options
from layerdiff.core.trtexec import read_trtexec
from tests.support import saved, small


@pytest.mark.parametrize(
    "text",
    [
        "--fp16 --shapes=input:0:1x3",
        "/usr/src/tensorrt/bin/trtexec --onnx=m.onnx \\\n  --fp16 --shapes=\\'input:0\\':1x3 --verbose 2>&1 | tee log",
        "&&&& PASSED TensorRT.trtexec [TensorRT v8601] # trtexec --fp16 \"--shapes='input:0':1x3\" --saveEngine=e",
        'C:\\TensorRT\\trtexec.exe --onnx="C:\\my models\\m.onnx" ^\n --fp16 --shapes=input:0:1x3 > log.txt',
    ],
)
def test_a_command_is_read_as_it_was_typed_or_logged(text):
    command, shapes = read_trtexec(text), {"input:0": (1, 3)}
    assert command.build == Build(precisions=["fp16"], shapes=dict.fromkeys(BOUNDS, shapes), **EMPTY)
    assert (command.run_shapes, command.unread) == (shapes, [])


EMPTY = {"input_types": [], "output_types": [], "plugins": []}


@pytest.mark.parametrize(
    ("text", "precisions", "precision"),
    [
        ("trtexec", [], None),
        ("--noTF32", [], "fp32"),
        ("NVIDIA_TF32_OVERRIDE=0 trtexec --onnx=m", [], "fp32"),
        ("--best", ["fp16", "bf16", "int8"], "fp16"),
        ("--int8 --fp16 --calib=c", ["fp16", "int8"], "int8"),
        ("--fp16 --stronglyTyped", [], None),
        ("--useDLACore=0", ["fp16"], "fp16"),
        ("--useDLACore=0 --int8", ["int8"], None),
    ],
)
def test_the_precisions_that_a_command_implies(text, precisions, precision):
    assert (read_trtexec(text).build.precisions, Options(like_trtexec=text).precision) == (precisions, precision)


def test_what_cannot_be_honoured_is_left_by_name():
    left = ["--fp61", "--device=1", "--profile=1", "--minShapes=x:9", "--inputIOFormats=int8:chw4"]
    assert sorted(read_trtexec(" ".join(["--minShapes=x:1", *left, "--dumpProfile"])).unread) == sorted(left)


def test_an_option_of_our_own_comes_first():
    options = Options(like_trtexec="--fp16 --workspace=64 --maxShapes=x:8 --plugins=C:\\a.dll", workspace="1G")
    assert (options.workspace, options.min_shapes, options.plugins) == (2**30, {"x": (8,)}, ("C:\\a.dll",))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--like-trtexec", "--shapes x:1"], "--flag=VALUE"),
        (["--like-trtexec", "--shapes=x:1,3"], "NAME:VALUE"),
        (["--like-trtexec", "--layerPrecisions=a:half"], "none of fp32"),
        (["--like-trtexec", "--useDLACore=one"], "cannot be read"),
        (["--like-trtexec", "'--fp16"], "not closed"),
        (["--like-trtexec", "fp16"], "has no flag"),
        (["--like-trtexec", "--loadEngine=a.plan"], "as --candidate"),
        (["--like-trtexec", "--fp16", "--candidate", "ort"], "makes none"),
    ],
)
def test_bad_input(cli, flags, words):
    result = cli("run", saved(small()[0]), *flags)
    assert result.code == 2 and words in " ".join(result.err.split())


@pytest.mark.no_gpu
def test_it_names_tensorrt_so_no_emulation_takes_its_place(cli):
    assert cli("run", saved(small()[0]), "--like-trtexec", "trtexec --fp16").code == 3


def test_a_name_comes_before_a_wildcard_which_is_the_only_special_character():
    pins = {"/a*b": 1, "/ab": 2, "[x]?": 3}
    assert [entry_for(pins, name) for name in ("/ab", "/a/b", "/abc", "[x]?", "xy")] == [2, 1, None, 3, None]


NAMES = st.text("ab/:._0", min_size=1, max_size=6)
TYPES = st.sampled_from(["fp32", "fp16"])
SHAPES = st.dictionaries(NAMES, st.lists(st.integers(0, 9), min_size=1, max_size=3).map(tuple), min_size=1)
BUILDS = st.builds(
    Build,
    precisions=st.sampled_from([["fp16"], ["int8"], ["fp16", "int8"]]),
    tf32=st.booleans(),
    constraints=st.sampled_from([None, "obey", "prefer"]),
    layer_precisions=st.dictionaries(NAMES, TYPES),
    layer_output_types=st.dictionaries(NAMES, st.lists(TYPES, min_size=1)),
    input_types=st.lists(TYPES),
    output_types=st.lists(TYPES),
    shapes=SHAPES.map(lambda shapes: dict.fromkeys(BOUNDS, shapes)),
    pools=st.dictionaries(st.sampled_from(list(POOLS)), st.integers(1, 2**22).map(lambda kib: kib << 14)),
    plugins=st.lists(NAMES),
    calibration_cache=st.none() | NAMES,
    sparse_weights=st.booleans(),
    optimization_level=st.none() | st.integers(0, 5),
    dla_core=st.none() | st.integers(0, 1),
)


@given(BUILDS, st.sampled_from([EIGHT, TEN]))
def test_what_is_written_reads_back_the_same(build, release):
    flags = trtexec_flags(build, release)
    command = read_trtexec(" ".join(flags.words))
    assert (command.build, command.unread, flags.lacking) == (build, [], [])
