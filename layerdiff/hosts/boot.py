"""The first code that a far interpreter runs. It arrives as one line, and brings in the rest."""

import io
import os
import shutil
import signal
import sys
import tempfile
import traceback
import zipfile

READY = b"layerdiff is ready\n"
NO_ROOM = "layerdiff cannot write its files: "


def _read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        block = os.read(0, size - len(data))
        if not block:
            raise SystemExit
        data += block
    return data


def main(size: int) -> None:
    """Unpack a zip of so many bytes from standard input, and serve. It never returns to the interpreter's prompt."""
    folder = None
    try:
        os.write(1, READY)
        bundle = zipfile.ZipFile(io.BytesIO(_read(size)))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            folder = tempfile.mkdtemp(prefix="layerdiff-far-")
            bundle.extractall(os.path.join(folder, "code"))
        except OSError as error:
            print(f"\n{NO_ROOM}{error}", file=sys.stderr)
            return
        # The prompt puts the working folder first, where a checkout of a runtime would hide the installed one.
        sys.path[:] = [os.path.join(folder, "code"), *filter(None, sys.path)]
        for name in [name for name in sys.modules if name.partition(".")[0] in ("layerdiff", "polygraphy")]:
            del sys.modules[name]  # a startup file may have imported other versions

        from layerdiff.hosts.server import serve

        serve(folder)
    except Exception:
        traceback.print_exc()
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
