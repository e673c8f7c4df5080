"""Taking in a store from the far end. It chooses no file's name, and its index is checked before anything reads it."""

import errno
import os
import shutil
from pathlib import Path
from typing import Any

from layerdiff.data.dtypes import dtype_named
from layerdiff.data.store import Store, file_names
from layerdiff.hosts.frames import Channel, Garbled


def receive_store(channel: Channel, sizes: Any, folder: Path) -> None:
    """`sizes` are those of its files, as the far end announced them. Their bytes come next."""
    if not isinstance(sizes, list) or not sizes or not all(map(_is_count, sizes)):
        raise Garbled
    if sum(sizes) > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    for name, size in zip(file_names(len(sizes) - 1), sizes, strict=True):
        with open(folder / name, "xb") as file:
            file.writelines(channel.blocks(size))


def check_store(folder: Path) -> None:
    """Raises `Garbled` unless the folder holds plain files, and each tensor is plain numbers or text inside its own."""
    try:
        if folder.is_symlink() or not all(file.is_file() and not file.is_symlink() for file in folder.iterdir()):
            raise Garbled
        store = Store.open(folder)
        for sample, file in enumerate(store.file_names[1:]):
            length = (folder / file).stat().st_size
            for name, (offset, dtype, shape) in store.entries(sample).items():
                is_plain = isinstance(dtype, str) and not dtype_named(dtype).hasobject and not dtype_named(dtype).names
                if not is_plain or not all(map(_is_count, (offset, *shape))):
                    raise Garbled
                if offset + store.nbytes(name, sample) > length:
                    raise Garbled
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise Garbled from None


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0
