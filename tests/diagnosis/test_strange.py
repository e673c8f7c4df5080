"""Graphs that nobody wrote with layerdiff in mind."""

import functools
import importlib

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import conformance, extremes, tangles
from benchmarks.graphs import FAMILIES
from layerdiff import compare
from layerdiff.graph import files
from tests.support import saved

_CASES = ("averagepool_2d_ceil", "triu_neg", "lstm_with_peepholes")


@functools.cache
def cases():
    for name in ("averagepool", "trilu", "lstm"):  # importing one registers its cases
        importlib.import_module(f"onnx.backend.test.case.node.{name}")
    return {case.name: case for case in onnx.backend.test.case.node._NodeTestCases}


@pytest.mark.parametrize("name", _CASES)
def test_a_conformance_case(name):
    case = cases()[f"test_{name}"]
    result = conformance.trial("ort", case.name, case.model, *case.data_sets[0], case.atol, case.rtol)
    assert not conformance.is_miss(result), result


def test_the_pool_that_onnx_expects_differs_from_onnx_runtimes_by_convention():
    case = cases()["test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"]
    [x], [y] = case.data_sets[0]
    np.savez("expected.npz", y=y)
    assert [each.cause for each in compare(case.model, {"x": x}, candidate="expected.npz").findings] == ["convention"]
    assert compare(case.model, {"x": x}, candidate="ort").verdict == "match"


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_raises_no_alarm(seed):
    assert tangles.alarms(tangles.trial(seed)) == []


@pytest.mark.parametrize("values", ["constant", "flat", "outliers"])
def test_values_that_strain_a_kernel_raise_no_alarm(values):
    assert extremes.trial(values, "ort", "fp32") == ("match", [])


@given(st.sampled_from(sorted(FAMILIES)), st.integers(0, 3))
def test_streaming_the_weights_out_changes_nothing(tmp_path, family, seed):
    model, _ = FAMILIES[family](seed)
    loaded = files.load(saved(model), tmp_path / f"{family}{seed}")
    assert loaded.proto.ByteSize() < model.ByteSize()
    files.save(loaded, tmp_path / "again.onnx")
    again = onnx.load(tmp_path / "again.onnx")
    assert again == model and np.array_equal(
        loaded.weight("w0"), onnx.numpy_helper.to_array(model.graph.initializer[0])
    )
