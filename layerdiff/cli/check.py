import click

from layerdiff.cli import shared


@click.command("check")
@click.argument("model")
@click.option("-o", "--output", metavar="FILE", help="Write a repaired copy, where a repair keeps the meaning.")
@shared.shapes
@click.option("--ops", metavar="FILE", multiple=True, help="A library of custom operators for ONNX Runtime.")
@shared.candidate_python
@shared.reporting
def command(
    model: str,
    output: str | None,
    shapes: tuple[str, ...],
    ops: tuple[str, ...],
    candidate_python: str | None,
    json: str | None,
    everything: bool,
) -> int:
    """Find all that is wrong with a model file. Needs no GPU and no inputs."""
    from layerdiff.cli.answering import answering
    from layerdiff.commands.check import check
    from layerdiff.core.options import Options, parse_shapes
    from layerdiff.data.files import check_target
    from layerdiff.views import check as view

    target = check_target(output, [model, *ops], "-o") if output else None
    options = Options(shapes=parse_shapes(shapes, "--shapes"), ops=ops, candidate_python=candidate_python)
    return answering(
        lambda progress: check(model, target, options, progress), view.show, json, everything, [model, *ops], output
    )
