"""The checks in their order."""

from collections.abc import Sequence

from layerdiff.backends.capabilities import Loader
from layerdiff.core.vocabulary import Cause
from layerdiff.diagnosis.check import constants, support
from layerdiff.diagnosis.check.problems import Plain, Problem
from layerdiff.diagnosis.check.validity import Validity


def without_runtimes(validity: Validity) -> list[Problem]:
    """Those that would stop any runtime."""
    return [*validity.problems, *constants.scales(validity)]


def all_problems(validity: Validity, loaders: Sequence[Loader]) -> list[Problem]:
    model = validity.model
    found = [*without_runtimes(validity), *support.quantized_forms(validity)]
    for loader in loaders:
        # What only TensorRT does not support is no reason to spare the node another runtime's opinion.
        relevant = [each for each in found if each.cause is not Cause.UNSUPPORTED or loader.quantizes_symmetrically]
        found += support.refused(validity, loader, {each.node for each in relevant if not each.risk})
    found += [Problem(Cause.UNSUPPORTED, node, Plain.SHARED_NAME) for node in model.namesakes]
    return [*found, *constants.outside_fp16(model)]
