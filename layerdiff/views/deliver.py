"""One comparison, from its arguments to the files that it leaves. Their places are checked before the work starts."""

import contextlib
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerdiff.analysis import compare as analysis
from layerdiff.analysis.job import open_job
from layerdiff.analysis.parallel import in_background
from layerdiff.analysis.saved import folder
from layerdiff.analysis.saved.origin import Origin
from layerdiff.analysis.saved.run import Run
from layerdiff.core.options import Options
from layerdiff.core.progress import Progress, silent
from layerdiff.core.report import Report
from layerdiff.data import history
from layerdiff.data.files import check_targets, write_text
from layerdiff.graph.files import weight_files

FILES = ("json", "html", "save")


def deliver(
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
    paths, budget = check_targets(targets, [model, inputs, *options.files]), history.budget()
    with contextlib.ExitStack() as stack:
        place = stack.enter_context(history.workplace()) if keeping else None
        parent = place if isinstance(place, Path) and history.has_room(place) else None
        job = stack.enter_context(open_job(model, inputs, options, progress, parent))
        scratch = job.scratch.path
        weights = [
            file
            for each in (job.model, job.candidate.model)
            for file in weight_files(each)
            if scratch not in file.parents
        ]
        check_targets(targets, weights)
        saving = keeping or "save" in paths
        origin = in_background(lambda: Origin.of(model, inputs, options, weights) if saving else Origin())
        report, evidence = analysis.compare(job, bisecting=bisecting)
        run = stack.enter_context(contextlib.closing(Run.of(report, evidence)))
        run.origin = origin.result()
        if "save" in paths:
            progress("Saving the run")
            staging = paths["save"].absolute().with_name(f".{uuid.uuid4().hex}.part")
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
            try:
                folder.write(run, staging, paths["save"], scratch)
            except OSError as error:
                report.notes.append(f"This run could not be saved in {paths['save']}: {error.strerror}.")
        try:
            if isinstance(place, OSError):
                raise place
            if place:
                folder.write(run, place / "run", history.next_name(), scratch, budget)
                history.prune()
        except OSError as error:
            report.notes.append(
                f"This run could not be kept in {history.FOLDER} ({error.strerror}), so `show`, `triage` and a bare "
                "`bisect` do not know it."
            )
        if "json" in paths:
            write_text(paths["json"], report.to_json())
        if "html" in paths:
            from layerdiff.views import page

            progress("Writing the page")
            write_text(paths["html"], page.render(run))
    return report
