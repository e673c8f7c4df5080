"""The witness `alone`: cut out, and run on the operands that it was seen to get, is a suspect wrong again?"""

from collections.abc import Sequence
from dataclasses import replace

from layerdiff.backends.base import Request
from layerdiff.core.errors import RunFailure
from layerdiff.core.text import count
from layerdiff.core.vocabulary import Role
from layerdiff.diagnosis.evidence import SideEvidence
from layerdiff.graph.apart import name_in, side_by_side
from layerdiff.graph.cut import sources
from layerdiff.graph.model import Node
from layerdiff.judge.decide import judge_sample
from layerdiff.judge.judgement import Status
from layerdiff.numerics.formats import Array
from layerdiff.session.session import BudgetSpent, Session

_SHARE_OF_MEMORY = 0.25  # for the operands; the runtime holds them again, with the results

Cut = tuple[list[Node], dict[str, Array], str]


def wrong_alone(session: Session, side: SideEvidence, suspects: Sequence[str]) -> dict[str, bool]:
    """One build serves all. A suspect that cannot be run alone is left out."""
    memory = session.workspace.memory
    cuts, room = [], min(memory, side.setup.traits.memory or memory) * _SHARE_OF_MEMORY
    for name in suspects if side.setup.live else ():
        if (cut := _cut_out(session, side, name)) and (size := sum(x.nbytes for x in cut[1].values())) <= room:
            cuts.append(cut)
            room -= size
    if not cuts:
        return {}
    session.progress(f"Running {count(len(cuts), 'suspect')} alone")
    feeds = {name_in(number, name): x for number, (_, values, _) in enumerate(cuts) for name, x in values.items()}
    model, inputs = side_by_side(side.setup.model, cuts), session.store(feeds)
    try:
        counted = session.next_build(model=model, inputs=inputs) if side.role is Role.CANDIDATE else None
        results = session.run_on(side.setup.runtime, replace(counted or Request(model, inputs), is_part=True))
    except (RunFailure, BudgetSpent):
        return {}
    statuses = {
        name: _judged(session, side, name, results.get(name_in(number, name)))
        for number, (_, _, name) in enumerate(cuts)
    }
    for store in (inputs, results):
        session.scratch.discard(store.folder)
    return {name: each is Status.FAULT for name, each in statuses.items() if each in (Status.SOUND, Status.FAULT)}


def _cut_out(session: Session, side: SideEvidence, name: str) -> Cut | None:
    """The side's own nodes. Constants stay constants, since a runtime may have other kernels for those."""
    model, store, sample = side.setup.model, side.stretches[name].store, side.judgements[name].sample

    def seen(each: str) -> bool:
        return each in store and each not in model.static and each not in side.mismatched

    nodes, values = model.behind([name], seen), {}
    for each in sources(model, nodes):
        holder, spec = session.inputs if each in session.inputs else store, model.specs[each]
        if each not in holder or not spec.tensor or spec.optional:
            return None
        value = holder.get(each, sample)
        values[each] = value if spec.dtype is None or value.dtype.kind in "US" else value.astype(spec.dtype, copy=False)
    return (nodes, values, name) if nodes and model.specs[name].tensor else None


def _judged(session: Session, side: SideEvidence, name: str, result: Array) -> Status:
    stretch, sample = side.stretches[name], side.judgements[name].sample
    held = {each: stretch.store.get(each, sample) for each in stretch.sources if each in stretch.store}
    fed = {each: session.inputs.get(each, sample) for each in stretch.sources if each in session.inputs}
    store, inputs = session.store(held | {name: result}), session.store(fed)
    alone = replace(stretch, targets=[name], store=store)
    assumed = replace(side.assumed.at(stretch), recomputes=False)
    status = judge_sample(side.evaluator, alone, inputs, assumed, 0)[name].status
    for each in (store, inputs):
        session.scratch.discard(each.folder)
    return status
