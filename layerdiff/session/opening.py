"""From what the user gave to an open session."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from layerdiff.backends import registry, select
from layerdiff.backends.base import Recording, Runtime, Source
from layerdiff.backends.capabilities import EngineBuilder, PrebuiltEngine
from layerdiff.backends.pytorch.module import PyTorch, is_pytorch
from layerdiff.backends.recording.files import SavedOutputs
from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress, silent
from layerdiff.core.text import listing, near_miss
from layerdiff.core.vocabulary import COARSE_FLOATS, SIXTEEN_BIT, Precision, Role
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.graph import files, twins
from layerdiff.graph.float_types import computes_in_fp16, narrow_formats
from layerdiff.graph.model import Model
from layerdiff.graph.quantizers import is_quantized
from layerdiff.session import conversion
from layerdiff.session.choices import Choice, ComputedByFunction, FunctionsInlined, MatchedByPlace
from layerdiff.session.excerpts import with_reference_steps
from layerdiff.session.numbering import Numbering
from layerdiff.session.samples import stored_samples
from layerdiff.session.scope import Scope
from layerdiff.session.session import Session, SideSetup, Workspace
from layerdiff.session.stand_ins import SameNoise, StandIns


@contextlib.contextmanager
def open_session(
    model: Any,
    inputs: Any,
    options: Options,
    progress: Progress = silent,
    parent: Path | None = None,
    *,
    converted_to: Precision | None = None,
) -> Iterator[Session]:
    """Its workers and tensors last until the block ends. `parent` is where the tensors go meanwhile.

    `converted_to` says that the candidate will be handed models whose types are set for that precision. If the
    user's model has 16-bit types already, it is the candidate's, and the session's own is its form in FP32.
    """
    with contextlib.ExitStack() as stack:
        try:
            scratch = stack.enter_context(contextlib.closing(Scratch(parent)))
            yield _open(model, inputs, options, Workspace(options, scratch, progress, stack), converted_to)
        except OSError as error:
            raise InputError.for_full_disk(error) or error from None


def _open(source: Any, samples: Any, options: Options, workspace: Workspace, converted_to: Precision | None) -> Session:
    # Workers start first, so that they import their runtimes while the model loads. Files need the model.
    if is_pytorch(options.candidate) and not _is_script(options.candidate):
        raise InputError("A PyTorch module can only be the reference. Give it as --reference.")
    reference = _start_reference(options, workspace)
    candidate, substitute = _start_candidate(options, workspace, converted_to)
    choices: list[Choice] = []

    workspace.progress("Loading the model")
    model = files.load(source, workspace.scratch.new("model"))
    is_random = samples is None and not options.prompt and any(not spec.optional for spec in model.inputs)
    if is_random and (candidate is None or reference is None) and not _names_an_engine(options):
        raise InputError("Saved outputs hold no inputs. Give the ones that they were made from as --inputs.")
    workspace.progress("Reading the inputs")
    given = stored_samples(model, samples, options, workspace.scratch, source)
    inputs, feedback = given.store, given.feedback
    choices += given.choices
    scope = Scope.of(model, options, feedback)
    model = model.with_fed_initializers(inputs)
    other = _candidate_model(model, inputs, options, workspace)

    is_on_cpu = substitute is not None and not substitute.emulated and options.candidate_python is None
    if candidate and substitute and is_on_cpu and not options.precision and computes_in_fp16(other):
        candidate.close()
        candidate, substitute = select.open_for_fp16_file(options, workspace.scratch, substitute)
        workspace.own(candidate)
    misleading, meanings = _misleading_names(model, other)
    if misleading and candidate:
        choices.append(MatchedByPlace(misleading, other.label))
        other, misleading = twins.with_names_of(other, meanings), []
    choices[:0] = [substitute] if substitute else []
    choices += candidate.departures(other) if isinstance(candidate, EngineBuilder) and options.like_trtexec else []

    ours: Source = candidate or _open_recording(options.candidate, Role.CANDIDATE, other, options, workspace)
    theirs = reference or _open_recording(options.reference, Role.REFERENCE, model, options, workspace)
    saved_plain = _saved_plain(ours, other, inputs, options, workspace)
    _check_allowed(options, model, other)
    numbering = Numbering(len(inputs), feedback.steps if feedback else None)

    def session_of(model: Model, other: Model) -> Session:
        file = _file_of(source if options.candidate_model is None else options.candidate_model)
        first = SideSetup(Role.CANDIDATE, ours, other, saved_plain, misleading, file=file)
        sides = first, SideSetup(Role.REFERENCE, theirs, model, file=_file_of(source))
        models = [model] if other is model else [model, other]
        stand_ins = StandIns(models, options, lambda: workspace.oracle, both_live=all(side.live for side in sides))
        told = (*choices, *_stand_in_choices(stand_ins, first, options))
        return Session(
            options, workspace, model, inputs, *sides, told, stand_ins, scope, numbering, feedback, given.tokenizer
        )

    session = session_of(model, other)
    if (ready := _ready_for_conversion(session, converted_to)) != (model, other):
        choices += [FunctionsInlined()] if other.proto.functions and not ready[1].proto.functions else []
        session = session_of(*ready)
    return with_reference_steps(session) if feedback else session


def _is_script(choice: Any) -> bool:
    return isinstance(choice, str | os.PathLike) and registry.name_of_own(choice) is not None


def _ready_for_conversion(session: Session, converted_to: Precision | None) -> tuple[Model, Model]:
    """The session's model and the candidate's. Raises InputError if the format that was asked for reaches no node."""
    model, side, precision = session.model, session.candidate, converted_to or session.options.precision
    if not side.live or side.picks_own_formats or not (precision in COARSE_FLOATS or narrow_formats(side.model)):
        return model, side.model
    other = conversion.with_learned_types(session, side.model)
    if precision in SIXTEEN_BIT:
        conversion.check_convertible(session, other, precision)
    if side.model is not model:
        return model, other
    return conversion.meant_and_given(session, other) if converted_to in SIXTEEN_BIT else (other, other)


def _stand_in_choices(stand_ins: StandIns, candidate: SideSetup, options: Options) -> Iterator[Choice]:
    if stand_ins.same_noise and stand_ins.random:
        yield SameNoise([node.name for node in stand_ins.random], options.seed)
    computed = stand_ins.computed(candidate.model)
    inner = [each for node in computed for each in stand_ins.custom_operators(candidate.model, node)]
    functions = {node.op: each for node in inner if (each := stand_ins.function_for(node))}
    if functions and candidate.live and candidate.traits.oracle_kernels:
        names = list(dict.fromkeys(each.path.name for each in functions.values()))
        yield ComputedByFunction(list(functions), names, [node.name for node in computed if node not in inner])


def _start_reference(options: Options, workspace: Workspace) -> Source | None:
    """None if it is a recording."""
    choice = select.DEFAULT_REFERENCE if options.reference is None else options.reference
    host = workspace.host_of(Role.REFERENCE)
    if registry.is_name(choice):
        runtime = workspace.own(select.open_reference(choice, options, workspace.scratch, host))
        workspace.offer_as_oracle(runtime)
        return runtime
    if options.reference_provider_options:
        raise InputError("--reference-provider-option goes with a provider as --reference, such as ort:cuda.")
    return workspace.own(PyTorch(choice, options, workspace.scratch, host)) if is_pytorch(choice) else None


def _start_candidate(
    options: Options, workspace: Workspace, converted_to: Precision | None
) -> tuple[Runtime | None, select.Substitute | None]:
    """No runtime if it is a recording."""
    host = workspace.host_of(Role.CANDIDATE)
    name = options.candidate if registry.is_name(options.candidate) else registry.name_of_own(options.candidate)
    if name is not None:
        return workspace.own(select.open_candidate(name, options, workspace.scratch, host, converted_to)), None
    if options.provider_options:
        raise InputError("--provider-option goes with a provider as --candidate, such as ort:cuda.")
    if options.candidate is not None:
        return None, None
    runtime, substitute = select.open_default(options, workspace.scratch, host, converted_to)
    return workspace.own(runtime), substitute


def _names_an_engine(options: Options) -> bool:
    """An engine is the one kind of recording that takes new inputs."""
    given = [each for each in (options.candidate, options.reference) if isinstance(each, str | Path)]
    return any(select.is_engine(Path(each)) for each in given)


def _candidate_model(model: Model, inputs: Store, options: Options, workspace: Workspace) -> Model:
    if options.candidate_model is None:
        return model
    other = files.load(options.candidate_model, workspace.scratch.new("model")).with_fed_initializers(inputs)
    if missing := [spec for spec in other.inputs if not spec.optional and spec.name not in inputs]:
        raise InputError(
            f"{other.label} takes {listing(map(str, missing))}, which {model.label} does not. "
            "Give the two models the same input names."
        )
    if not set(other.outputs) & set(model.outputs):
        raise InputError(f"{other.label} and {model.label} share no output. Give them the same output names.")
    return other


def _misleading_names(model: Model, other: Model) -> tuple[list[str], dict[str, str]]:
    """A quantized form answers to its own graph, whatever its names mean."""
    if other is model or (is_quantized(other) and not is_quantized(model)):
        return [], {}
    return twins.misleading_names(model, other)


def _open_recording(choice: Any, role: Role, model: Model, options: Options, workspace: Workspace) -> Recording:
    path = select.file_of(choice, role)
    options = options if role is Role.CANDIDATE else options.for_reference()
    host = workspace.host_of(role)
    if select.is_engine(path):
        return workspace.own(select.open_engine(path, options, workspace.scratch, host, options.precision))
    if host.is_far:
        raise InputError(f"{path} holds saved outputs, so nothing would run in --{role}-python. Leave that out.")
    workspace.progress(f"Reading {path.name}")
    build = options.trtexec.build if options.trtexec else None
    return SavedOutputs(path, model, workspace.scratch, role, options.precision, build)


def _saved_plain(
    candidate: Source, model: Model, inputs: Store, options: Options, workspace: Workspace
) -> Store | None:
    if options.candidate_plain is None:
        return None
    if isinstance(candidate, Runtime | PrebuiltEngine):
        raise InputError("--candidate-plain goes with saved outputs as --candidate. A runtime runs both itself.")
    return _open_recording(options.candidate_plain, Role.CANDIDATE, model, options, workspace).tensors(model, inputs)


def _file_of(source: Any) -> str | None:
    """In a form that no command takes for a flag."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = os.path.expanduser(source)
    return os.path.join(os.curdir, path) if path.startswith("-") else path


def _check_allowed(options: Options, model: Model, other: Model) -> None:
    for name in options.allow:
        if name not in model.by_name and name not in other.by_name:
            hint = near_miss(name, model.by_name) or " Use a name from the report."
            raise InputError(f'--allow names "{name}", which is no node of {model.label}.{hint}')
