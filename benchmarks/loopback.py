"""A real sshd on this machine's loopback, behind which an interpreter cannot see a given folder."""

import contextlib
import getpass
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
_UNSHARE = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
BANNER = "Authorized use only. Change your password: it expires soon\n"


def is_possible():
    tools = SSHD and shutil.which("ssh") and shutil.which("unshare")
    return bool(tools) and subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0


class Loopback:
    """Its keys, its logs and the far side's temporary folder lie under `folder`."""

    def __init__(self, folder, port):
        self.folder, self.port = folder, port
        self.far_files = folder / "far"
        self.far_files.mkdir()

    def ssh(self, *options, key="key"):
        settings = {
            "IdentityFile": self.folder / key,
            "IdentitiesOnly": "yes",
            "IdentityAgent": "none",
            "UserKnownHostsFile": self.folder / "known",
            "LogLevel": "VERBOSE",
        }
        flags = [f"-o{name}={value}" for name, value in settings.items()]
        return ["ssh", "-F", "none", "-p", str(self.port), *options, *flags, f"{getpass.getuser()}@127.0.0.1"]

    def command(self, python, hidden, room=None):
        """It starts `python` through ssh, with an empty folder over `hidden`, and with `room` for its own files."""
        script = Path(tempfile.mkstemp(dir=self.folder, prefix="python")[1])
        lines = [
            "echo Welcome, from a login script",
            shlex.join(["mount", "-t", "tmpfs", "none", str(hidden)]),
            shlex.join(["mount", "-t", "tmpfs", "-o", f"size={room}", "none", str(self.far_files)]) if room else "",
            shlex.join(["exec", "env", f"TMPDIR={self.far_files}", str(python)]) + ' "$@"',
        ]
        script.write_text("\n".join(["set -e", *lines, ""]))
        return shlex.join([*self.ssh("-E", str(self.folder / "ssh.log")), *_UNSHARE, "sh", str(script)])

    def traffic(self):
        """The bytes that were sent and received, as ssh counted them on the last connection that it ended."""
        counts = re.findall(r"Transferred: sent (\d+), received (\d+)", (self.folder / "ssh.log").read_text())
        return tuple(map(int, counts[-1]))


@contextlib.contextmanager
def sshd():
    with tempfile.TemporaryDirectory(prefix="sshd-") as name:
        folder = Path(name)
        for key in ("host", "key", "stranger"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
        (folder / "banner").write_text(BANNER)
        settings = {
            "ListenAddress": f"127.0.0.1:{port}",
            "HostKey": folder / "host",
            "AuthorizedKeysFile": folder / "key.pub",
            "Banner": folder / "banner",
            "PidFile": "none",
            "StrictModes": "no",
            "UsePAM": "no",
            "PermitRootLogin": "prohibit-password",
        }
        (folder / "config").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # it will not start without its empty folder
        server = subprocess.Popen([SSHD, "-D", "-f", folder / "config", "-E", folder / "sshd.log"])
        try:
            while server.poll() is None and not _listens(port):
                time.sleep(0.05)
            if server.poll() is not None:
                raise RuntimeError((folder / "sshd.log").read_text())
            yield Loopback(folder, port)
        finally:
            server.terminate()
            server.wait()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
