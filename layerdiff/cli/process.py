"""Settings for a process that is layerdiff's own. The Python API leaves its caller's process alone."""

import atexit
import contextlib
import gc
import os
import signal
import sys
from typing import Any, NoReturn

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # glibc's mallopt


def _terminate(number: int, frame: Any) -> NoReturn:
    raise SystemExit(128 + number)  # unwinds, which stops the workers and removes the scratch folder


def set_up() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    # Idle BLAS threads spin, on the cores that the workers need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # Imports and graphs make many small objects that stay alive. Python's default searches them for cycles every 700.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)  # or it searches them all once more, to free memory that is about to go anyway
    if sys.platform == "linux":
        import ctypes

        # Each array that goes back to the system is paid for again, page by page, by the next one.
        with contextlib.suppress(AttributeError, OSError):
            for option, megabytes in ((_TRIM_THRESHOLD, 128), (_TOP_PAD, 8), (_MMAP_THRESHOLD, 32)):
                ctypes.CDLL(None).mallopt(option, megabytes << 20)
