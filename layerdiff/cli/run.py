from typing import Any

import click

from layerdiff.cli import polygraphy, shared


@click.command("run")
@click.argument("model")
@shared.comparing
@click.option("--repro", metavar="DIR", help="Go on as `bisect` does, and write a reproducer here.")
@click.option("--workaround", metavar="FILE", help="Write an exported model here with its wrong nodes patched.")
def command(model: str, **values: Any) -> int:
    """Compare every layer, and explain the difference."""
    polygraphy.translate(values)
    from layerdiff.cli.comparison import compare

    return compare(model, values)
