"""What `doctor` concludes."""

from collections.abc import Sequence

from layerdiff.core.text import listing

TF32_IS_OFF = "NVIDIA_TF32_OVERRIDE=0 is set here, so TF32 is off, whatever it is where the model ships."


def summary_of(candidates: Sequence[str]) -> str:
    if not candidates:
        return "ONNX Runtime does not work, and every comparison needs it."
    usable = [*candidates, "saved outputs"]
    return f"You can use {listing(usable, len(usable))} as --candidate."
