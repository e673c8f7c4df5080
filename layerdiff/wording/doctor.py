"""What `doctor` concludes."""

from collections.abc import Sequence

from layerdiff.core.text import listing

TF32_IS_OFF = "NVIDIA_TF32_OVERRIDE=0 is set, so TF32 is off, whatever it is where the model ships."


def commands_are_for(host: str) -> str:
    return f"Run these commands on {host}, or in the container that has this Python."


def summary_of(candidates: Sequence[str], *, is_far: bool) -> str:
    if is_far:
        usable = f"You can use {listing(candidates, len(candidates))}" if candidates else "No runtime works"
        return f"{usable} in that interpreter."
    if not candidates:
        return "ONNX Runtime does not work, and every comparison needs it."
    return f"You can use {listing([*candidates, 'saved outputs'], len(candidates) + 1)} as --candidate."
