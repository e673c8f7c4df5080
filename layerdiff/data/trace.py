"""What was observed of one side, possibly over several builds."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from layerdiff.data.store import Store
from layerdiff.numerics.formats import Array


@dataclass
class Trace:
    """Builds differ, so a node is judged on inputs from the build that its output came from: its owner."""

    owners: dict[str, Store] = field(default_factory=dict)

    def add(self, store: Store, names: Iterable[str] | None = None) -> "Trace":
        for name in store.names if names is None else names:
            if name in store:
                self.owners.setdefault(name, store)
        return self

    def __contains__(self, name: str) -> bool:
        return name in self.owners

    def get(self, name: str, sample: int = 0) -> Array:
        return self.owners[name].get(name, sample)

    @property
    def stores(self) -> list[Store]:
        return list({id(store): store for store in self.owners.values()}.values())
