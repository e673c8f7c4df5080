import click

from layerdiff.cli import shared


@click.command("doctor")
@shared.capability
@shared.reporting
def command(capability: str | None, json: str | None, everything: bool) -> int:
    """Check the runtimes and the GPU, and say how to fix each gap."""
    from layerdiff.cli.answering import answering
    from layerdiff.commands.doctor import examine
    from layerdiff.views import doctor

    return answering(lambda _: examine(capability), doctor.show, json, everything)
