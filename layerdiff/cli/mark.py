from typing import Any

import click

from layerdiff.cli import shared
from layerdiff.core.options import PRECISIONS


@click.command("mark")
@click.argument("model")
@click.option("-o", "--output", metavar="FILE", required=True, help="The marked model. Its inputs go beside it.")
@click.option("--from", "start", metavar="NODE", help="Mark from this node on, in graph order.")
@click.option("--to", "stop", metavar="NODE", help="Mark up to this node.")
@click.option(
    "--node", "names", metavar="NODE", multiple=True, help="Mark what this node reads and writes; repeatable."
)
@click.option("--every", type=click.IntRange(1), default=1, metavar="N", help="Mark only every Nth tensor.")
@click.option("--no-int64-bool", is_flag=True, help="Leave out INT64 and bool tensors, for a target that refuses them.")
@click.option(
    "--precision", type=click.Choice(PRECISIONS, case_sensitive=False), help="What the device is to build in."
)
@shared.inputs
@shared.building
@shared.calibration_cache
@shared.reporting
def command(
    model: str,
    output: str,
    start: str | None,
    stop: str | None,
    names: tuple[str, ...],
    every: int,
    no_int64_bool: bool,
    inputs: str | None,
    json: str | None,
    everything: bool,
    **values: Any,
) -> int:
    """Write a marked model, inputs and commands for another machine."""
    from layerdiff.cli.answering import answering
    from layerdiff.commands.mark import Choice, prepare
    from layerdiff.core.options import Options
    from layerdiff.data.files import check_target
    from layerdiff.data.inputs import files_of
    from layerdiff.views import mark as view

    options = Options(**shared.given(values))
    read = [model, *files_of(inputs), *options.files]
    target = check_target(output, read, "-o")
    choice = Choice(start, stop, names, every, int64_and_bool=not no_int64_bool)
    return answering(
        lambda _: prepare(model, inputs, target, choice, options), view.show, json, everything, read, output
    )
