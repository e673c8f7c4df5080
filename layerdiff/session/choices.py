"""The choices that are made for the user. A report's `setup` has a sentence for each."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerdiff.backends import select
from layerdiff.backends.capabilities import Departure
from layerdiff.session.numbering import Numbering
from layerdiff.session.samples import SampleChoice
from layerdiff.session.stand_ins import SameNoise


@dataclass(frozen=True)
class MatchedByPlace:
    """These names mean other tensors in the candidate's model, so its tensors were paired by their places."""

    names: Sequence[str]
    model: str


@dataclass(frozen=True)
class ComputedByFunction:
    """The candidate lacks these operators too, so it took their results from the functions in these files."""

    operators: Sequence[str]
    files: Sequence[str]
    holders: Sequence[str]  # nodes with such an operator in their bodies, which layerdiff computed whole


@dataclass(frozen=True)
class LayersOnFew:
    """The outputs were compared on all samples or steps, and the layers judged on those chosen."""

    numbering: Numbering


@dataclass(frozen=True)
class FirstSampleOnly:
    """The run on all samples failed with these words, so the first was looked into by itself."""

    words: str


@dataclass(frozen=True)
class FunctionsInlined:
    """To be converted, each call of the model's own functions gave way to the nodes in it, under new names."""


Choice = (
    select.Substitute
    | SampleChoice
    | MatchedByPlace
    | SameNoise
    | ComputedByFunction
    | LayersOnFew
    | FirstSampleOnly
    | FunctionsInlined
    | Departure
)
