"""What one comparison is about."""

import contextlib
import dataclasses
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import psutil

from layerdiff.backends import select
from layerdiff.backends.base import Request, Runtime, Source, Traits
from layerdiff.backends.capabilities import Oracle
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress
from layerdiff.core.vocabulary import Role
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph.measure import tensor_bytes
from layerdiff.graph.model import Model
from layerdiff.graph.quantizers import is_quantized
from layerdiff.judge.evaluate import Evaluator
from layerdiff.session.samples import RandomInputs

_SHARE_OF_FREE_MEMORY = 0.7  # the sizes that are budgeted are estimates, and the machine has other work

Owned = TypeVar("Owned", bound=Source)


class BudgetSpent(Exception):
    """A search may build no more."""


@dataclass(frozen=True)
class MatchedByPlace:
    """These names mean other tensors in the candidate's model, so its tensors were paired by their places."""

    names: Sequence[str]
    model: str


Choice = select.Substitute | RandomInputs | MatchedByPlace


class Workspace:
    """What a session and all that derive from it work with: a folder, memory, workers, and one count of builds."""

    def __init__(self, options: Options, scratch: Scratch, progress: Progress, stack: contextlib.ExitStack) -> None:
        self.scratch, self.progress = scratch, progress
        self.memory = options.memory or int(psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY)
        self.builds = 0  # of the candidate
        self._options, self._stack = options, stack
        self._oracle: Oracle | None = None
        self._lock = threading.Lock()

    def own(self, source: Owned) -> Owned:
        """It is closed with the session."""
        self._stack.callback(source.close)
        return source

    def offer_as_oracle(self, source: Source) -> None:
        """A reference that can serve spares a third worker."""
        if isinstance(source, Oracle):
            self._oracle = source

    @property
    def oracle(self) -> Oracle:
        with self._lock:
            if self._oracle is None:
                self._oracle = self.own(select.open_oracle(self._options, self.scratch))
            return self._oracle


@dataclass(frozen=True)
class SideSetup:
    """One side: where its numbers come from, and the model that it runs or ran."""

    role: Role
    source: Source
    model: Model
    saved_plain: Store | None = None  # outputs of the unmarked model that came in a file of their own
    misleading: Sequence[str] = ()  # names in a recording that mean other tensors than in the session's model

    @property
    def traits(self) -> Traits:
        return self.source.traits

    @property
    def live(self) -> bool:
        """Whether it can run any graph, marked in any way."""
        return isinstance(self.source, Runtime)

    @property
    def picks_own_formats(self) -> bool:
        return isinstance(self.source, Runtime) and self.source.picks_own_formats

    @property
    def runtime(self) -> Runtime:
        assert isinstance(self.source, Runtime), "only a live side has a runtime"
        return self.source


@dataclass(frozen=True, eq=False)
class Session:
    """A model, its samples and two sides. It never changes: the `with_` methods derive others over one workspace.

    `model` says what each node should compute. The candidate may run another file, with the same inputs.
    """

    options: Options
    workspace: Workspace
    model: Model
    inputs: Store
    candidate: SideSetup
    reference: SideSetup
    choices: Sequence[Choice]  # that were made for the user
    budget: int | None = None  # the count of builds at which `BudgetSpent` is raised

    def with_inputs(self, inputs: Store) -> "Session":
        return dataclasses.replace(self, inputs=inputs)

    def with_candidate_model(self, model: Model) -> "Session":
        return dataclasses.replace(self, candidate=dataclasses.replace(self.candidate, model=model))

    def with_budget(self, budget: int | None) -> "Session":
        return dataclasses.replace(self, budget=budget)

    @property
    def scratch(self) -> Scratch:
        return self.workspace.scratch

    @property
    def progress(self) -> Progress:
        return self.workspace.progress

    @property
    def builds(self) -> int:
        return self.workspace.builds

    @property
    def samples(self) -> range:
        return range(len(self.inputs))

    @cached_property
    def sizes(self) -> Mapping[str, int]:
        """Bytes of each tensor, as estimated for the largest sample."""
        inputs = self.inputs
        largest = max(self.samples, key=lambda sample: sum(inputs.nbytes(name, sample) for name in inputs.names))
        return tensor_bytes(self.model, {name: inputs.shape(name, largest) for name in inputs.names})

    @cached_property
    def quantized(self) -> bool:
        """Whether the candidate's model is a quantized form of a float one."""
        other = self.candidate.model
        return other is not self.model and is_quantized(other) and not is_quantized(self.model)

    def next_build(
        self, marks: Sequence[str] = (), model: Model | None = None, inputs: Store | None = None, *, fresh: bool = False
    ) -> Request:
        """Count one build of the candidate, and give the request for it."""
        if self.budget is not None and self.builds >= self.budget:
            raise BudgetSpent
        self.workspace.builds += 1
        return Request(model or self.candidate.model, inputs or self.inputs, marks, fresh)

    def build(
        self, marks: Sequence[str] = (), model: Model | None = None, inputs: Store | None = None, *, fresh: bool = False
    ) -> Store:
        """One counted run of a live candidate: by default, of its own model on all samples."""
        return self.candidate.runtime.run(self.next_build(marks, model, inputs, fresh=fresh))

    def experiment(self, model: Model, inputs: Store, marks: Sequence[str] = ()) -> Store:
        """A run in the oracle, which counts as no build."""
        return self.workspace.oracle.run(Request(model, inputs, marks))

    def evaluator(self, model: Model) -> Evaluator:
        """The oracle is started only if an operator needs it."""
        return Evaluator(model, lambda proto, feeds: self.workspace.oracle.evaluate(proto, feeds))

    def store(self, *samples: Mapping[str, Any]) -> Store:
        return Store.write(self.scratch.new("values"), (sample.items() for sample in samples))
