"""Whether a run's tensors fit on the disk, and how many fit in memory at once."""

import shutil
from collections.abc import Sequence

from layerdiff.core.errors import InputError
from layerdiff.core.text import size
from layerdiff.graph import weights
from layerdiff.session.session import Session, SideSetup

_OVERHEAD = 1 << 29  # bytes: three interpreters with their libraries
_SMALLEST_BATCH = 1 << 24  # bytes; below this, more builds cost time and save nothing beside that overhead


def disk_for(session: Session, samples: int) -> int:
    """The bytes that both sides' tensors take, on so many of the largest sample."""
    live_sides = sum(side.live for side in (session.candidate, session.reference))
    return sum(session.sizes.values()) * samples * live_sides


def check_disk(session: Session) -> None:
    needed = disk_for(session, len(session.inputs))
    free = shutil.disk_usage(session.scratch.path).free
    if needed > free:
        raise InputError(
            f"The tensors of this run come to about {size(needed)}, but {session.scratch.path.parent} has "
            f"{size(free)} free. Use fewer or smaller samples, or work on a larger disk."
        )


def batches(session: Session, side: SideSetup, tensors: Sequence[str]) -> list[list[str]]:
    """In order, and never parting one node's results. A runtime holds all of a batch, and its weights, at once."""
    model, memory = side.model, session.workspace.memory
    for_one_side = (memory - _OVERHEAD) // 2  # the two run together
    its_own = side.traits.memory or memory
    # On a GPU each output is also copied to the host.
    room = max(min(for_one_side, its_own) // 2, _SMALLEST_BATCH, min(memory, its_own) // 16)
    found: list[list[str]] = [[]]
    held, previous = 0, None
    for name in tensors:
        nbytes, node = session.sizes.get(name, 0), model.producer.get(name)
        if node is not None and node is not previous:
            nbytes += sum(weights.nbytes(model.initializers[each]) for each in node.reads if each in model.initializers)
        if found[-1] and held + nbytes > room and node is not previous:
            found.append([])
            held = 0
        found[-1].append(name)
        held, previous = held + nbytes, node
    return found
