"""NumPy's types by name, with those that it lacks.

These come from `ml_dtypes`. A far interpreter may lack that too, and then holds their bits in a record whose one field
has the type's name.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

_NARROW = re.compile(r"bfloat16|float[468]_e\w+|u?int[124]")


@functools.lru_cache(maxsize=None)
def dtype_named(name: str) -> np.dtype[Any]:
    if not _NARROW.fullmatch(name):
        return np.dtype(name)
    try:
        import ml_dtypes  # half a second, which most workers can do without

        return np.dtype(getattr(ml_dtypes, name))
    except (ImportError, AttributeError):
        return bits_of(name)


def bits_of(name: str) -> np.dtype[Any]:
    return np.dtype([(name, np.uint16 if name == "bfloat16" else np.uint8)])


def name_of(dtype: np.dtype[Any]) -> str:
    """The inverse of `dtype_named`."""
    if dtype.names:
        return dtype.names[0]
    return dtype.str if dtype.kind in "US" else dtype.name


def is_foreign(dtype: np.dtype[Any]) -> bool:
    """Whether it is none of NumPy's own, and so unknown to most runtimes."""
    return bool(_NARROW.fullmatch(name_of(dtype)))


def converted(array: Any, dtype: Any) -> Any:
    """As `astype`, without a copy where the types are alike. Of the types that are held as bits, only BF16 converts."""
    dtype, bfloat16 = np.dtype(dtype), bits_of("bfloat16")
    if array.dtype == dtype:
        return array
    if array.dtype == bfloat16:
        array = np.asarray(array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    if dtype == bfloat16:
        return _rounded_to_bfloat16(np.array(array, np.float32)).view(bfloat16)
    if array.dtype.names or dtype.names:
        raise TypeError(f"To turn {name_of(array.dtype)} into {name_of(dtype)}, this Python needs ml_dtypes.")
    return array.astype(dtype, copy=False)


def _rounded_to_bfloat16(values: Any) -> Any:
    """Their upper 16 bits, with ties to even."""
    bits = values.view(np.uint32).astype(np.int64)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
