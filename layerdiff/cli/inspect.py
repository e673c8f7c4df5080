from typing import Any

import click

from layerdiff.cli import shared
from layerdiff.core.options import PRECISIONS
from layerdiff.core.vocabulary import Precision


@click.command("inspect")
@click.argument("engines", metavar="ENGINE|LAYERS.json|MODEL [OTHER]", nargs=-1)
@click.option(
    "--precision",
    "precisions",
    type=click.Choice((*PRECISIONS, "fp8"), case_sensitive=False),
    multiple=True,
    help="What it should compute in; a model is built so. Twice, for two engines or two builds.",
)
@click.option(
    "--profile",
    "profiles",
    metavar="[FILE]",
    is_flag=False,
    flag_value="",
    multiple=True,
    help="Time the layers here, or read trtexec's --exportProfile, once for each engine.",
)
@click.option("--model", metavar="FILE", help="The engine's ONNX model, to count multiply-accumulates.")
@shared.candidate_python
@shared.capability
@shared.inputs
@shared.running
@shared.reporting
def command(
    engines: tuple[str, ...],
    precisions: tuple[str, ...],
    profiles: tuple[str, ...],
    model: str | None,
    capability: str | None,
    inputs: str | None,
    json: str | None,
    everything: bool,
    **values: Any,
) -> int:
    """Say what an engine really computes in, and where its time goes."""
    from layerdiff.cli.answering import answering
    from layerdiff.commands.inspect import Question, inspect
    from layerdiff.core.options import Options
    from layerdiff.data.inputs import files_of
    from layerdiff.views import inspect as view

    # In `inspect --profile a.engine`, the word after the flag is no profile.
    swallowed = [each for each in profiles if each.endswith((".engine", ".plan", ".trt", ".onnx"))]
    engines = (*swallowed, *engines)
    if not engines:
        raise click.UsageError("Name an engine, its description as JSON, or an ONNX model.")
    saved = [each for each in profiles if each and each not in swallowed]
    question = Question(engines, [*map(Precision, precisions)], saved, bool(profiles), model, inputs, capability)
    options = Options(**shared.given(values))
    read = [*engines, *saved, model, *files_of(inputs), *options.files]
    return answering(lambda progress: inspect(question, options, progress), view.show, json, everything, read)
