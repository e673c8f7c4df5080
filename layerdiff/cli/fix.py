from typing import Any

import click

from layerdiff.cli import shared


@click.command("fix")
@click.argument("model")
@click.option("-o", "--output", metavar="FILE", required=True, help="Where the repaired model goes.")
@click.option(
    "--precision",
    type=click.Choice(("fp16", "bf16", "int8", "int4"), case_sensitive=False),
    required=True,
    help="What most of it is to compute in.",
)
@shared.inputs
@shared.stepping
@click.option("--candidate", metavar="NAME", help="What verifies it. Default: trt; else emulate, or ort for integers.")
@click.option("--candidate-model", metavar="FILE", help="With int8 or int4: MODEL's quantized form.")
@shared.interpreters
@shared.provider_options
@shared.limits
@shared.running
@shared.ops
@shared.memory
@shared.max_builds
@shared.reporting
def command(model: str, output: str, inputs: str | None, json: str | None, everything: bool, **values: Any) -> int:
    """Write a low-precision model that meets the target."""
    from layerdiff.cli.answering import answering
    from layerdiff.commands.fix import fix
    from layerdiff.core.options import Options
    from layerdiff.core.vocabulary import Precision
    from layerdiff.data.files import check_target
    from layerdiff.data.inputs import files_of
    from layerdiff.views import fix as view

    precision = Precision(values.pop("precision"))
    options = Options(**shared.given(values))
    read = [model, *files_of(inputs), *options.files]
    target = check_target(output, read, "-o")
    return answering(
        lambda progress: fix(model, inputs, precision, options, target, progress),
        view.show,
        json,
        everything,
        read,
        output,
    )
