"""TensorRT's EfficientNMS_TRT plugin in NumPy. layerdiff uses it unless an --ops file has a function of that name.

It is also the example of such a file. A function is named after its operator. It takes the node's inputs in order,
as arrays, with None for one that is left out, and the node's attributes as keywords. It returns an array for each
output. Names that begin with an underscore are not taken for operators.
"""

from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]
_MOST_CANDIDATES = 5000  # of an image's highest scores. The manual says 4096, and the source this for most GPUs


def EfficientNMS_TRT(
    boxes: _Array,
    scores: _Array,
    anchors: _Array | None = None,
    *,
    score_threshold: float = 0.5,
    iou_threshold: float = 0.5,
    max_output_boxes: int = 100,
    background_class: int = -1,
    score_activation: int = 0,
    class_agnostic: int = 0,
    box_coding: int = 0,
    **for_the_parser: Any,  # such as plugin_version
) -> tuple[_Array, _Array, _Array, _Array]:
    """For each image: how many detections there are, and their corners, scores and classes, the best first.

    `boxes` is [image, box, 4], or [image, box, class, 4]. `scores` is [image, box, class]. Unused rows are zero.
    """
    corners, chances = candidates(boxes, scores, anchors, box_coding, score_activation)
    images, _, classes = chances.shape
    counts = np.zeros((images, 1), np.int32)
    best_boxes = np.zeros((images, max_output_boxes, 4), boxes.dtype)
    best_scores = np.zeros((images, max_output_boxes), boxes.dtype)
    best_classes = np.zeros((images, max_output_boxes), np.int32)
    for image in range(images):
        box, label = np.nonzero((chances[image] >= score_threshold) & (np.arange(classes) != background_class))
        order = np.argsort(-chances[image, box, label], kind="stable")[:_MOST_CANDIDATES]
        box, label = box[order], label[order]
        rivals = np.zeros_like(label) if class_agnostic else label
        kept = _suppress(corners[image, box, label], rivals, iou_threshold, max_output_boxes)
        counts[image] = len(kept)
        best_boxes[image, : len(kept)] = corners[image, box[kept], label[kept]]
        best_scores[image, : len(kept)] = chances[image, box[kept], label[kept]]
        best_classes[image, : len(kept)] = label[kept]
    return counts, best_boxes, best_scores, best_classes


def candidates(
    boxes: _Array, scores: _Array, anchors: _Array | None, box_coding: int, score_activation: int
) -> tuple[_Array, _Array]:
    """The corners and the score of each box in each class."""
    chances = scores.astype(np.float64).reshape(scores.shape[:3])
    if score_activation:
        chances = 1 / (1 + np.exp(-chances))
    coded = (boxes if boxes.ndim == 4 else boxes[:, :, None]).astype(np.float64)
    priors = None if anchors is None else anchors[:, :, None].astype(np.float64)
    if box_coding == 0:  # two corners
        corners = coded if priors is None else _in_order(coded) + _in_order(priors)
    else:  # a centre and a size
        centre, size = coded[..., :2], coded[..., 2:]
        if priors is not None:
            centre, size = priors[..., :2] + centre * priors[..., 2:], np.exp(size) * priors[..., 2:]
        corners = np.concatenate([centre - size / 2, centre + size / 2], axis=-1)
    return np.broadcast_to(corners, (*chances.shape, 4)), chances


def _in_order(corners: _Array) -> _Array:
    first, second = corners[..., :2], corners[..., 2:]
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)


def _suppress(corners: _Array, rivals: _Array, iou_threshold: float, most: int) -> list[int]:
    """The boxes come best first. Each that is kept drops those of its rivals that overlap it by the threshold."""
    low, high = np.split(_in_order(corners), 2, axis=-1)
    areas, waiting, kept = np.prod(high - low, axis=-1), np.ones(len(corners), bool), list[int]()
    while waiting.any() and len(kept) < most:
        best = int(waiting.argmax())
        shared = np.prod(np.maximum(np.minimum(high, high[best]) - np.maximum(low, low[best]), 0), axis=-1)
        overlap = np.divide(shared, areas + areas[best] - shared, out=np.zeros(len(areas)), where=shared > 0)
        waiting &= ~((rivals == rivals[best]) & (overlap >= iou_threshold))
        waiting[best] = False
        kept.append(best)
    return kept
