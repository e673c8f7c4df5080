"""One comparison's model, inputs and two sides, opened and closed together."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from layerdiff.analysis.samples import random_note, samples_for
from layerdiff.backends import select
from layerdiff.backends.base import Backend, Traits
from layerdiff.backends.ort import OnnxRuntime
from layerdiff.backends.pytorch import PyTorch, is_pytorch
from layerdiff.backends.saved import Saved
from layerdiff.backends.trt import Engine
from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress, silent
from layerdiff.core.text import listing, near_miss
from layerdiff.data.capture import Paired
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.data.trace import Trace
from layerdiff.graph import files
from layerdiff.graph.measure import tensor_bytes
from layerdiff.graph.model import Model
from layerdiff.graph.quantizers import is_quantized

_SHARE_OF_FREE_MEMORY = 0.7


class BudgetSpent(Exception):
    """A search may build no more."""


@dataclass
class Subject:
    """One side: what runs, on what, and what has been seen of it."""

    role: str
    backend: Backend
    model: Model
    plain: Store | None = None
    trace: Trace = field(default_factory=Trace)
    refused: list[str] = field(default_factory=list)  # tensors that would not build as outputs
    pieced: bool = False  # its trace was made piece by piece, each on the results of those before

    @cached_property
    def traits(self) -> Traits:
        return self.backend.traits()


class Job:
    model: Model
    inputs: Store
    candidate: Subject
    reference: Subject

    def __init__(self, options: Options, scratch: Scratch, progress: Progress, stack: contextlib.ExitStack) -> None:
        self.options, self.scratch, self.progress, self._stack = options, scratch, progress, stack
        self.setup: list[str] = []  # choices that were made for the user
        self.paired: Paired | None = None  # with PyTorch as the reference
        self.emulations: dict[str, Store | None] = {}  # the outputs in each precision, on the CPU
        self.builds = 0
        self.budget: int | None = None
        self.memory = options.memory or int(psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY)
        self._oracle: OnnxRuntime | None = None
        self._lock = threading.Lock()

    def own(self, backend: Any) -> Any:
        self._stack.callback(backend.close)
        return backend

    @property
    def oracle(self) -> OnnxRuntime:
        """Unoptimized ONNX Runtime, for layerdiff's own experiments."""
        with self._lock:
            if self._oracle is None:
                self._oracle = self.own(OnnxRuntime("ort:plain", self.options, self.scratch))
            return self._oracle

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Bytes of each tensor, as estimated for the largest sample."""
        inputs = self.inputs
        largest = max(range(len(inputs)), key=lambda sample: sum(inputs.nbytes(name, sample) for name in inputs.names))
        return tensor_bytes(self.model, {name: inputs.shape(name, largest) for name in inputs.names})

    @cached_property
    def quantized(self) -> bool:
        """Whether the candidate's model is a quantized form of a float one."""
        return is_quantized(self.candidate.model) and not is_quantized(self.model)

    def build(
        self, marks: Sequence[str] = (), model: Model | None = None, inputs: Store | None = None, **switches: Any
    ) -> Store:
        """One counted run of the candidate."""
        if self.budget is not None and self.builds >= self.budget:
            raise BudgetSpent
        self.builds += self.candidate.traits.live
        return self.candidate.backend.run(model or self.candidate.model, inputs or self.inputs, marks, **switches)

    def store(self, *samples: dict[str, Any]) -> Store:
        return Store.write(self.scratch.new("values"), (sample.items() for sample in samples))

    def open(self, model: Any, inputs: Any, *, emulate: bool = False) -> None:
        """Workers start first, so that they import their runtimes while the model loads."""
        options, scratch = self.options, self.scratch
        choice = "ort:plain" if options.reference is None else options.reference
        reference = (
            self.own(select.named(choice, options, scratch, _reference_precision(choice)))
            if select.is_name(choice)
            else None
        )
        if is_pytorch(options.candidate):
            raise InputError("A PyTorch module can only be the reference. Give it as --reference.")
        if is_pytorch(choice):
            reference = self.own(PyTorch(choice, options, scratch))
        if choice == "ort:plain":
            self._oracle = reference
        candidate = None
        if options.candidate is None:
            candidate, reason = select.default(options, scratch, options.precision, emulate=emulate)
            self.own(candidate)
            self.setup += filter(None, [reason])
        elif select.is_name(options.candidate):
            candidate = self.own(select.named(options.candidate, options, scratch, options.precision))
        self.progress("Loading the model")
        self.model = files.load(model, scratch.new("model"))
        self._read_inputs(inputs, live=candidate is not None and reference is not None)
        other = self._candidate_model()
        self.candidate = Subject(
            "candidate", candidate or self._from_file(options.candidate, other, "candidate"), other
        )
        self.reference = Subject("reference", reference or self._from_file(choice, self.model, "reference"), self.model)
        if options.candidate_plain is not None:
            if not isinstance(self.candidate.backend, Saved):
                raise InputError(
                    "--candidate-plain goes with saved outputs as --candidate. A runtime runs both itself."
                )
            self.candidate.plain = self._from_file(options.candidate_plain, other, "candidate").run(other, self.inputs)
        for name in options.allow:
            if name not in self.model.by_name and name not in other.by_name:
                hint = near_miss(name, self.model.by_name) or " Use a name from the report."
                raise InputError(f'--allow names "{name}", which is no node of {self.model.label}.{hint}')

    def _read_inputs(self, source: Any, live: bool) -> None:
        model, options = self.model, self.options
        if source is None and any(not spec.optional for spec in model.inputs):
            named = [Path(each) for each in (options.candidate, options.reference) if isinstance(each, str | Path)]
            if not live and not any(map(select.is_engine, named)):
                raise InputError("Saved outputs hold no inputs. Give the ones that they were made from as --inputs.")
            self.setup.append(random_note(options))
        self.progress("Reading the inputs")
        samples = samples_for(model, source, options)
        self.inputs = Store.write(self.scratch.new("inputs"), (sample.items() for sample in samples))
        self.model = self._without_overridden(model)

    def _without_overridden(self, model: Model) -> Model:
        """An initializer that the samples override is an input like any other."""
        if not any(name in model.initializers for name in self.inputs.names):
            return model
        proto = model.copy_proto()
        kept = [tensor for tensor in proto.graph.initializer if tensor.name not in self.inputs]
        del proto.graph.initializer[:]
        proto.graph.initializer.extend(kept)
        return Model(proto, model.folder, model.label)

    def _candidate_model(self) -> Model:
        if self.options.candidate_model is None:
            return self.model
        other = self._without_overridden(files.load(self.options.candidate_model, self.scratch.new("model")))
        if missing := [spec for spec in other.inputs if not spec.optional and spec.name not in self.inputs]:
            raise InputError(
                f"{other.label} takes {listing(map(str, missing))}, which {self.model.label} does not. "
                "Give the two models the same input names."
            )
        if not set(other.outputs) & set(self.model.outputs):
            raise InputError(f"{other.label} and {self.model.label} share no output. Give them the same output names.")
        return other

    def _from_file(self, choice: Any, model: Model, role: str) -> Backend:
        path = select.file_of(choice, role)
        precision = self.options.precision if role == "candidate" else None
        if select.is_engine(path):
            return self.own(Engine(path, self.options, self.scratch, precision))
        self.progress(f"Reading {path.name}")
        saved = Saved(path, model, self.scratch, role, precision)
        if not saved.markable(model):
            held = listing(f'"{name}"' for name in saved.store.names)
            wanted = listing(f'"{name}"' for name in model.outputs)
            raise InputError(
                f"{path} holds {held}, and no tensor of {model.label}, whose outputs are {wanted}. "
                "Nothing can be compared: save this model's outputs under their own names."
            )
        return saved


def _reference_precision(name: str) -> str | None:
    return "fp32" if name in ("trt", "ort:cuda", "ort:tensorrt", "emulate") else None


@contextlib.contextmanager
def open_job(
    model: Any,
    inputs: Any,
    options: Options,
    progress: Progress = silent,
    parent: Path | None = None,
    *,
    emulate: bool = False,
) -> Iterator[Job]:
    """`parent` is where the tensors go while it runs. `emulate` is the default candidate even in FP32."""
    with contextlib.ExitStack() as stack:
        try:
            scratch = stack.enter_context(contextlib.closing(Scratch(parent)))
            job = Job(options, scratch, progress, stack)
            job.open(model, inputs, emulate=emulate)
            yield job
        except OSError as error:
            raise InputError.for_full_disk(error) or error from None
