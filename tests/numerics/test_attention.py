"""Attention gives what ONNX defines. Honest arithmetic fits its allowance, and a small fault does not."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from layerdiff.core.vocabulary import Precision
from layerdiff.judge.judgement import Event
from layerdiff.numerics.formats import BF16, FP16, FP32, TF32, Mode, round_to
from layerdiff.numerics.ops import KERNELS, dot_product
from layerdiff.numerics.ops.base import Call, Unsupported
from tests.numerics.one_node import CPU, OneNode, normal

Q, K, V = normal(2, 4, 5, 8), normal(2, 2, 7, 8), normal(2, 2, 7, 6)
PAST = normal(2, 2, 3, 8), normal(2, 2, 3, 6)
ALL = (True,) * 4


def attention(*operands, **more):
    return OneNode("Attention", *operands, domain="", **more)


def flat(x):
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


FORMS = {
    "grouped": ((Q, K, V), {"scale": 0.2}),
    "3-D": ((flat(Q), flat(K), flat(V)), {"q_num_heads": 4, "kv_num_heads": 2, "outputs": ALL}),
    "causal": ((Q, K, V), {"is_causal": 1}),
    "past": ((Q, K, V, normal(5, 10), *PAST), {"is_causal": 1, "outputs": ALL, "qk_matmul_output_mode": 2}),
    "softcap": ((Q, K, V, normal(4, 5, 7)), {"softcap": 1.5, "outputs": ALL, "qk_matmul_output_mode": 1}),
    "rows with no key": ((Q, K, V, normal(2, 1, 5, 7) > 1), {"outputs": ALL, "qk_matmul_output_mode": 3}),
    "short mask": ((Q, K, V, normal(5, 6), None, None, np.int64([6, 3])), {"is_causal": 1}),
    "window": ((Q, K, V, None, *PAST), {"left_window_size": 2, "right_window_size": 1, "outputs": ALL[:3]}),
    "window in a cache": ((Q, K, V, None, None, None, np.int64([7, 5])), {"left_window_size": 1, "is_causal": 1}),
}


@pytest.mark.skipif(onnx.defs.get_schema("Attention").since_version < 25, reason="ONNX has corrected it since")
@pytest.mark.parametrize("block", [16, 80, 1 << 18])
@pytest.mark.parametrize("form", FORMS)
def test_it_is_what_onnx_defines(form, block, monkeypatch):
    monkeypatch.setattr(dot_product, "_BLOCK", block)
    node = attention(*FORMS[form][0], opset=25, **FORMS[form][1])
    for at, expected in enumerate(ReferenceEvaluator(node.proto).run(None, {})):
        np.testing.assert_allclose(node.exact()[at], expected, atol=2e-6)
        assert node.is_sound(expected, at, **CPU)
        assert not node.is_sound(expected * np.float32(1.0001), at, **CPU)


def test_one_causal_query_without_a_cache_sees_the_first_key_alone():
    [y] = attention(Q[:, :2, :1], K, V, is_causal=1).exact()
    np.testing.assert_allclose(y, V[:, :, :1])


@pytest.mark.parametrize(("op", "operands"), [("Attention", (Q, K, V)), ("RotaryEmbedding", (Q, *normal(2, 2, 5, 4)))])
def test_an_unknown_attribute_is_never_ignored(op, operands):
    assert KERNELS[op](Call(op, operands, {}, 30, 1)).values
    with pytest.raises(Unsupported):
        KERNELS[op](Call(op, operands, {"novel": 1}, 30, 1))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        ((Q, *normal(2, 2, 5, 4)), {}),
        ((flat(Q), *normal(2, 9, 2), np.arange(10).reshape(2, 5) % 9), {"num_heads": 4, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(operands, attributes, interleaved):
    node, other = (
        OneNode("RotaryEmbedding", *operands, domain="", interleaved=each, **attributes)
        for each in (interleaved, 1 - interleaved)
    )
    [y] = ReferenceEvaluator(node.proto).run(None, {})
    assert node.is_sound(y, **CPU)
    assert not node.is_sound(y * np.float32(1.00001), **CPU)
    assert not other.is_sound(y, **CPU)


def stepwise(q, k, v, mask, fmt, scale=1.0):
    """As ONNX's function body has it, with each tensor in the format."""

    def held(x):
        return round_to(x, fmt)

    root = held(np.sqrt(scale / np.sqrt(q.shape[-1])))
    scores = held(held(held(q * root) @ held(k * root).swapaxes(2, 3)) + mask)
    powers = held(np.exp(held(scores - scores.max(-1, keepdims=True))))
    return held(held(powers / held(powers.sum(-1, keepdims=True))) @ v)


def flash(q, k, v, mask, fmt, scale=1.0, mode=Mode.EVEN):
    """Only the factors of the two products are rounded, and a narrow result."""

    def held(x):
        return round_to(x, fmt, mode)

    scores = held(q) @ held(k).swapaxes(2, 3) * np.float32(scale / np.sqrt(q.shape[-1])) + mask
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    y = held(powers) @ held(v) / powers.sum(-1, keepdims=True)
    return y if fmt is TF32 else held(y)


def truncating(q, k, v, mask, fmt, scale=1.0):
    return flash(q, k, v, mask, fmt, scale, Mode.ZERO)


def scene(name):
    keys = 2048 if name in ("long", "sink") else 64
    q, k, v = normal(1, 2, 64, 32), normal(1, 2, keys, 32, seed=1), normal(1, 2, keys, 32, seed=2)
    mask = np.zeros((64, keys), np.float32)
    if name in ("large", "huge"):
        q, k = (x * (5 if name == "large" else 30) for x in (q, k))
    if name == "offsets":
        q, k, v = q + 2, k + 3, v + 5
    if name == "like keys":
        k, v = (np.tile(x[:, :, :2], (1, 1, 256, 1)) for x in (k, v))
        mask = np.zeros((64, 512), np.float32)
    if name == "sink":
        mask[:, 0], v[:, :, 0] = 17, 0
        v[:, :, 1:] += 3
    if isinstance(name, float):
        mask[np.triu_indices(64, 1)] = name
        mask[-1] = name if np.isfinite(name) and name > -6e4 else 0
    return q, k, v, mask


SCENES = ["plain", "large", "huge", "offsets", "long", "like keys", "sink", -np.inf, -10000.0, -3.4e38]
ARITHMETIC = {
    "TF32": (flash, TF32),
    "TF32 truncated": (truncating, TF32),
    "FP16 stepwise": (stepwise, FP16),
    "FP16 flash": (flash, FP16),
    "BF16 stepwise": (stepwise, BF16),
    "BF16 flash": (flash, BF16),
}


def in_format(name, fmt):
    operands = [x if fmt is TF32 else round_to(x, fmt) for x in scene(name)]
    return attention(*operands), operands


@pytest.mark.parametrize("name", SCENES)
def test_fp32_is_sound_and_held_to_its_own_rounding(name):
    node, operands = in_format(name, FP32)
    [y] = node.by_runtime()
    assert node.is_sound(y, **CPU)
    assert not node.judged(y, **CPU).coarse
    assert node.judged(flash(*operands, TF32), **CPU).coarse


@pytest.mark.parametrize("arithmetic", ARITHMETIC)
@pytest.mark.parametrize("name", SCENES)
def test_coarse_arithmetic_is_sound(name, arithmetic):
    compute, fmt = ARITHMETIC[arithmetic]
    node, operands = in_format(name, fmt)
    assert node.is_sound(compute(*operands, fmt), formats=[fmt.name], fuses=False)


@pytest.mark.parametrize("arithmetic", ARITHMETIC)
@pytest.mark.parametrize("name", ["plain", "long", -np.inf, -10000.0, -3.4e38])
def test_small_faults_are_not(name, arithmetic):
    compute, fmt = ARITHMETIC[arithmetic]
    node, (q, k, v, mask) = in_format(name, fmt)
    wrong = {"scale": compute(q, k, v, mask, fmt, scale=1.02), "heads": compute(q, k, v, mask, fmt)[:, ::-1]}
    if isinstance(name, float):
        wrong["offset"] = compute(q, k, v, np.triu(mask, 2), fmt)
    assert [fault for fault, y in wrong.items() if node.is_sound(y, formats=[fmt.name])] == []


@pytest.mark.parametrize(("size", "event"), [(150, Event.OVERFLOW), (1, None)])
def test_scores_past_the_range_of_fp16_are_an_overflow(size, event):
    q, k, v, _ = (round_to(x, FP16) for x in scene("plain"))
    q[0, 0, 3] = k[0, 0, 5] = size
    node = attention(q, k, v)
    y = np.float16(node.exact()[0])
    y[0, 0, 3] = np.nan
    assert node.judged(y).event is event
    assert node.is_sound(y) == bool(event)


def test_a_narrow_softmax_is_sound_where_the_node_asks_for_it():
    q, k, v, _ = scene("plain")
    scores = round_to(q @ k.swapaxes(2, 3) / np.sqrt(32), BF16)
    y = round_to(np.exp(scores) / np.exp(scores).sum(-1, keepdims=True), BF16) @ v
    assert attention(q, k, v, softmax_precision=onnx.TensorProto.BFLOAT16).judged(y, **CPU).coarse
    assert attention(q, k, v, softmax_precision=onnx.TensorProto.BFLOAT16).is_sound(y, **CPU)
    assert not attention(q, k, v).is_sound(y, formats=[Precision.FP32], **CPU)
