"""The one scale of colour on a page: a step for each power of ten of a relative error."""

import math

from layerdiff.core.text import figure
from layerdiff.views.page.markup import Html, tag

_LOWEST = -6  # below this power of ten lies FP32's rounding, which gets no colour
STEPS = 2 - _LOWEST  # the last is for an error of 1 or more, and for NaN


def step_of(error: float | None) -> int:
    if not error:
        return 0
    if not error < 1:
        return STEPS - 1
    return max(math.floor(math.log10(error)) - _LOWEST + 1, 0)


def key(of_what: str) -> Html:
    starts = [f"under {figure(10.0**_LOWEST)}", *(figure(10.0**power) for power in range(_LOWEST, 0)), "1 or more"]
    swatches = (tag("li", tag("i", class_=f"step{step}"), start) for step, start in enumerate(starts))
    return tag("div", tag("span", f"{of_what}, from"), tag("ol", swatches), class_="key")
