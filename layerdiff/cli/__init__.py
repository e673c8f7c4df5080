"""Arguments to calls, and errors to exit codes. Commands import their work when they run, so that --help is quick."""

import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from layerdiff import __version__
from layerdiff.cli import bisect, check, demo, doctor, fix, inspect, mark, process, run, show, triage
from layerdiff.cli.polygraphy import hint
from layerdiff.core.errors import LayerdiffError
from layerdiff.core.text import printable


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="layerdiff")
def group() -> None:
    """Find the node where an ONNX model's numbers go wrong, why, whether it matters, and what to do.

    Exit codes: 0 fine, 1 diverged, 2 bad usage or input, 3 a runtime is missing or failed, 4 inconclusive.
    """


for module in (run, bisect, show, triage, fix, check, inspect, mark, demo, doctor):
    group.add_command(module.command)


def _fail(message: str, code: int) -> int:
    click.echo(f"layerdiff: {printable(message, lines=True)}", err=True)
    return code


def invoke(arguments: Sequence[str] | None = None) -> int:
    try:
        return group.main(arguments, "layerdiff", standalone_mode=False) or 0
    except click.ClickException as error:
        if isinstance(error, click.NoSuchOption) and (advice := hint(error.option_name)):
            return _fail(advice, 2)
        error.show()
        return 2
    except LayerdiffError as error:
        return _fail(str(error), error.exit_code)
    except (KeyboardInterrupt, click.Abort):
        return _fail("Interrupted.", 130)
    except MemoryError:
        return _fail("Out of memory. Lower --memory, or use smaller samples.", 3)
    except OSError as error:
        return _fail(
            f"{error.filename or 'A file'} cannot be used: {error.strerror or error}. Check its path and permissions.",
            2,
        )


def main() -> NoReturn:
    process.set_up()
    sys.exit(invoke())
