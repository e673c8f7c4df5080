import click

from layerdiff.cli import shared


@click.command("doctor")
@shared.interpreters
@shared.capability
@shared.reporting
def command(
    candidate_python: str | None,
    reference_python: str | None,
    capability: str | None,
    json: str | None,
    everything: bool,
) -> int:
    """Check the runtimes and the GPU, and say how to fix each gap."""
    if None not in (candidate_python, reference_python) and candidate_python != reference_python:
        raise click.UsageError("`doctor` looks at one interpreter at a time. Run it once for each.")
    python = reference_python if candidate_python is None else candidate_python
    from layerdiff.cli.answering import answering
    from layerdiff.commands.doctor import examine
    from layerdiff.views import doctor

    return answering(lambda _: examine(capability, python), doctor.show, json, everything)
