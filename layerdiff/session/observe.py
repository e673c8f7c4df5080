"""Running a side with tensors marked: in batches that fit, and around the tensors that will not build."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.backends.base import Framework, Recording, Request
from layerdiff.core.errors import Failure, RunFailure
from layerdiff.core.vocabulary import Role
from layerdiff.data.capture import Paired
from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.graph.cut import cut, declare_tensor, sources
from layerdiff.graph.mark import mark
from layerdiff.graph.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.session import pairing
from layerdiff.session.room import batches
from layerdiff.session.session import Session, SideSetup

_MOST_SPLITS = 48  # each costs a build; this isolates some four unmarkable tensors among thousands


@dataclass(frozen=True)
class Observation:
    """All that was seen of one side up to some moment."""

    trace: Trace  # the marked runs' tensors
    plain: Store | None  # the outputs of the unmarked model, where they are known
    shipped: Trace  # the outputs as the side ships: the plain ones, or for want of them the marked ones
    refused: Sequence[str]  # tensors that would not build as outputs
    pieced: bool  # the trace was made piece by piece, each on the results of those before
    paired: Paired | None  # of a framework's module: which of its steps the tensors are


class Observer:
    """Runs one side of a session, and collects what it sees. `result` gives a copy that no later run changes."""

    def __init__(self, session: Session, side: SideSetup) -> None:
        self.session, self.side = session, side
        self._trace, self._plain = Trace(), side.saved_plain
        self._refused: list[str] = []
        self._pieced = False
        self._paired: Paired | None = None

    def result(self) -> Observation:
        outputs, owners = self.side.model.outputs, dict(self._trace.owners)
        shipped = Trace() if self._plain is None else Trace().add(self._plain, outputs)
        for name in outputs:
            if name in owners:
                shipped.add(owners[name], [name])
        return Observation(Trace(owners), self._plain, shipped, tuple(self._refused), self._pieced, self._paired)

    def run_plain(self) -> Store | None:
        """The unmarked model's outputs. A recording has them only if it was made without marks."""
        side = self.side
        if self._plain is None and side.live:
            try:
                self._plain = self._run(())
            except RunFailure as error:
                message = f"The {side.role} could not run {side.model.label}. {error}"
                raise RunFailure(message, error.kind, error.words) from None
        elif self._plain is None and isinstance(side.source, Recording):
            shipped = (store for store in self._trace.stores if side.source.is_as_shipped(side.model, store))
            self._plain = next(shipped, None)
        return self._plain

    def fill_in_outputs(self) -> None:
        """Outputs that no marked run gave, such as an input that is handed through, come from the plain one."""
        missing = [name for name in self.side.model.outputs if name not in self._trace]
        if missing and (plain := self.run_plain()):
            self._trace.add(plain, missing)

    def observe(self, tensors: Sequence[str] | None = None) -> None:
        """Add these tensors, or all, to the trace."""
        source, model = self.side.source, self.side.model
        if isinstance(source, Framework):
            self._plain, self._paired = pairing.observe_module(self.session, source)
            self._trace.add(self._plain)
        elif isinstance(source, Recording):
            store = source.tensors(model, self.session.inputs)
            self._trace.add(store, [*model.tensors, *model.outputs] if tensors is None else tensors)
        else:
            self._observe_live(tensors)

    def _run(self, marks: Sequence[str], model: Model | None = None, inputs: Store | None = None) -> Store:
        if self.side.role is Role.CANDIDATE:
            return self.session.build(marks, model, inputs)
        return self.side.runtime.run(Request(model or self.side.model, inputs or self.session.inputs, marks))

    def _observe_live(self, tensors: Sequence[str] | None) -> None:
        model, everything = self.side.model, wanted(self.session, self.side)
        available = set(everything)
        pending = batches(self.session, self.side, everything if tensors is None else tensors)
        self._pieced, splits = tensors is None and len(pending) > 1, 0
        while pending:
            batch = pending.pop(0)
            if self._pieced and (piece := self._run_piece(batch)):
                self._trace.add(piece, batch)
                continue
            self._pieced = False
            # A node is judged on the inputs of its own build, so a batch also marks what it reads.
            read = sources(model, model.behind(batch, available.__contains__))
            try:
                store = self._run([*batch, *(name for name in read if name in available)])
            except RunFailure as error:
                self.run_plain()  # raises if marking is not to blame
                splits += 1
                if len(batch) > 1 and splits <= _MOST_SPLITS and error.kind is not Failure.HUNG:
                    half = len(batch) // 2
                    pending = [batch[:half], batch[half:], *pending]
                else:
                    self._refused += batch
                    available.difference_update(batch)
                continue
            self._trace.add(store, batch)
            if tensors is None and not pending:
                self._trace.add(store, [name for name in model.outputs if name not in model.producer])
        if tensors is None:
            self.fill_in_outputs()

    def _run_piece(self, batch: list[str]) -> Store | None:
        """Only the nodes behind this batch, on what earlier ones gave. Together, the pieces are one marked run."""
        session, model, trace = self.session, self.side.model, self._trace
        nodes = model.behind(batch, lambda name: name in trace and name not in model.static)
        edge = sources(model, nodes)
        if not all(name in session.inputs or name in trace for name in edge):
            return None
        if not all(model.specs[name].tensor for name in (*edge, *batch)):
            return None
        earlier = {name: trace.owners[name] for name in edge if name not in session.inputs}

        def typed(name: str, sample: int) -> Array:
            value, dtype = earlier.get(name, session.inputs).get(name, sample), model.specs[name].dtype
            return value.astype(dtype, copy=False) if dtype is not None and value.dtype.kind not in "US" else value

        samples = (((name, typed(name, sample)) for name in edge) for sample in session.samples)
        inputs = Store.write(session.scratch.new("inputs"), samples)
        declared = [declare_tensor(name, inputs.get(name).dtype, inputs.common_shape(name)) for name in edge]
        piece = cut(model, nodes, declared, [])
        try:
            store = self._run(batch, model.derive(mark(piece, batch[-1:], typed=True)), inputs)
        except RunFailure:
            return None
        finally:
            session.scratch.discard(inputs.folder)
        return store.extended(earlier)


def wanted(session: Session, side: SideSetup) -> list[str]:
    """The tensors to observe, in graph order: with two models, those that they share."""
    if isinstance(side.source, Recording):
        names = side.source.markable(side.model)
    else:
        names = side.runtime.markable(side.model)
    if side.model is not session.model and not session.quantized:
        return [name for name in names if name in session.model.producer]
    return names
