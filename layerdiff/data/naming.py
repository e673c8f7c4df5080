"""Which input a value without a name is for."""

from collections.abc import Mapping, Sequence
from typing import Any

from layerdiff.core.errors import InputError
from layerdiff.core.text import count, listing
from layerdiff.data.spec import Spec

Sample = tuple[str, Mapping[str, Any]]  # where it came from, and its values as found


def required(specs: Sequence[Spec]) -> list[Spec]:
    return [spec for spec in specs if not spec.optional]


def sole_input(specs: Sequence[Spec]) -> Spec | None:
    takers = required(specs) or specs
    return takers[0] if len(takers) == 1 else None


def input_for(where: str, specs: Sequence[Spec], fix: str = "Name each, in a JSON object or an .npz file.") -> Spec:
    if spec := sole_input(specs):
        return spec
    takers = required(specs) or specs
    raise InputError(
        f"{where} is an array without a name, but the model takes {count(len(takers), 'input')}: "
        f"{listing(map(str, takers))}. {fix}"
    )
