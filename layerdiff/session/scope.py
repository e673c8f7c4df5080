"""What the user cares about among a model's outputs, and by which measures."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.core.requirement import Requirement, matching
from layerdiff.core.text import near_miss
from layerdiff.data.feedback import Feedback
from layerdiff.data.files import existing
from layerdiff.data.scripts import run_file
from layerdiff.graph.model import Model
from layerdiff.graph.state import cache_of


@dataclass(frozen=True)
class Demand:
    """A requirement with its names looked up. Each group of outputs is measured by itself; with none, we choose."""

    requirement: Requirement
    groups: Sequence[tuple[str, ...]]
    function: Callable[..., Any] | None  # the user's own


@dataclass(frozen=True)
class Scope:
    """`results` must meet the limit. `outputs` are compared: those, and any state that is fed back."""

    outputs: Sequence[str]
    results: Sequence[str]
    state: Collection[str]  # outputs that are there to be fed back, whether they are in this run or not
    demands: Sequence[Demand]

    @classmethod
    def of(cls, model: Model, options: Options, feedback: Feedback | None) -> "Scope":
        chosen = {name for pattern in options.only for name in matching(pattern, model.outputs, "--only")}
        fed_back = set(feedback.state.values()) if feedback else set()
        counted = chosen or set(model.outputs) - fed_back or fed_back
        outputs = [name for name in model.outputs if name in counted or name in fed_back]
        demands = [_demand(each, model, outputs) for each in options.requirements]
        state = (fed_back or set(cache_of(model).values())) - (counted if feedback or chosen else set())
        return cls(outputs, [name for name in outputs if name in counted], state, demands)


def _demand(requirement: Requirement, model: Model, outputs: Sequence[str]) -> Demand:
    named, flag = requirement.outputs, f'--require "{requirement}"'
    patterns = [named] if named in model.outputs else [each.strip() for each in named.split(",") if each.strip()]
    names = list(dict.fromkeys(name for pattern in patterns for name in matching(pattern, model.outputs, flag)))
    if names and set(names).isdisjoint(outputs):
        raise InputError(f'{flag} is about "{names[0]}", which --only leaves out. Add it there.')
    names = [name for name in names if name in outputs]
    groups = [tuple(names)] if len(patterns) > 1 else [(name,) for name in names]
    return Demand(requirement, groups, _function(requirement))


def _function(requirement: Requirement) -> Callable[..., Any] | None:
    if requirement.file is None:
        return None
    defined: Mapping[str, Any] = run_file(existing(requirement.file, "--require file"), "--require file")
    if not callable(function := defined.get(requirement.metric)):
        hint = near_miss(requirement.metric, (name for name, each in defined.items() if callable(each)))
        raise InputError(
            f"{requirement.file} has no function {requirement.metric}."
            + (hint or f" Define {requirement.metric}(candidate, reference).")
        )
    return function
