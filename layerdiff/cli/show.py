import click

from layerdiff.cli import shared


@click.command("show")
@click.argument("node", required=False)
@shared.saved_run
@click.option("--sample", type=int, help="Which sample, from 0. Default: the worst.")
@click.option("-o", "--export", metavar="FILE", help="Write the node's tensors as .npz.")
@click.option("--html", metavar="FILE", help="Write the whole run as a page.")
@shared.reporting
def command(
    node: str | None,
    run: str | None,
    sample: int | None,
    export: str | None,
    html: str | None,
    json: str | None,
    everything: bool,
) -> int:
    """Look at one node or tensor of the last run. Default: the one blamed."""
    from layerdiff.commands.show import Targets, show
    from layerdiff.views import detail
    from layerdiff.views.screen import Screen

    detail.show(Screen(), show(run, node, sample, Targets(export, html, json)), everything)
    return 0  # whatever the run's verdict was, looking at it went well
