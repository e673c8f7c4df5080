import click

from layerdiff.cli import shared


@click.command("doctor")
@click.option("--selftest", is_flag=True, help="Run small models whose verdicts are known, in each precision.")
@click.option("--candidate", metavar="NAME", help="The runtime for --selftest. Default: trt, else ort.")
@shared.provider_options
@shared.interpreters
@shared.capability
@shared.reporting
def command(
    selftest: bool,
    candidate: str | None,
    provider_options: tuple[str, ...],
    candidate_python: str | None,
    reference_python: str | None,
    capability: str | None,
    json: str | None,
    everything: bool,
) -> int:
    """Check the runtimes and the GPU, and say how to fix each gap."""
    if None not in (candidate_python, reference_python) and candidate_python != reference_python:
        raise click.UsageError("`doctor` looks at one interpreter at a time. Run it once for each.")
    if (candidate or provider_options) and not selftest:
        raise click.UsageError("--candidate and --provider-option go with --selftest. Without it, all are looked at.")
    python = reference_python if candidate_python is None else candidate_python
    from layerdiff.cli.answering import answering
    from layerdiff.commands.doctor import examine
    from layerdiff.core.options import Options
    from layerdiff.views import doctor

    if selftest:
        from layerdiff.commands.selftest import selftest as run_selftest

        named = {"candidate": candidate, "candidate_python": python, "provider_options": provider_options}
        options = Options(**shared.given(named))
        return answering(lambda progress: run_selftest(options, progress), doctor.show, json, everything, options.files)
    return answering(lambda _: examine(capability, python), doctor.show, json, everything)
