"""Where in a tensor an error lies."""

from layerdiff.core.text import listing, percent, plural
from layerdiff.numerics.formats import Array
from layerdiff.numerics.locate import AlongAxis, Concentration, InOneElement, OnPadding, concentrations

_IMAGE_AXES = ("batch row", "channel", "row", "column")


def whereabouts(error: Array, real: Array | None = None) -> list[str]:
    """A phrase for each place that holds nearly all of the error. `real` is False at padded positions."""
    return [place_of(each) for each in concentrations(error, real)]


def place_of(place: Concentration) -> str:
    """Completes "The error lies"."""
    if isinstance(place, InOneElement):
        return f"in one element, at {place.index}"
    if isinstance(place, OnPadding):
        return f"on padding ({percent(place.share)} of it)"
    if isinstance(place, AlongAxis):
        named = place.rank == len(_IMAGE_AXES) or (place.rank > 1 and place.axis == 0)
        label = plural(_IMAGE_AXES[place.axis], len(place.indices)) if named else f"axis {place.axis} at"
        return f"in {label} {listing(map(str, place.indices))}"
    return "on the border"
