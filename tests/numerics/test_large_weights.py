"""Large weights, a piece at a time: the results are those of the whole."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import threadpoolctl

from benchmarks import billions
from layerdiff import compare
from layerdiff.backends.ort import runtime
from layerdiff.core.vocabulary import Precision
from layerdiff.numerics import parallel
from layerdiff.numerics.formats import CHUNK, DTYPES, FORMATS, FP16, Mode, extreme_sizes, round_to, stored_in
from layerdiff.numerics.ops import KERNELS
from layerdiff.numerics.ops.base import Call
from tests.support import changed, findings, small

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("op", "attributes"), [("MatMul", {}), ("Gemm", {"transB": 1, "alpha": 0.5})])
def test_a_streamed_product_is_the_whole_one(dtype, op, attributes):
    a, b = RANDOM.standard_normal((3, 700)), RANDOM.standard_normal((700, 3100), np.float32).astype(dtype)
    b, at = b.T.copy() if attributes else b, np.array([0, 9299])
    streamed, whole = (KERNELS[op](Call(op, [a, each], attributes, 18, 1)) for each in (b, b.astype(np.float64)))
    for read in (lambda x: x.values[0], lambda x: x.spread(), lambda x: x.summed_sizes()):
        np.testing.assert_allclose(read(streamed), read(whole), rtol=0, atol=1e-11)
    np.testing.assert_array_equal(*([*each.stalled(at).values()] for each in (streamed, whole)))


def test_a_streamed_weight_is_never_in_float64_at_once():
    a, b = np.ones((1, 1024)), np.ones((1024, 16384), np.float16)
    tracemalloc.start()
    KERNELS["MatMul"](Call("MatMul", [a, b], {}, 18, 1)).spread()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * b.size / 2


@pytest.mark.parametrize("precision", [Precision.FP16, Precision.BF16])
def test_conversion_in_pieces_is_that_of_each_value(precision):
    odd = np.float32([np.nan, np.inf, -np.inf, 3.4e38, -65520, 65519, 1e-8, 1 + 2**-11, 1 + 2**-8, 0])
    values = np.concatenate([RANDOM.standard_normal(2 * CHUNK + 4, np.float32), odd]).reshape(2, -1).T
    fmt, stored = FORMATS[precision], stored_in(values, precision)
    with np.errstate(all="ignore"):
        wanted = np.where(np.isinf(values), values, np.clip(values, -fmt.largest, fmt.largest)).astype(
            DTYPES[precision]
        )
    assert stored.dtype == wanted.dtype
    np.testing.assert_array_equal(np.float32(stored), np.float32(wanted))
    np.testing.assert_array_equal(round_to(values, fmt, Mode.CLAMP), np.float32(wanted))
    assert np.isinf(round_to(values, FP16)).sum() == 4


def test_rounding_to_fp16_is_numpys_cast_at_every_tie_and_beside_it():
    steps = np.append(np.float32(np.arange(0x7C00, dtype=np.uint16).view(np.float16)), np.float32(65536))
    ties = (steps[1:] + steps[:-1]) / 2
    anything = RANDOM.integers(2**32, size=100_000, dtype=np.uint32).view(np.float32)
    values = np.concatenate([steps, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), anything])
    with np.errstate(all="ignore"):
        for signed in (values, -values):
            rounded, cast = round_to(signed, FP16), np.float32(np.float16(signed))
            np.testing.assert_array_equal(rounded, cast)
            assert (np.signbit(rounded) == np.signbit(cast))[cast == 0].all()


@pytest.mark.parametrize("dtype", [np.float64, np.float32, ">f4", np.float16, ml_dtypes.bfloat16])
def test_the_extreme_sizes_leave_out_zeros_and_what_is_no_number(dtype):
    values = np.zeros(2 * CHUNK + 1, np.float32)
    values[:4] = np.nan, np.inf, -np.inf, -0.0
    assert extreme_sizes(values.astype(dtype)) == extreme_sizes(values[:0].astype(dtype)) == (np.inf, 0)
    values[[4, 5, -1]] = -512, 3, -(2**-24)
    assert extreme_sizes(values.astype(dtype)) == (2**-24, 512)
    assert extreme_sizes(np.array(-2, dtype)) == (2, 2)


@pytest.mark.parametrize("seed", range(40))
def test_a_convolution_over_many_channels_is_the_sum_of_two_over_fewer(seed):
    random = np.random.default_rng(seed)
    rank = int(random.integers(1, 4))
    kernel, strides, dilations = random.integers(1, 4, (3, rank))
    pads = random.integers(0, 6, (2, rank))
    sizes = np.maximum((kernel - 1) * dilations + 1 - pads.sum(0), 1) + random.integers(0, 4, rank)
    padding = {"pads": pads.ravel().tolist()} if seed % 4 else {"auto_pad": "SAME_LOWER"}
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), **padding}
    x, w = random.standard_normal((2, 256, *sizes)), random.standard_normal((3, 256, *kernel))
    w.flat[0] = np.inf if seed % 5 == 0 else 1  # which makes NaN of the padding

    def convolved(channels):
        with np.errstate(invalid="ignore"):
            return KERNELS["Conv"](Call("Conv", [x[:, channels], w[:, channels]], attributes, 18, 1)).values[0]

    np.testing.assert_allclose(convolved(slice(256)), convolved(slice(128)) + convolved(slice(128, 256)), atol=1e-10)


def test_work_on_all_cores_never_searches_for_libraries(monkeypatch):
    """That search can deadlock with an import in another thread."""
    monkeypatch.setattr(threadpoolctl.ThreadpoolController, "__init__", lambda _: pytest.fail("It searched."))
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    assert parallel.each([2, 9, 4], str, lambda item: item << 20, 1 << 30, lambda *_: None, "") == ["2", "9", "4"]


def test_a_reference_that_leaves_its_weights_unpacked_gives_the_same_verdicts(monkeypatch):
    monkeypatch.setattr(runtime, "_TOO_LARGE_TO_PACK", 0)
    model, feeds = small()
    assert compare(model, feeds, candidate="ort").verdict == "match"
    wrong = compare(model, feeds, candidate="ort", candidate_model=changed(model, "act", "Sigmoid"))
    assert findings(wrong) == [("fault", ["act"])]


def test_the_large_decoder_in_small_is_sound_and_its_fault_is_named(cli, tmp_path):
    node = billions.write(tmp_path, 2, 8, size=64, inner=96, heads=4, vocabulary=40_000)
    assert cli("run", "model.onnx", "--candidate", "emulate").report["verdict"] == "rounding"
    wrong = cli("run", "model.onnx", "--candidate", "emulate", "--candidate-model", "changed.onnx")
    assert wrong.findings == [("fault", [node])]
