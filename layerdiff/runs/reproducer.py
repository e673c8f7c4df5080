"""A reproducer's folder, and the run that earns it the name."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from layerdiff.backends import recipes, select
from layerdiff.core.errors import InputError
from layerdiff.core.options import Options
from layerdiff.core.report import Finding, Reproducer, Side
from layerdiff.core.vocabulary import Cause
from layerdiff.data import encode
from layerdiff.data.scratch import Scratch
from layerdiff.data.store import Store
from layerdiff.diagnosis.bisect.reproducer import Failing
from layerdiff.graph import files
from layerdiff.graph.model import Model
from layerdiff.graph.retype import retype
from layerdiff.hosts.host import Host
from layerdiff.numerics.stats import Tally
from layerdiff.numerics.tolerance import round_down
from layerdiff.wording.bug_report import bug_report


def write(
    folder: Path,
    model: Model,
    failing: Failing,
    side: Side,
    finding: Finding | None,
    options: Options,
    trial: tuple[Host, float] | None = None,
) -> Reproducer:
    """With a host and a timeout for a `trial`, `model` is the region as the runtime got it. Else this is an extract."""
    with contextlib.closing(Scratch()) as scratch:
        inputs = Store.write(scratch.new("inputs"), [failing.region.inputs.items()])
        recipe = select.recipe_for(side, _expectation(recipes.Reproduced(model, inputs, options), failing, finding))
        if recipe.converted_to and trial is None:
            model = retype(model, recipe.converted_to, scratch.new("retyped"))
        return _write(folder, model, recipe, failing, side, finding, trial)


def _write(
    folder: Path,
    model: Model,
    recipe: recipes.Recipe,
    failing: Failing,
    side: Side,
    finding: Finding | None,
    trial: tuple[Host, float] | None,
) -> Reproducer:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files.save(model, folder / recipes.MODEL)
        for name, text in {**_data_files(failing), **recipe.files}.items():
            (folder / name).write_text(text, encoding="utf-8")
        verified = trial is not None and recipe.fails(folder, *trial)
        nodes = [node.name for node in failing.region.nodes]
        reproducer = Reproducer(str(folder), nodes, recipe.command, verified, side.interpreter)
        text = bug_report(side, reproducer, finding or failing.region.nodes[-1])
        (folder / "README.md").write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--repro {folder} cannot be written: {error.strerror}. Choose another folder.") from None
    return reproducer


def _data_files(failing: Failing) -> Mapping[str, str]:
    texts = {recipes.INPUTS: encode.polygraphy_inputs([failing.region.inputs])}
    if failing.expected:
        texts[recipes.EXPECTED] = encode.polygraphy_outputs(failing.expected, "expected")
        texts["actual.json"] = encode.polygraphy_outputs(failing.actual, "actual")
    return texts


def _expectation(of: recipes.Reproduced, failing: Failing, finding: Finding | None) -> recipes.Expectation:
    """The tolerance is half of the observed error: a sound runtime passes it easily, and this one does not."""
    if not failing.expected:
        return recipes.Expectation(of)
    [(name, expected)] = failing.expected.items()
    tally = Tally().add(failing.actual.get(name, expected), expected)
    error = max(tally.peaks) if tally.finite else tally.magnitude
    needs_every_output = finding is not None and finding.cause is Cause.OPTIMIZATION  # they decide what is fused
    only_this = len(failing.region.model.outputs) > 1 and not needs_every_output
    return recipes.Expectation(of, name, round_down(error / 2) if error else 0.0, only_this)
