"""Whether detections are what EfficientNMS_TRT may give, for some way that its near-ties fall."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from layerdiff.numerics.formats import Array
from layerdiff.numerics.ops.base import Call
from layerdiff.numerics.plugins.efficient_nms import candidates

OPERATOR = "EfficientNMS_TRT"
_SURELY_LOOKED_AT = 2000  # of the highest scores; it depends on the GPU, and this is the least in the plugin's source
_DENSE_BELOW = 0.007  # under this threshold, the plugin fills free rows with rejected boxes, and scores them -32768
_ROUNDINGS = 2  # of a value that takes one step at most: in the plugin, and as it was returned to us
_FAST_ROUNDINGS = 8  # of one that takes several, among them a fast exponential or a division


@dataclass(frozen=True)
class _Boxes:
    """Boxes of one image, a row for each. The plugin may have seen each number off by its slack."""

    corners: Array
    corner_slack: Array
    scores: Array
    score_slack: Array
    labels: Array

    def __getitem__(self, rows: Any) -> "_Boxes":
        return _Boxes(*(values[rows] for values in vars(self).values()))


def detections_hold(call: Call, slack: Sequence[Array | float], results: Sequence[Array], unit: float) -> bool:
    """`slack` is how far each operand may be off, and `unit` that of the plugin's arithmetic.

    Rows past the count are not looked at, since the plugin's manual calls them invalid.
    """
    counts, boxes, scores, labels = (np.asarray(each, np.float64) for each in results)
    corners, corner_slack, chances, score_slack = _with_slack(call, slack, unit)
    threshold, most = call.get("score_threshold", 0.5), call.get("max_output_boxes", 100)
    for image, count in enumerate(counts.reshape(-1)):
        if count not in range(most + 1):
            return False
        rows = np.arange(int(count))
        if threshold < _DENSE_BELOW:
            rows = rows[scores[image, rows] > 0] if threshold else rows[scores[image, rows] >= 0]
        passing = chances[image] + score_slack[image] >= threshold * (1 - _ROUNDINGS * unit)
        box, label = np.nonzero(passing & (np.arange(chances.shape[2]) != call.get("background_class", -1)))
        at = image, box, label
        offered = _Boxes(corners[at], corner_slack[at], chances[at], score_slack[at], label)
        chosen = _identify(offered, boxes[image, rows], scores[image, rows], labels[image, rows])
        if chosen is None or not _is_greedy(call, offered, chosen, unit, full=len(rows) == most):
            return False
    return True


def _with_slack(call: Call, slack: Sequence[Array | float], unit: float) -> tuple[Array, Array, Array, Array]:
    """Every candidate's corners and score, each with how far it may be off."""
    coding, activation = call.get("box_coding", 0), call.get("score_activation", 0)
    decode = partial(candidates, box_coding=coding, score_activation=activation)
    operands = [call.optional(index) for index in range(3)]
    corners, chances = decode(*operands)
    corners = corners[:, :, :1] if corners.strides[2] == 0 else corners  # shared boxes are worked out once
    decoded = coding or operands[2] is not None
    size = np.tile(np.maximum(np.abs(corners[..., :2]), np.abs(corners[..., 2:])), 2) if decoded else np.abs(corners)
    corner_slack = _ROUNDINGS * unit * size
    if operands[2] is not None:
        corner_slack = (
            corner_slack + _FAST_ROUNDINGS * unit * np.tile(np.abs(corners[..., 2:] - corners[..., :2]), 2) / 2
        )
    score_slack = (_FAST_ROUNDINGS if activation else _ROUNDINGS) * unit * np.abs(chances)
    for index, operand in enumerate(operands):
        if operand is None:
            continue
        give = slack[index] + (unit * np.abs(operand) if decoded or activation else 0.0)
        for part in [1.0] if index == 1 else np.eye(4):  # one coordinate at a time, since they may cancel
            pushed = [operand + give * part if at == index else each for at, each in enumerate(operands)]
            moved_corners, moved_chances = decode(*pushed)
            corner_slack = corner_slack + np.abs(moved_corners[:, :, : corners.shape[2]] - corners)
            score_slack = score_slack + np.abs(moved_chances - chances)
    shape = (*chances.shape, 4)
    return np.broadcast_to(corners, shape), np.broadcast_to(corner_slack, shape), chances, score_slack


def _identify(offered: _Boxes, corners: Array, scores: Array, labels: Array) -> list[int] | None:
    """For each detection, the nearest candidate that it may be and that no earlier one is. None if one has none."""
    chosen: list[int] = []
    for box, score, label in zip(corners, scores, labels, strict=True):
        alike = np.flatnonzero((offered.labels == label) & (np.abs(offered.scores - score) <= offered.score_slack))
        alike = np.setdiff1d(alike, chosen)
        apart = np.abs(offered.corners[alike] - box)
        near = (apart <= offered.corner_slack[alike]).all(axis=1)
        if not near.any():
            return None
        chosen.append(int(alike[near][apart[near].sum(axis=1).argmin()]))
    return chosen


def _is_greedy(call: Call, offered: _Boxes, chosen: list[int], unit: float, *, full: bool) -> bool:
    """The chosen come in order and spare each other, and each other candidate has a reason to be missing."""
    limit, margin = call.get("iou_threshold", 0.5), 1 + _FAST_ROUNDINGS * unit
    kept = offered[chosen]
    highest = kept.scores + kept.score_slack
    if (np.minimum.accumulate(highest) < kept.scores - kept.score_slack).any():
        return False
    if np.triu(_overlaps(call, kept, kept, -1) >= limit * margin, 1).any():
        return False
    lowest = offered.scores - offered.score_slack
    due = lowest > call.get("score_threshold", 0.5) * (1 + _ROUNDINGS * unit)
    due[chosen] = False
    if full:
        due &= lowest > highest.min(initial=np.inf)
    if len(lowest) > _SURELY_LOOKED_AT:
        due &= lowest > np.sort(offered.scores + offered.score_slack)[-_SURELY_LOOKED_AT - 1]
    outranked = highest >= lowest[due, None]
    return bool((outranked & (_overlaps(call, offered[due], kept, 1) >= limit / margin)).any(axis=1).all())


def _overlaps(call: Call, rows: _Boxes, columns: _Boxes, sign: int) -> Array:
    """Intersection over union of rivals: the most that it may be or, with a `sign` of -1, the least."""

    def edges(boxes: _Boxes, outwards: int) -> tuple[Array, Array]:
        first, second = boxes.corners[:, :2], boxes.corners[:, 2:]
        give = outwards * np.maximum(boxes.corner_slack[:, :2], boxes.corner_slack[:, 2:])
        return np.minimum(first, second) - give, np.maximum(first, second) + give

    def area(low: Array, high: Array) -> Array:
        return np.prod(np.maximum(high - low, 0), axis=-1)

    (low, high), (other_low, other_high) = edges(rows, sign), edges(columns, sign)
    shared = area(np.maximum(low[:, None], other_low), np.minimum(high[:, None], other_high))
    union = np.maximum(area(*edges(rows, -sign))[:, None] + area(*edges(columns, -sign)) - shared, shared)
    rivals = (rows.labels[:, None] == columns.labels) | bool(call.get("class_agnostic", 0))
    return np.divide(shared, union, out=np.zeros(shared.shape), where=rivals & (shared > 0))
