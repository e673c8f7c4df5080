"""What is installed in an interpreter, and which of the registered runtimes work."""

import contextlib
from dataclasses import dataclass

from layerdiff.backends import registry, select
from layerdiff.backends.base import Settings
from layerdiff.core.answers import Component
from layerdiff.core.errors import Unavailable
from layerdiff.core.options import Options
from layerdiff.data.scratch import Scratch
from layerdiff.hosts.host import Host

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
    """`candidates` are the names that work. Here, none does without the runtime that every comparison needs."""

    components: list[Component]
    candidates: list[str]


def find_gpu(host: Host) -> Gpu | None:
    with contextlib.closing(host.worker("layerdiff.backends.cuda", "NVIDIA's driver", _TIMEOUT)) as worker:
        try:
            found = worker.describe()
        except Unavailable:
            return None
    return Gpu(found["name"], found["capability"], found["cuda"]) if found else None


def survey(host: Host, has_gpu: bool) -> Survey:
    names = sorted(registry.names(), key=lambda name: not name.startswith(select.ESSENTIAL))
    components: list[Component] = []
    with contextlib.closing(Scratch()) as scratch:
        for name in names:
            try:
                runtime = registry.load(name)
            except Unavailable as error:
                components.append(Component(name, str(error).replace("\n", " "), False))
                continue
            if runtime.runs_far or not host.is_far:
                components += runtime.examine(Settings(name, Options(timeout=_TIMEOUT), scratch, host=host), has_gpu)
    working = [each.name for each in components if each.ok and registry.is_registered(each.name)]
    if select.ESSENTIAL in working:
        return Survey(components, [*working, select.EMULATOR])
    return Survey(components, working if host.is_far else [])
