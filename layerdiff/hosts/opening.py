"""From an option's command to its host."""

import contextlib
from collections.abc import Iterator

from layerdiff.hosts.host import Host, ThisHost


@contextlib.contextmanager
def open_host(command: str | None) -> Iterator[Host]:
    """This interpreter, unless a command starts another. That one has ended when the block does."""
    if command is None:
        yield ThisHost()
        return
    from layerdiff.hosts.far import FarHost

    with contextlib.closing(FarHost(command)) as host:
        yield host
