"""Which node inside a wrong If, Loop, Scan or function: the body is lifted out, and run with its tensors marked.

Each iteration is one sample, on the state that a sound run has there. Up to the first wrong iteration that is the
state which the side had too, so one build serves all of them.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerdiff.backends.base import Request
from layerdiff.core.errors import RunFailure
from layerdiff.core.vocabulary import Role
from layerdiff.data.trace import Trace
from layerdiff.diagnosis.collect import judge_for
from layerdiff.graph.bodies import Bodies, Body
from layerdiff.graph.cut import declare_tensor
from layerdiff.graph.lift import is_constant, lift, taken_from_outside
from layerdiff.graph.model import Model, Node, spec_of
from layerdiff.judge.control import Unrolling
from layerdiff.judge.judgement import Status
from layerdiff.judge.replay import Replay
from layerdiff.judge.stretch import Stretch
from layerdiff.judge.trace import JudgedTrace
from layerdiff.numerics.formats import Array, is_unquantized_float
from layerdiff.session.session import BudgetSpent, Session, SideSetup

_SHARE_OF_MEMORY = 0.02  # for the iterations' inputs; all of the body's tensors come on top, on disk


@dataclass(frozen=True)
class InnerFault:
    """The first tensor of a body that is wrong, in the first iteration in which it is. `judged` is the lifted body."""

    judged: JudgedTrace
    name: str
    iteration: int | None
    own: Model  # the body as the side has it


def body_holder(judged: JudgedTrace, name: str) -> Node | None:
    """The last node of this tensor's stretch that has a body. A Loop's sequence is observed only further down."""
    return next((node for node in reversed(judged.stretches[name].working) if judged.evaluator.bodies.of(node)), None)


def look_inside(session: Session, setup: SideSetup, judged: JudgedTrace, name: str) -> InnerFault | None:
    """None if the side cannot run the body alone, or if the body is right then."""
    node = body_holder(judged, name)
    own = setup.model.producer.get(node.writes[0]) if node else None
    if not setup.live or node is None or own is None or own.op != node.op:
        return None
    key, entries = _entries(judged, name, node, session.workspace.memory * _SHARE_OF_MEMORY)
    meant, own_body = judged.evaluator.bodies.of(node).get(key), Bodies(setup.model).of(own).get(key)
    if not meant or not own_body or own_body.inputs != meant.inputs:
        return None
    inside = _session_inside(session, setup, judged.model, (meant, own_body), node, entries)
    if inside is None or (lifted := _run(inside)) is None:
        return None
    wrong = [(_first_wrong_sample(lifted, each), at, each) for at, each in enumerate(lifted.with_status(Status.FAULT))]
    if not wrong:
        return None
    sample, _, first = min(wrong)
    judgement = lifted.on_sample(first, sample)
    lifted = dataclasses.replace(lifted, judgements={**lifted.judgements, first: judgement})
    iteration = sample if node.op in ("Loop", "Scan") else None
    if deeper := look_inside(inside, inside.candidate, lifted, first):
        return deeper if iteration is None else dataclasses.replace(deeper, iteration=iteration)
    return InnerFault(lifted, first, iteration, inside.candidate.model)


def _entries(judged: JudgedTrace, name: str, node: Node, room: float) -> tuple[str, list[dict[str, Any]]]:
    """Which of the node's bodies runs, and what that holds each time that it starts."""
    stretch, evaluator = judged.stretches[name], judged.evaluator
    up_to_it = Stretch.of(judged.model, node.writes[:1], stretch.store, stretch.sources)
    keys, entries = [""], list[dict[str, Any]]()

    def entered(body: Body, values: dict[str, Any]) -> None:
        keys.extend(key for key, each in evaluator.bodies.of(node).items() if each is body)
        changing = [
            values[each] for each in (*body.inputs, *taken_from_outside(body)) if each not in judged.model.static
        ]
        if len(entries) * sum(getattr(each, "nbytes", 0) for each in changing) <= room:
            entries.append(values)

    with np.errstate(all="ignore"):
        replay = Replay(evaluator, up_to_it, judged.inputs, judged.judgements[name].sample)
        Unrolling(evaluator.bodies, evaluator.values, entered).results(node, {n: replay.values[n] for n in node.reads})
    return keys[-1], entries


def _session_inside(
    session: Session,
    setup: SideSetup,
    model: Model,
    bodies: tuple[Body, Body],
    node: Node,
    entries: Sequence[Mapping[str, Any]],
) -> Session | None:
    """Its model is the body as it is meant, and its candidate the side with the body as that has it."""
    owners = list(zip((model, setup.model), bodies, strict=True))
    outer = [name for owner, body in owners for name in taken_from_outside(body) if not is_constant(owner, name)]
    names = list(dict.fromkeys([*bodies[0].inputs, *outer]))
    # Not a sequence, nor a tensor that only the side's own model has.
    names = [name for name in names if all(isinstance(entry.get(name), np.ndarray) for entry in entries)]
    types = _declared_types(setup.model, bodies[1], node, outer)
    inputs = session.store(*({name: _typed(entry[name], types.get(name)) for name in names} for entry in entries))
    declared = {name: declare_tensor(name, inputs.get(name).dtype, inputs.common_shape(name)) for name in names}
    meant, own = (lift(owner, body, declared) for owner, body in owners)
    if meant is None or own is None or not names:
        return None
    side = SideSetup(setup.role, setup.source, meant if setup.model is model else own)
    return dataclasses.replace(session, model=meant, inputs=inputs, candidate=side)


def _declared_types(model: Model, body: Body, node: Node, outer: Sequence[str]) -> dict[str, Any]:
    """A function declares no types, and has those of its operands."""
    types = {name: model.specs[name].dtype for name in outer if name in model.specs}
    if not node.standard:
        operands = [model.specs.get(name) for name in node.inputs if name]
        return {name: spec.dtype for name, spec in zip(body.inputs, operands, strict=True) if spec}
    return types | {value.name: spec_of(value).dtype for value in body.graph.input}


def _typed(value: Array, dtype: np.dtype[Any] | None) -> Array:
    if not is_unquantized_float(value):
        return value
    with np.errstate(over="ignore"):
        return value.astype(np.float32 if dtype is None else dtype)


def _run(inside: Session) -> JudgedTrace | None:
    side = inside.candidate
    inside.progress("Running a body alone")
    try:
        marks = [name for name in side.runtime.markable(side.model) if name in inside.model.producer]
        request = inside.next_build(marks) if side.role is Role.CANDIDATE else Request(side.model, inside.inputs, marks)
        store = inside.run_on(side.runtime, dataclasses.replace(request, is_part=True))
    except (RunFailure, BudgetSpent):
        return None
    judge = judge_for(inside, side, inside.model)
    judge.judge(Trace().add(store, marks))
    return judge.result()


def _first_wrong_sample(lifted: JudgedTrace, name: str) -> int:
    samples = range(lifted.judgements[name].sample)
    return next((each for each in samples if lifted.on_sample(name, each).status is Status.FAULT), len(samples))
