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
    import contextlib

    from layerdiff.analysis.saved import detail, folder
    from layerdiff.data import encode, history
    from layerdiff.data.files import check_targets, write_text
    from layerdiff.views import detail as view
    from layerdiff.views import page
    from layerdiff.views.answering import answering

    source = run or history.last()
    with contextlib.closing(folder.read(source)) as saved:
        read = [source, *saved.origin.files]
        paths = check_targets({"export": export, "html": html, "json": json}, read)
        found = detail.examine(saved, saved.locate(node), sample)
        if export:
            encode.write_npz(paths["export"], detail.tensors_of(saved, found.tensor, found.sample))
            found.notes.append(f"Its tensors are in {export}.")
        if html:
            write_text(paths["html"], page.render(saved))
            found.notes.append(f"The page is {html}.")
        answering(lambda _: found, view.show, json, everything, read)
    return 0
