"""Where an output's parts and its padding lie, in each sample."""

import numpy as np

from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.graph.parts import Part, Shapes, parts_of, shapes_needed
from layerdiff.numerics.formats import Array
from layerdiff.session.padding import real_positions
from layerdiff.session.session import Session

Outputs = Store | Trace


class Layout:
    """`inner` holds what was seen of the reference's tensors. Their shapes spare a run."""

    def __init__(self, session: Session, inner: Trace | None = None) -> None:
        self.session, self._inner = session, inner or Trace()
        self._last: dict[str, tuple[Shapes, list[Part]]] = {}  # most samples have the shapes of the one before

    def parts(self, output: str, sample: int, shape: tuple[int, ...]) -> list[Part]:
        """`shape` is the output's in that sample."""
        shapes = {}
        for name in shapes_needed(self.session.model, output):
            if (found := self._shape_of(name, sample)) is None:
                return []
            shapes[name] = found
        shapes[output] = shape
        if output not in self._last or self._last[output][0] != shapes:
            self._last[output] = shapes, parts_of(self.session.model, output, shapes) if len(shapes) > 1 else []
        return self._last[output][1]

    def _shape_of(self, name: str, sample: int) -> tuple[int, ...] | None:
        session = self.session
        holder: Store | None = session.inputs if name in session.inputs else self._inner.owners.get(name)
        if holder is None:
            declared = session.model.specs[name].shape
            sizes = tuple(size for size in declared or () if isinstance(size, int))
            if sizes == declared:
                return sizes
            holder = session.pieces
        return holder.shape(name, sample) if holder is not None and name in holder else None

    def real(self, output: str, sample: int, shape: tuple[int, ...]) -> tuple[int, Array] | None:
        """If the output has padding: the axis of its positions, and for each row of the batch which are real."""
        for padding in self.session.padding:
            if (axis := padding.axes.get(output)) is not None and axis < len(shape):
                real = real_positions(padding, self.session.inputs.get(padding.input, sample), shape[axis])
                if real is not None and len(real) == shape[0] and real.any() and not real.all():
                    return axis, real
        return None

    def real_elements(self, output: str, sample: int, shape: tuple[int, ...]) -> Array | None:
        """The same, as a mask of the output's shape."""
        if (found := self.real(output, sample, shape)) is None:
            return None
        axis, real = found
        return np.broadcast_to(np.expand_dims(real, [at for at in range(1, len(shape)) if at != axis]), shape)
