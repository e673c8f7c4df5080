"""What is installed on this machine, and which of the registered runtimes work."""

import contextlib
from dataclasses import dataclass
from importlib import metadata

from layerdiff.backends import registry, select
from layerdiff.backends.base import Settings
from layerdiff.backends.worker import Worker
from layerdiff.core.answers import Component
from layerdiff.core.errors import BackendError, Unavailable
from layerdiff.core.options import Options
from layerdiff.data.scratch import Scratch

NEEDS_A_GPU = "needs an NVIDIA GPU"
_TIMEOUT = 120  # seconds; nothing is built, so only a hung driver takes longer


@dataclass(frozen=True)
class Gpu:
    """The first NVIDIA GPU, as its driver describes it."""

    name: str
    capability: str
    cuda: str


@dataclass(frozen=True)
class Survey:
    """`candidates` are the names that work, and none does without the runtime that every comparison needs."""

    components: list[Component]
    candidates: list[str]


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def find_gpu() -> Gpu | None:
    with contextlib.closing(Worker("layerdiff.backends.cuda", "NVIDIA's driver", _TIMEOUT)) as worker:
        try:
            found = worker.describe()
        except BackendError:
            return None
    return Gpu(found["name"], found["capability"], found["cuda"]) if found else None


def survey(has_gpu: bool) -> Survey:
    names = sorted(registry.names(), key=lambda name: not name.startswith(select.ESSENTIAL))
    components: list[Component] = []
    with contextlib.closing(Scratch()) as scratch:
        for name in names:
            try:
                runtime = registry.load(name)
            except Unavailable as error:
                components.append(Component(name, str(error).replace("\n", " "), False))
                continue
            components += runtime.examine(Settings(name, Options(timeout=_TIMEOUT), scratch), has_gpu)
    working = [each.name for each in components if each.ok and each.name in names]
    return Survey(components, [*working, select.EMULATOR] if select.ESSENTIAL in working else [])
