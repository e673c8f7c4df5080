"""The kernels for ONNX Runtime's own operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from scipy.special import ndtr

from layerdiff.numerics.ops import CONTRIB
from layerdiff.numerics.ops.base import Call, Unsupported
from tests.numerics.one_node import CPU, OneNode, normal

VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
X, SKIP = normal(2, 12, 64), normal(2, 12, 64, seed=1)
GAIN, SHIFT, BIAS = normal(64, scale=0.2, mean=1), normal(64, scale=0.2, seed=1), normal(64, scale=0.5, seed=2)
W, QKV_BIAS = normal(64, 192, scale=1 / 8), normal(192, scale=0.3)
KEY, VALUE = normal(2, 9, 64), normal(2, 9, 32)
IDS = np.int32(np.arange(24).reshape(2, 12) * 7 % 20)
KEPT = np.int32(np.arange(12) < [[12], [7]])
ANGLES = np.arange(40)[:, None] * 0.3 ** np.arange(8)
COS, SIN = np.float32(np.cos(ANGLES)), np.float32(np.sin(ANGLES))
WITH_SUM, WITH_CACHE = (True, False, False, True), (True,) * 3
CASES = {}


def case(name, op, *operands, since=(0, 0), **attributes):
    CASES[f"{op} {name}".strip()] = (op, operands, attributes, since)


def codes(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


case("", "Gelu", 2 * X)
case("", "BiasGelu", 2 * X, BIAS)
case("", "FastGelu", 2 * X)
case("with a bias", "FastGelu", 2 * X, BIAS)
case("", "QuickGelu", 2 * X)
case("as SiLU", "QuickGelu", 2 * X, alpha=1.0)
case("", "SkipLayerNormalization", X, SKIP, GAIN, SHIFT, BIAS, outputs=WITH_SUM, epsilon=1e-2)
case("of small values", "SkipLayerNormalization", X / 1000, SKIP[0] / 1000, GAIN)
case("that cancels", "SkipLayerNormalization", 50 * X, SKIP - 50 * X, GAIN, SHIFT, BIAS)
case("", "SkipSimplifiedLayerNormalization", X + 1, SKIP, GAIN, BIAS, outputs=WITH_SUM)
case("", "SimplifiedLayerNormalization", X / 100, GAIN, domain="", opset=17)
TABLES = normal(20, 64), normal(16, 64), normal(2, 64)
case("", "EmbedLayerNormalization", IDS, IDS % 2, *TABLES, GAIN, SHIFT, KEPT, outputs=WITH_CACHE)
case(
    "at positions",
    "EmbedLayerNormalization",
    IDS,
    None,
    *TABLES[:2],
    None,
    GAIN,
    SHIFT,
    None,
    IDS[:1] % 16,
    outputs=(True, True),
)

for name, mask in {
    "": None,
    "with lengths": np.int32([12, 7]),
    "with ends and starts": np.int32([12, 9, 3, 1]),
    "with a mask": KEPT,
    "with a mask for each query": np.int32(normal(2, 12, 12) > -0.5),
}.items():
    case(name, "Attention", X, W, QKV_BIAS, mask, num_heads=4)
case("with a mild filter", "Attention", X, W, QKV_BIAS, KEPT, num_heads=4, mask_filter_value=-2.0, scale=0.2)
case("with a bias", "Attention", X, W, QKV_BIAS, None, None, normal(1, 4, 12, 12), num_heads=4)
case("with narrow keys", "Attention", X, W, QKV_BIAS, num_heads=4, qkv_hidden_sizes=[48, 48, 96])
CAUSAL = {"num_heads": 4, "unidirectional": 1}
case("with a past", "Attention", X, W, QKV_BIAS, None, normal(2, 2, 4, 5, 16), outputs=(True, True), **CAUSAL)
for value in (-10000.0, -3.4028234e38):
    case(f"left-padded by {value}", "Attention", X, W, QKV_BIAS, KEPT[:, ::-1], mask_filter_value=value, **CAUSAL)

case("", "MultiHeadAttention", X, KEY, VALUE, QKV_BIAS[:160], KEPT[:, :9], normal(2, 1, 12, 9), num_heads=4)
case("with lengths", "MultiHeadAttention", X, KEY, VALUE, None, np.int32([9, 4]), num_heads=4)
case("on a cache", "MultiHeadAttention", X, *normal(2, 2, 4, 9, 16), QKV_BIAS, num_heads=4)
PASTS = normal(2, 2, 4, 5, 16)
case("with a past", "MultiHeadAttention", X, SKIP, -X, QKV_BIAS, None, None, *PASTS, outputs=WITH_CACHE, **CAUSAL)

GROUPS = {"num_heads": 4, "kv_num_heads": 2, "outputs": WITH_CACHE}
PROMPT = X, SKIP[..., :32], SKIP[..., 32:], None, None, np.int32([11, 6]), np.int32(12)
BUFFERS = normal(2, 2, 2, 20, 16)
TOKEN = *(x[:, :1] for x in PROMPT[:3]), *BUFFERS, np.int32([14, 6]), np.int32(15)
CHUNK = *(x[:1] for x in PROMPT[:3]), *BUFFERS[:, :1, :, :5], np.int32([16]), np.int32(17)
for name, operands in {"prompt": PROMPT, "token": TOKEN, "chunk": CHUNK}.items():
    case(name, "GroupQueryAttention", *operands, softcap=2.0, scale=0.3, **GROUPS)
    case(f"rotated {name}", "GroupQueryAttention", *operands, COS, SIN, do_rotary=1, **GROUPS)
    case(f"{name} in a window", "GroupQueryAttention", *operands, local_window_size=4, since=(1, 24), **GROUPS)
PACKED = np.concatenate(PROMPT[:3], -1), None, None, *PROMPT[3:]
case("packed", "GroupQueryAttention", *PACKED, COS, SIN, do_rotary=1, rotary_interleaved=1, **GROUPS)
case("at positions", "GroupQueryAttention", *TOKEN, COS, SIN, np.int64([[3], [30]]), do_rotary=1, **GROUPS)
case("smooth", "GroupQueryAttention", *CHUNK, smooth_softmax=1, **GROUPS)
case("with sinks", "GroupQueryAttention", *CHUNK, *[None] * 3, normal(1, 4, 12, 17), normal(4), since=(1, 23), **GROUPS)
case("in both directions", "GroupQueryAttention", *PROMPT, causal=0, since=(1, 32), **GROUPS)

case("", "RotaryEmbedding", X, np.int64(IDS), COS, SIN)
case("from an offset", "RotaryEmbedding", X.reshape(2, 4, 12, 16), np.int64([5]), COS, SIN, interleaved=1)
case("in part", "RotaryEmbedding", X, np.int64(IDS), COS, SIN, num_heads=2, rotary_embedding_dim=16)

SCALES = np.abs(normal(24, 3, scale=0.02)) + np.float32(0.01)
for bits in (2, 4, 8):
    operands = normal(2, 12, 80), codes(24, 3, 4 * bits), SCALES
    sizes = {"K": 80, "N": 24, "bits": bits, "block_size": 32, "since": (0, 0) if bits == 4 else (1, 24)}
    case(f"of {bits} bits", "MatMulNBits", *operands, **sizes)
    case(f"of {bits} bits with zeros", "MatMulNBits", *operands, codes(24, -(-3 * bits // 8)), None, BIAS[:24], **sizes)
FOUR_BITS, SIZES = (normal(2, 12, 96), codes(24, 3, 16), SCALES), {"K": 96, "N": 24, "bits": 4, "block_size": 32}
case("with float zeros", "MatMulNBits", *FOUR_BITS, normal(24, 3, mean=8), **SIZES)
case("with groups", "MatMulNBits", *FOUR_BITS, None, np.int32(np.arange(96) % 3), **SIZES)
ROWS = {"block_size": 16, "since": (1, 23)}
case("", "GatherBlockQuantized", codes(24, 24), IDS - 3, SCALES, **ROWS)
case("with zeros", "GatherBlockQuantized", codes(24, 32), IDS, normal(24, 4), codes(24, 2), **ROWS)
case("of bytes", "GatherBlockQuantized", codes(24, 48), IDS, SCALES, codes(24, 3), bits=8, **ROWS)
NIBBLES = (np.int8(codes(48, 24) % 16) - 8).astype(ml_dtypes.int4)
case("of INT4", "GatherBlockQuantized", NIBBLES, IDS, SCALES.T, NIBBLES[:3], gather_axis=1, quantize_axis=0, **ROWS)

case("", "FusedMatMul", X, KEY, transB=1, alpha=0.125)
case("across the batch", "FusedMatMul", normal(8, 2, 3, 5), normal(8, 2, 3, 7), transA=1, transBatchA=1, transBatchB=1)
case("", "FusedGemm", X[0], W, QKV_BIAS, activation="LeakyRelu", activation_alpha=0.1, beta=0.5)
case("with Tanh", "FusedGemm", X[0], W.T, QKV_BIAS, activation="Tanh", transB=1)
CONV = normal(1, 4, 9, 9), normal(6, 4, 3, 3, scale=0.2), BIAS[:6]
case("", "FusedConv", *CONV, normal(1, 6, 9, 9), activation="Relu", pads=[1] * 4)
case("with Clip", "FusedConv", *CONV, activation="Clip", activation_params=[0.0, 2.0])
case("with HardSigmoid", "FusedConv", *CONV, activation="HardSigmoid", activation_params=[0.3, 0.4])


def node_of(name, dtype=np.float32):
    op, operands, attributes, since = CASES[name]
    if since > VERSION:
        pytest.skip("this ONNX Runtime lacks that form, or reads it otherwise")
    typed = [x.astype(dtype) if x is not None and x.dtype == np.float32 else x for x in operands]
    return OneNode(op, *typed, **attributes)


@pytest.mark.parametrize("name", CASES)
def test_fp32_is_sound_and_a_near_miss_is_not(name):
    node = node_of(name)
    for at, y in enumerate(node.by_runtime()):
        if y.dtype.kind == "i":
            np.testing.assert_array_equal(node.exact()[at], y)
            continue
        assert node.is_sound(y, at, **CPU)
        assert not node.judged(y, at, **CPU).coarse
        assert not node.is_sound(y * np.float32(1.0001), at, **CPU)


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("Fused")])
def test_fp16_is_sound_and_a_near_miss_is_not(name):
    node = node_of(name, np.float16)
    for at, y in enumerate(node.by_runtime()):
        if y.dtype.kind == "f":
            assert node.is_sound(y, at, **CPU)
            assert not node.is_sound(y * np.float16(1.02), at, **CPU)


def test_each_kernel_refuses_an_unknown_attribute():
    for (_, op), kernel in CONTRIB.items():
        with pytest.raises(Unsupported):
            kernel(Call(op, [X], {"novel": 1}, 23, 1))


def test_split_gelu_is_its_decomposed_form():
    left, right = np.split(X + BIAS, 2, -1)
    node = OneNode("BiasSplitGelu", X, BIAS)
    assert node.is_sound(left * (right * ndtr(right)), **CPU)
    assert not node.is_sound(right * (left * ndtr(left)), **CPU)


def test_packed_operands_are_those_of_each_head_in_turn():
    q, k, v = (x.reshape(2, 12, 4, 16) for x in (X, SKIP, -X))
    [y] = OneNode("MultiHeadAttention", X, SKIP, -X, num_heads=4).by_runtime()
    assert OneNode("MultiHeadAttention", np.stack([q, k, v], 3), num_heads=4).is_sound(y, **CPU)
    assert OneNode("MultiHeadAttention", X, np.stack([k, v], 3), num_heads=4).is_sound(y, **CPU)


def test_rows_of_padding_may_hold_anything_and_stay_numbers():
    node = node_of("GroupQueryAttention prompt")
    y, key, _ = node.by_runtime()
    assert np.isfinite(node.exact()[0]).all()
    y[1, 7:], key[1, :, 7:] = 0, 5
    assert node.is_sound(y, **CPU)
    assert node.is_sound(key, 1, **CPU)
    y[1, 6], key[1, :, 6] = 0, 5
    assert not node.is_sound(y, **CPU)
    assert not node.is_sound(key, 1, **CPU)


def test_the_undefined_end_of_a_cache_does_not_reach_the_next_step():
    _, *caches = OneNode("GroupQueryAttention", *PROMPT, **GROUPS).exact()
    assert np.isnan(caches[0][1, :, 7:]).all()
    y, *_ = OneNode("GroupQueryAttention", *TOKEN[:3], *caches, np.int32([12, 7]), np.int32(13), **GROUPS).exact()
    assert np.isfinite(y).all()


def test_activations_in_int8_are_sound_only_at_their_accuracy_level():
    node = OneNode("MatMulNBits", *FOUR_BITS, accuracy_level=4, **SIZES)
    blocks = FOUR_BITS[0].reshape(2, 12, 3, 32)
    steps = np.abs(blocks).max(-1, keepdims=True) / 127
    rounded = (np.rint(blocks / steps) * steps).reshape(2, 12, 96)
    [y] = OneNode("MatMulNBits", rounded, *FOUR_BITS[1:], **SIZES).by_runtime()
    assert node.is_sound(node.by_runtime()[0], **CPU)
    assert node.judged(y, **CPU).detail == "first factor in INT8 blocks"
    assert node.judged(y, **CPU).coarse
    assert not node.is_sound(y * np.float32(1.02), **CPU)
    assert not OneNode("MatMulNBits", *FOUR_BITS, **SIZES).is_sound(y, **CPU)


def test_groups_keep_their_packed_zero_points():
    """ONNX Runtime 1.32 ignores those on the CPU once it has `g_idx`, so it is asked without."""
    [y] = OneNode("MatMulNBits", *FOUR_BITS, codes(24, 2), **SIZES).by_runtime()
    groups = np.int32(np.arange(96) // 32)
    assert OneNode("MatMulNBits", *FOUR_BITS, codes(24, 2), groups, **SIZES).is_sound(y, **CPU)
    assert not OneNode("MatMulNBits", *FOUR_BITS, None, groups, **SIZES).is_sound(y, **CPU)
