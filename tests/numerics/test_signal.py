"""Fourier transforms and windows."""

import numpy as np
import pytest
from numpy import float32, int64

from tests.numerics.support import Use, assert_tells_apart, conforms, normal

SIGNALS = {
    "noise": lambda length: normal(4, length, 1),
    "tone": lambda length: float32(np.sin(np.outer([0.1, 0.7, 1.9, 3], np.arange(length))))[..., None],
    "constant": lambda length: 1 + normal(4, length, 1) / 100,
    "click": lambda length: normal(4, length, 1) * (np.arange(length) == length - 2)[:, None],
}


@pytest.mark.parametrize("op", ["DFT", "STFT", "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix"])
def test_conformance(op):
    assert conforms(op, op.lower()) == []


@pytest.mark.parametrize("length", [20, 64, 400, 1000, 4096])
@pytest.mark.parametrize("kind", SIGNALS)
def test_a_transform_of_any_length(length, kind):
    use = Use("DFT", SIGNALS[kind](length), opset=17)
    assert_tells_apart(use, use.by_runtime() * float32(1.0001 if length in (20, 64, 4096) else 1.003))


def test_only_a_length_that_is_no_power_of_two_may_err_as_bluesteins_algorithm_does():
    use = Use("DFT", normal(4, 400, 1), opset=17)
    judgement = use.judgement(use.by_runtime())
    assert judgement.detail == "rounded angles" and not judgement.coarse
    other = use.but(normal(4, 256, 1))
    assert other.is_fault(other.exact() + (use.by_runtime() - use.exact())[:, :256])


@pytest.mark.parametrize("length", [10, 16, 24])
def test_an_inverse_is_cut_or_padded_to_its_length(length):
    use = Use("DFT", normal(16, 3, 2), int64(length), int64(0), inverse=1)
    assert_tells_apart(use, use.but(inverse=0).by_runtime() / length)


@pytest.mark.parametrize("length", [20, 400, 512])
def test_stft(length):
    torch = pytest.importorskip("torch")
    x, window = normal(2, 4000, 1), float32(np.hanning(length))
    use = Use("STFT", x, int64(160), window)
    assert_tells_apart(use, use.but(x, int64(160), float32(np.hanning(length + 1)[:-1])).by_runtime())
    signal, window = torch.from_numpy(x[..., 0]).double(), torch.from_numpy(window).double()
    theirs = torch.stft(signal, length, 160, window=window, center=False, return_complex=True)
    np.testing.assert_allclose(use.exact(), torch.view_as_real(theirs.mT).numpy(), atol=1e-11)


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("size", [20, 4000])
def test_a_window(op, size):
    use = Use(op, int64(size))
    assert_tells_apart(use, use.but(periodic=0).by_runtime())


def test_mel_weights():
    use = Use("MelWeightMatrix", int64(80), int64(400), int64(16000), float32(0), float32(8000))
    assert_tells_apart(use, use.but(*use.operands[:4], float32(7990)).by_runtime())
