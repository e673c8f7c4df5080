"""For a side whose runtime leaves some nodes to another provider: where each one ran."""

from layerdiff.backends.base import Source
from layerdiff.backends.capabilities import HandsOver, Placement
from layerdiff.core.errors import BackendError
from layerdiff.core.text import listing
from layerdiff.data.store import Store
from layerdiff.graph.model import Model
from layerdiff.judge.stretch import Stretch


def placement_in(source: Source, results: Store) -> Placement | None:
    return source.placement_in(results) if isinstance(source, HandsOver) else None


def check_placement(source: Source, model: Model, results: Store) -> Placement | None:
    """For a run of the whole model as it ships. Raises BackendError if the named provider had no part in it."""
    placement = placement_in(source, results)
    if placement and not placement.own:
        others = listing(dict.fromkeys(placement.elsewhere.values()))
        ops = listing(dict.fromkeys(model.by_name[name].op for name in placement.elsewhere if name in model.by_name))
        left = f": it left {ops or 'all'} to the {others} provider" if others else ""
        raise BackendError(
            f"The {placement.provider} provider ran no node of {model.label}{left}. The numbers would say nothing "
            "about it. Check which operators and types it supports, or use --candidate ort."
        )
    return placement


def handed_to(source: Source, stretch: Stretch) -> str | None:
    """The other provider that ran all of this stretch, if one did."""
    placement = placement_in(source, stretch.store)
    providers = {placement.elsewhere.get(node.name) for node in stretch.working} if placement else set()
    return providers.pop() if len(providers) == 1 else None


def ran_on_cpu(source: Source, stretch: Stretch) -> bool:
    placement = placement_in(source, stretch.store)
    return placement is not None and all(node.name in placement.on_cpu for node in stretch.working)
