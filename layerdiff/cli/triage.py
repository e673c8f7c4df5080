import sys

import click

from layerdiff.cli import shared
from layerdiff.core.errors import InputError


@click.command("triage")
@shared.saved_run
@shared.interpreters
def command(run: str | None, **interpreters: str | None) -> int:
    """Walk through the last run's layers, on a terminal screen."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError(
            "`triage` needs a terminal. Use `layerdiff show NODE` for one node, "
            "or `layerdiff show --html FILE` for a page."
        )
    try:
        from layerdiff.commands.triage import triage
    except ModuleNotFoundError as error:
        raise InputError(f"`triage` needs {error.name}. Run `pip install textual`, or use `layerdiff show`.") from None
    return triage(run, shared.given(interpreters))
