"""Commands that change one interpreter's packages. Each names that interpreter, since `pip` may be another's."""

from collections.abc import Sequence

from layerdiff.core.text import command
from layerdiff.hosts.host import Host


def _command(host: Host, *words: str) -> str:
    return command(*words, windows=host.machine.platform.lower().startswith("win"))


def _pip(host: Host, action: str, words: Sequence[str]) -> str:
    python = host.machine.executable
    if not host.has_module("pip") and host.machine.made_by_uv:
        return _command(host, "uv", "pip", action, "--python", python, *words)
    return _command(host, python, "-m", "pip", action, *(["-y"] if action == "uninstall" else []), *words)


def _in_turn(host: Host, *commands: str) -> str:
    lacks_pip = not host.has_module("pip") and not host.machine.made_by_uv
    first = [_command(host, host.machine.executable, "-m", "ensurepip")] if lacks_pip else []
    return " && ".join([*first, *commands])


def install(host: Host, requirement: str) -> str:
    return _in_turn(host, _pip(host, "install", [requirement]))


def replace(host: Host, packages: Sequence[str], requirement: str) -> str:
    return _in_turn(host, _pip(host, "uninstall", packages), _pip(host, "install", [requirement]))


def reinstall(host: Host, package: str) -> str:
    """In the version that is there, if one is."""
    version = host.machine.version_of(package)
    return replace(host, [package], f"{package}=={version}") if version else install(host, package)
