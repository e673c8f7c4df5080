from pathlib import Path
from typing import Any

import click

from layerdiff.cli import polygraphy, shared


@click.command("bisect")
@click.argument("model")
@shared.comparing
@click.option("--repro", metavar="DIR", help="Write the smallest failing model here, with a bug report.")
@click.option(
    "--workaround", metavar="FILE", help="Where a model cured by marking goes. Default: MODEL.workaround.onnx, here."
)
@shared.max_builds
def command(model: str, **values: Any) -> int:
    """Narrow a difference down by building again."""
    polygraphy.translate(values)
    from layerdiff.cli.comparison import compare

    usual = Path(f"{Path(model).stem}.workaround.onnx")
    if values["workaround"] is None and not usual.exists():
        values["workaround"] = str(usual)
    return compare(model, values, bisecting=True)
