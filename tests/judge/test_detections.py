"""EfficientNMS_TRT: the function that is shipped, and what its results may be."""

import numpy as np
import onnxruntime
import pytest
from onnx import parser

from layerdiff import compare
from layerdiff.numerics.formats import FP16
from layerdiff.numerics.ops.base import FP32_UNIT, Call
from layerdiff.numerics.ops.detections import detections_hold
from layerdiff.numerics.plugins.efficient_nms import EfficientNMS_TRT
from tests.support import findings

SETTINGS = {"score_threshold": 0.6, "iou_threshold": 0.45, "max_output_boxes": 300, "box_coding": 1}
RESULTS = ("count", "found", "best", "labels")


def scene(seed=0):
    """Crowded boxes by centre and size, in pixels, with the logits of three classes."""
    rng = np.random.default_rng(seed)
    boxes = np.concatenate([rng.uniform(200, 400, (2, 300, 2)), rng.uniform(60, 120, (2, 300, 2))], axis=-1)
    return np.float32(boxes), np.float32(rng.normal(size=(2, 300, 3)))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def holds(operands, results, unit=FP32_UNIT, **settings):
    call = Call("EfficientNMS_TRT", [np.float64(each) for each in operands], SETTINGS | settings, 17, 4)
    return detections_hold(call, [0.0] * 3, results, unit)


def test_it_keeps_what_onnx_runtime_keeps():
    boxes, logits = scene()
    graph = """<ir_version: 8, opset_import: ["": 17]> g (float[2,300,4] b, float[2,3,300] s) => (int64[N,3] y)
        <int64 most = {300}, float iou = {0.45}, float least = {0.6}>
        {y = NonMaxSuppression<center_point_box=1>(b, s, most, iou, least)}"""
    session = onnxruntime.InferenceSession(parser.parse_model(graph).SerializeToString())
    [rows] = session.run(None, {"b": boxes, "s": sigmoid(logits).transpose(0, 2, 1)})
    counts, found, best, labels = EfficientNMS_TRT(boxes, logits, score_activation=1, **SETTINGS)
    assert counts.dtype == labels.dtype == np.int32 and counts.shape == (2, 1)
    for image, [count] in enumerate(counts):
        _, label, box = rows[rows[:, 0] == image].T
        order = np.argsort(-logits[image, box, label])
        assert labels[image, :count].tolist() == label[order].tolist() and not found[image, count:].any()
        np.testing.assert_allclose(best[image, :count], sigmoid(logits[image, box, label])[order], rtol=1e-6)
        centre, size = np.split(boxes[image, box[order]], 2, axis=1)
        np.testing.assert_allclose(found[image, :count], np.hstack([centre - size / 2, centre + size / 2]), rtol=1e-6)


def test_anchors_boxes_for_each_class_and_the_options():
    def run(boxes, anchors=None, **settings):
        count, found, _, labels = EfficientNMS_TRT(np.float32(boxes), np.float32([[[0.7, 0.9]]]), anchors, **settings)
        return found[0, : count.item()].tolist(), labels[0, : count.item()].tolist()

    anchors = np.float32([[[10, 20, 4, 8]]])
    assert run([[[0.5, 0, 0, np.log(2)]]], anchors, box_coding=1, background_class=1) == ([[10, 12, 14, 28]], [0])
    assert run([[[1, 2, 3, 4]]], anchors, class_agnostic=1) == ([[5, 10, 13, 24]], [1])
    assert run([[[[0, 0, 1, 1], [5, 5, 6, 6]]]], class_agnostic=1) == ([[5, 5, 6, 6], [0, 0, 1, 1]], [1, 0])


@pytest.mark.parametrize("more", [{}, {"max_output_boxes": 20}, {"class_agnostic": 1}, {"box_coding": 0}])
def test_fp16_and_any_order_of_equal_scores_hold(more):
    for seed in range(3):
        boxes, logits = scene(seed)
        scores = np.round(sigmoid(logits), 2)
        backwards = EfficientNMS_TRT(boxes[:, ::-1], scores[:, ::-1], **SETTINGS | more)
        assert not np.array_equal(backwards[1], EfficientNMS_TRT(boxes, scores, **SETTINGS | more)[1])
        assert holds([boxes, scores], backwards, **more)
        halves = EfficientNMS_TRT(np.float16(boxes), np.float16(logits), score_activation=1, **SETTINGS | more)
        assert holds([boxes, logits], halves, FP16.unit, score_activation=1, **more)
        assert not holds([boxes, logits], halves, score_activation=1, **more)


@pytest.mark.parametrize("unit", [FP32_UNIT, FP16.unit])
@pytest.mark.parametrize(
    "wrong",
    [
        {"score_threshold": 0.55},
        {"score_threshold": 0.65},
        {"iou_threshold": 0.35},
        {"iou_threshold": 0.55},
        {"box_coding": 0},
        {"class_agnostic": 1},
        {"background_class": 0},
        {"score_activation": 1},
    ],
    ids=str,
)
def test_another_setting_does_not_hold(wrong, unit):
    boxes, logits = scene()
    assert not holds([boxes, sigmoid(logits)], EfficientNMS_TRT(boxes, sigmoid(logits), **SETTINGS | wrong), unit)


def detector():
    attributes = ", ".join(f"{name}={value}" for name, value in SETTINGS.items())
    model = parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]> g (float[2,300,4] boxes, float[2,300,3] x)
        => (int32[2,1] count, float[2,300,4] found, float[2,300] best, int32[2,300] labels) {{s = Sigmoid(x)
        count, found, best, labels = EfficientNMS_TRT<{attributes}, plugin_version="1">(boxes, s)}}""")
    model.graph.node[1].name = "nms"
    return model, dict(zip(("boxes", "x"), scene(), strict=True))


@pytest.mark.parametrize("marked", [True, False])
def test_a_recording_in_fp16_is_rounding_and_a_wrong_threshold_a_fault(marked):
    model, feeds = detector()
    scores = np.float16(sigmoid(feeds["x"]))

    def report(**wrong):
        results = EfficientNMS_TRT(np.float16(feeds["boxes"])[:, ::-1], scores[:, ::-1], **SETTINGS | wrong)
        np.savez("trt.npz", **dict(zip(RESULTS, results, strict=True)), **({"s": scores} if marked else {}))
        return compare(model, feeds, candidate="trt.npz", precision="fp16")

    healthy = report()
    assert (healthy.verdict, healthy.unjudged) == ("rounding", []) and healthy.outputs[1].rel_l2 > 0.02
    [(cause, nodes)] = findings(report(score_threshold=0.7))
    assert (cause, nodes[-1]) == ("fault", "nms")


@pytest.mark.parametrize(("options", "verdict"), [({"candidate": "ort"}, "match"), ({"precision": "fp16"}, "rounding")])
def test_the_cpu_runs_a_detector(options, verdict):
    report = compare(*detector(), **{"candidate": "emulate", **options})
    assert (report.verdict, report.unjudged) == (verdict, []) and "efficient_nms.py" in report.setup[-1]
