from pathlib import Path
from typing import Any

import click

from layerdiff.cli import shared

RECORDING = Path(__file__).parent / "recording"
_STORY = (
    "This is a recording: a detection head's real outputs from TensorRT-RTX 1.6 on an H200. "
    "Its very first Conv fails at 1e-5. Is that a bug?"
)


@click.command("demo")
@shared.reporting
@click.option("--html", metavar="FILE", help="Write the report as a page.")
def command(**values: Any) -> int:
    """Explain a recorded TensorRT run. Needs no GPU."""
    from layerdiff.cli.comparison import compare
    from layerdiff.views.screen import Screen

    screen = Screen()
    screen.paragraph(_STORY)
    screen.line()
    files = {"inputs": "inputs.json", "candidate": "trt.json", "candidate_plain": "trt-plain.json"}
    return compare(
        str(RECORDING / "model.onnx"),
        values | {name: str(RECORDING / file) for name, file in files.items()},
        screen=screen,
    )
