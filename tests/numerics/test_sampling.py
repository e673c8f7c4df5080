"""Resize, GridSample and RoiAlign: their values, and how closely the judge holds a runtime to them."""

import numpy as np
import onnx
import pytest
from numpy import float32

from layerdiff.numerics.formats import widen
from layerdiff.numerics.ops import KERNELS
from layerdiff.numerics.ops.base import Call, Unsupported
from tests.numerics.support import Use, assert_tells_apart, conforms, normal

IMAGE = normal(1, 4, 37, 150)  # too large for the slow second opinion of `onnx.reference`
GRID = float32(np.random.default_rng(1).uniform(-1.3, 1.3, (1, 30, 40, 2)))
CORNERS = np.random.default_rng(2).uniform(-8, 70, (20, 2)) * (4, 1)
BOXES = float32(np.hstack([CORNERS, CORNERS + np.random.default_rng(3).uniform(0, 50, (20, 2))]))
TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def resize(height, width, x=IMAGE, **attributes):
    if isinstance(height, int):
        return Use("Resize", x, None, None, np.int64([*x.shape[:2], height, width]), **attributes)
    return Use("Resize", x, None, float32([1, 1, height, width]), **attributes)


def roi_align(boxes=BOXES, **attributes):
    attributes = {"output_height": 7, "output_width": 5, "spatial_scale": 0.5} | attributes
    return Use("RoiAlign", IMAGE, boxes, np.zeros(len(boxes), np.int64), **attributes)


@pytest.mark.parametrize("op", ["Resize", "Upsample", "GridSample", "RoiAlign"])
def test_conformance(op):
    # Older releases of ONNX align the corners of a result whose size is no whole number, which no runtime does.
    old = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)
    unlike = [f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")]
    assert conforms(op, op.lower(), but=unlike if old else ()) == []


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("to", [(1.7, 0.7), (20, 333)])
def test_resize(mode, transformation, to):
    use = resize(*to, mode=mode, coordinate_transformation_mode=transformation)
    other = "half_pixel" if transformation in ("asymmetric", "align_corners") else "align_corners"
    assert_tells_apart(use, use.but(coordinate_transformation_mode=other).by_runtime())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ({"mode": "cubic", "cubic_coeff_a": -0.5}, {"cubic_coeff_a": -0.501}),
        ({"mode": "cubic", "exclude_outside": 1}, {"exclude_outside": 0}),
        ({"mode": "linear", "antialias": 1}, {"antialias": 0}),
        ({"mode": "cubic", "antialias": 1, "exclude_outside": 1}, {"exclude_outside": 0}),
    ],
)
def test_resize_filters(right, wrong):
    use = resize(50, 23, **right)
    assert_tells_apart(use, use.but(**wrong).by_runtime())


@pytest.mark.parametrize(("op", "opset"), [("Resize", 10), ("Upsample", 9)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets_start_at_the_corner(op, opset, mode):
    use = Use(op, IMAGE, float32([1, 1, 1.5, 2.3]), opset=opset, mode=mode)
    assert_tells_apart(use, resize(1.5, 2.3, mode=mode).by_runtime())


def test_a_crop_is_filled_outside_the_image():
    roi, sizes = float32([0, 0, -0.2, 0.1, 1, 1, 0.9, 1.2]), np.int64([1, 4, 20, 31])
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    use = Use("Resize", IMAGE, roi, None, sizes, mode="linear", **crop)
    assert_tells_apart(use, use.but(extrapolation_value=0.0).by_runtime())


def test_a_size_is_the_floor_of_an_fp32_product():
    use = resize(0.7, 0.9, normal(1, 1, 10, 10))  # in float64, these scales give 6.99 and 8.99
    assert use.exact().shape == use.by_runtime().shape == (1, 1, 7, 9)


def test_a_scale_too_small_to_change_the_shape_is_left_to_others():
    use = resize(1.05, 1.05, normal(1, 1, 10, 10), mode="linear")
    np.testing.assert_array_equal(use.by_runtime(), use.operands[0])
    with pytest.raises(Unsupported):
        use.exact()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("aligned", [False, True])
def test_pytorchs_positions_are_sound_and_five_times_as_far_off_is_a_fault(mode, aligned):
    torch = pytest.importorskip("torch")
    x, transformation = normal(1, 2, 50, 700), "align_corners" if aligned else "half_pixel"
    use = resize(77, 1111, x, mode=mode[2:], coordinate_transformation_mode=transformation)
    theirs = torch.nn.functional.interpolate(torch.from_numpy(x), (77, 1111), mode=mode, align_corners=aligned).numpy()
    judgement = use.judgement(theirs)
    assert judgement.detail == "interpolation" and not judgement.coarse
    assert use.is_fault(use.exact() + 5 * (theirs - use.exact()))


@pytest.mark.parametrize(("scale", "transformation"), [(2.0, "asymmetric"), (0.5, "half_pixel")])
def test_a_true_tie_must_fall_as_nearest_mode_says(scale, transformation):
    use = resize(scale, scale, coordinate_transformation_mode=transformation)
    assert_tells_apart(use, use.but(nearest_mode="round_prefer_ceil").by_runtime())


def test_a_near_tie_may_fall_either_way_and_no_other_element():
    x = normal(1, 1, 14, 14)
    use = resize(46, 46, x, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    picks = np.arange(46) * 14 // 46
    for middle, sound in [(7, True), (6, True), (8, False)]:  # the 23rd lies at 7 exactly
        picks[23] = middle
        assert use.is_sound(x[:, :, picks][..., picks]) == sound
    picks[23:25] = 7, 6
    assert use.is_fault(x[:, :, picks][..., picks])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample(mode, padding, aligned):
    use = Use("GridSample", IMAGE, GRID, mode=mode, padding_mode=padding, align_corners=aligned)
    assert_tells_apart(use, use.but(align_corners=1 - aligned).by_runtime())
    torch = pytest.importorskip("torch")
    name = mode if mode == "nearest" else f"bi{mode}"
    operands = (torch.from_numpy(x).double() for x in use.operands)
    theirs = torch.nn.functional.grid_sample(*operands, name, padding, bool(aligned))
    np.testing.assert_allclose(use.exact(), theirs.numpy(), atol=1e-11)


def test_a_grid_that_is_off_by_a_thousandth_of_a_pixel_is_a_fault():
    use = Use("GridSample", IMAGE, GRID)
    assert use.is_fault(use.but(IMAGE, GRID + float32([2e-3 / 150, 0])).by_runtime())


def test_only_a_gpu_may_hold_positions_in_fp16():
    x, grid = np.float16(IMAGE), np.float16(GRID)
    use, sizes = Use("GridSample", x, grid), np.float16([150, 37])
    positions = np.float64(((grid + 1) * sizes - 1) / 2)
    result = float32(np.float16(use.but(x, (2 * positions + 1) / sizes - 1).exact()))
    assert use.is_sound(result, gpu=True) and use.is_fault(result)
    assert use.is_fault(float32(np.float16(use.but(align_corners=1).exact())), gpu=True)


def test_a_grid_on_the_edges_of_pixels_may_take_either_pixel():
    x = normal(1, 2, 1, 30)
    grid = float32(np.stack([np.arange(1, 30) / 15 - 1, np.zeros(29)], -1))[None, None]
    use, even = Use("GridSample", x, grid, mode="nearest"), np.arange(1, 30) // 2 * 2
    assert use.is_sound(use.by_runtime()) and use.is_sound(x[..., even])
    assert use.is_fault(x[..., np.arange(1, 30)])  # the middle one is a true tie


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(mode, ratio, opset):
    use = roi_align(mode=mode, sampling_ratio=ratio, opset=opset)
    assert_tells_apart(use, use.but(spatial_scale=0.50002).by_runtime())


def test_a_box_of_a_whole_number_of_pixels_to_a_bin_may_get_one_more_sample():
    use = roi_align(float32([[10, 10, 30, 38]]))
    assert use.judgement(use.but(sampling_ratio=3).by_runtime()).detail == "near-tie"
    assert roi_align(float32([[10, 10, 29, 37]])).is_fault(use.but(sampling_ratio=3).by_runtime())


def test_the_other_reading_of_a_maximum_is_that_of_the_samples():
    use = roi_align(mode="max", sampling_ratio=2)
    call = Call(use.op, [*map(widen, use.operands)], use.attributes, 16, 1, frozenset(use.computed().conventions))
    samples = roi_align(output_height=14, output_width=10, sampling_ratio=1).by_runtime()
    largest = samples.reshape(20, 4, 7, 2, 5, 2).max((3, 5))
    np.testing.assert_allclose(KERNELS[use.op](call).values[0], largest, atol=2e-4)
    assert np.abs(use.exact() - largest).max() > 0.1
