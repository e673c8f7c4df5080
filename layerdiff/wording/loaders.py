"""What was done to a loader's feeds."""

from layerdiff.core.text import quoted
from layerdiff.data.loaders import DroppedKeys, RenamedKey, UnitAxis
from layerdiff.wording.say import say


@say.register
def _dropped_keys(fact: DroppedKeys) -> str:
    return f"The loader also gives {quoted(fact.keys)}, which the model does not take."


@say.register
def _renamed_key(fact: RenamedKey) -> str:
    return f'The loader\'s "{fact.key}" is fed as "{fact.name}", the model\'s only input.'


@say.register
def _unit_axis(fact: UnitAxis) -> str:
    change = "added to" if fact.added else "removed from"
    return f'Axis {fact.axis}, of size 1, is {change} the loader\'s "{fact.name}" to fit the model.'
