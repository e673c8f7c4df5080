"""What kind of thing an output clearly is. Where that is in doubt it has no kind, and no metric is shown unasked."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from layerdiff.core.vocabulary import MetricName
from layerdiff.diagnosis.layout import Layout
from layerdiff.graph.model import Model, Node
from layerdiff.numerics import boxes
from layerdiff.numerics.formats import Array, is_unquantized_float

_LABEL_COUNTS = (10, 100, 1000, 1001, 21841, 21843)  # of MNIST, CIFAR and ImageNet; no embedding is of such a width
_NARROWEST_EMBEDDING = 16  # a narrower row is more likely a few scores or coordinates
_NEAR_ONE = 0.02  # a sum or a norm of values that were stored in BF16


def evident_metrics(layout: Layout, outputs: Mapping[str, Array]) -> Iterator[tuple[MetricName, tuple[str, ...]]]:
    """Each with the outputs that it reads. `outputs` holds the reference's, in the first sample."""
    model, detector = layout.session.model, _detector(layout, outputs)
    if detector:
        yield MetricName.DETECTIONS, detector
    for name, value in outputs.items():
        if is_unquantized_float(value) and value.size and value.ndim and detector != (name,):
            yield from ((metric, (name,)) for metric in _metrics_for(name, _last_node(model, name), value))


def _metrics_for(name: str, node: Node | None, value: Array) -> tuple[MetricName, ...]:
    op = node.op if node else ""

    def is_called(pattern: str) -> bool:
        return bool(re.search(pattern, name, re.IGNORECASE))

    if value.ndim == 4:
        if min(value.shape[2:]) > 1 and (is_called("seg|mask|logit") or (op == "Resize" and value.shape[1] > 4)):
            return (MetricName.MIOU,)
        return (MetricName.PSNR,) if 3 in value.shape[1::2] and is_called("image|img|rgb|pixel") else ()
    if value.ndim > 4 or value.shape[-1] < 2:
        return ()
    rows, is_wide = value.astype(np.float64), value.shape[-1] >= _NARROWEST_EMBEDDING
    if is_called("audio|wav") and not is_called("embed|feature|logit|hidden"):
        return (MetricName.SPECTRAL,) if is_wide else ()
    shares = np.exp(np.minimum(rows, 1)) if op == "LogSoftmax" else rows
    if (op in ("Softmax", "LogSoftmax") or is_called("prob")) and np.allclose(shares.sum(-1), 1, atol=_NEAR_ONE):
        return MetricName.TOP1, MetricName.KL
    is_unit = np.allclose(np.linalg.norm(rows, axis=-1), 1, atol=_NEAR_ONE)
    if is_called("logit") and not is_unit:
        return MetricName.TOP1, MetricName.KL
    if is_wide and (is_called("embed|hidden|feature|pool") or op.endswith("Normalization") or is_unit):
        return (MetricName.COSINE,)
    is_head = value.ndim == 2 and op in ("Gemm", "MatMul")
    return (MetricName.TOP1, MetricName.KL) if is_head and value.shape[-1] in _LABEL_COUNTS else ()


def _last_node(model: Model, name: str) -> Node | None:
    """The last that does more than convert the values or add a bias."""
    node = model.producer.get(name)
    while node and node.op in ("Add", "Cast", "Identity"):
        computed = [each for each in node.inputs if each not in model.static]
        if len(computed) != 1:
            break
        node = model.producer.get(computed[0])
    return node


def _detector(layout: Layout, outputs: Mapping[str, Array]) -> tuple[str, ...]:
    """Boxes by that name with their scores, or an output that joins four numbers to scores from a sigmoid."""
    group = boxes.outputs_of(outputs)
    if len(group) != 1:
        return group if group and "box" in group[0].lower() else ()
    value = outputs[group[0]]
    parts = layout.parts(group[0], 0, value.shape)
    places = sum(int(part.mask.sum()) for part in parts if not part.probabilities)
    return group if value.ndim == 3 and any(places * width == 4 * value.size for width in value.shape[1:]) else ()
