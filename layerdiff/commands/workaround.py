"""`--workaround` for an export: the patched model goes to its file."""

import dataclasses
from pathlib import Path

from layerdiff.diagnosis.facts import Diagnosis, FindingFact
from layerdiff.diagnosis.patch import NoPatch
from layerdiff.diagnosis.rules.export import ExportDiffers
from layerdiff.graph import files
from layerdiff.session.session import Session


def write_patched(session: Session, diagnosis: Diagnosis, *, only_use: bool) -> Diagnosis:
    """With the file named in the findings that it cures. `only_use` says that nothing else may write that file."""
    target = session.options.workaround
    patches = [each.patch for each in diagnosis.findings if isinstance(each, ExportDiffers) and each.patch]
    if target is None:
        return diagnosis
    if not patches:
        return dataclasses.replace(diagnosis, notes=[*diagnosis.notes, NoPatch(str(target))]) if only_use else diagnosis
    files.check_output(Path(target), files.weight_files(session.model))
    files.save(patches[0].model, Path(target).expanduser())
    written = dataclasses.replace(patches[0], path=str(target))

    def told(finding: FindingFact) -> FindingFact:
        return dataclasses.replace(finding, patch=written) if isinstance(finding, ExportDiffers) else finding

    return dataclasses.replace(diagnosis, findings=[*map(told, diagnosis.findings)])
