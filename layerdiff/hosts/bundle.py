"""The code that travels to a far interpreter: the packages that workers import, and Polygraphy."""

import base64
import functools
import importlib.util
import io
import zipfile
import zlib
from pathlib import Path

_OWN = Path(__file__).parent.parent
_PACKAGES = ("core", "data", "hosts", "backends")


@functools.cache
def bundle() -> bytes:
    """A zip. Only the modules that `pyproject.toml` holds to Python 3.8 are ever imported from it."""
    spec = importlib.util.find_spec("polygraphy")
    assert spec and spec.origin
    polygraphy = Path(spec.origin).parent
    own = [_OWN / "__init__.py", *(file for name in _PACKAGES for file in (_OWN / name).rglob("*.py"))]
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for package, files in ((_OWN, own), (polygraphy, polygraphy.rglob("*.py"))):
            for file in files:
                archive.write(file, file.relative_to(package.parent))
    return data.getvalue()


def boot_line() -> bytes:
    """One line for Python's prompt, after which it reads the bundle."""
    source = (_OWN / "hosts" / "boot.py").read_bytes() + b"\nmain(%d)\n" % len(bundle())
    return b"import base64, zlib; exec(zlib.decompress(base64.b64decode(%r)), {})\n" % base64.b64encode(
        zlib.compress(source)
    )
