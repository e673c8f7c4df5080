"""One comparison, from its arguments to the files that it leaves. Their places are checked before the work starts."""

import contextlib
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerdiff.core.background import in_background
from layerdiff.core.errors import Failure, RunFailure
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress, silent
from layerdiff.core.report import Report
from layerdiff.data import history
from layerdiff.data.files import check_targets, write_text
from layerdiff.data.inputs import files_of
from layerdiff.diagnosis.evidence import Evidence
from layerdiff.runs import folder
from layerdiff.runs.origin import Origin
from layerdiff.runs.run import Run
from layerdiff.session.choices import FirstSampleOnly
from layerdiff.session.excerpts import excerpt
from layerdiff.session.opening import open_session
from layerdiff.session.session import Session
from layerdiff.wording import runs as words

FILES = ("json", "html", "save")


def compare(
    model: Any,
    inputs: Any,
    options: Options,
    targets: Mapping[str, Any],
    *,
    bisecting: bool,
    progress: Progress = silent,
    keeping: bool = False,
) -> Report:
    """`targets` holds the options in `FILES`. `keeping` adds the run to this folder's history."""
    targets = {**targets, "workaround": options.workaround, "repro": options.repro}
    paths, budget = check_targets(targets, [model, *files_of(inputs), *options.files]), history.budget()
    with contextlib.ExitStack() as stack:
        place = stack.enter_context(history.workplace()) if keeping else None
        parent = place if isinstance(place, Path) and history.has_room(place) else None
        session = stack.enter_context(open_session(model, inputs, options, progress, parent))
        implied = session.implied_files
        check_targets(targets, implied)
        saving = keeping or "save" in paths
        origin = in_background(lambda: Origin.of(model, inputs, options, implied) if saving else Origin())

        report, evidence = _diagnose(session, bisecting=bisecting or bool(options.repro))

        finished = stack.enter_context(contextlib.closing(Run.of(report, evidence, origin.result())))
        if "save" in paths:
            progress("Saving the run")
            _save(finished, paths["save"], session)
        if place is not None:
            _keep(finished, place, session, budget)
        if "json" in paths:
            write_text(paths["json"], report.to_json())
        if "html" in paths:
            from layerdiff.views import page

            progress("Writing the page")
            write_text(paths["html"], page.render(finished))
    return report


def _diagnose(session: Session, *, bisecting: bool) -> tuple[Report, Evidence]:
    """The rules and their wording are imported only here, in the time that the session's workers take to start."""
    from layerdiff.commands.bisect import bisect
    from layerdiff.commands.run import run
    from layerdiff.diagnosis.screening import needs_screening, screen

    command = bisect if bisecting else run
    if not needs_screening(session):
        return command(session)
    try:
        few, overall = screen(session)
    except RunFailure as failure:
        # The first sample may show why. If it runs, that says nothing of the one that did not.
        if failure.kind is Failure.HUNG:
            raise
        report, evidence = command(excerpt(session, [0]).with_choice(FirstSampleOnly(failure.words)))
        if not report.findings:
            raise
        return report, evidence
    return command(few, overall)


def _save(finished: Run, target: Path, session: Session) -> None:
    """A run that cannot be saved is still reported, with a note."""
    staging = target.absolute().with_name(f".{uuid.uuid4().hex}.part")
    try:
        folder.write(finished, staging, target, session.scratch.path)
    except OSError as error:
        finished.report.notes.append(words.not_saved(target, error))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _keep(finished: Run, place: Path | OSError, session: Session, budget: int) -> None:
    """`place` is this process's own folder in the history, or why there is none."""
    try:
        if isinstance(place, OSError):
            raise place
        folder.write(finished, place / "run", history.next_name(), session.scratch.path, budget)
        history.prune()
    except OSError as error:
        finished.report.notes.append(words.not_in_history(history.FOLDER, error))
