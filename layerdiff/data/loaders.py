"""Samples from the user's own code: a loader script, or an iterable in Python."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Adjustment:
    """Something that was done to a loader's feeds to fit them to the model. No value changes."""


@dataclass(frozen=True)
class DroppedKeys(Adjustment):
    """Keys that are no input of the model, such as labels."""

    keys: tuple[str, ...]


@dataclass(frozen=True)
class RenamedKey(Adjustment):
    """A feed's only key was taken as the model's only input."""

    key: str
    name: str


@dataclass(frozen=True)
class UnitAxis(Adjustment):
    """An axis of size 1 was added to an input, or else removed from it."""

    name: str
    axis: int
    added: bool
