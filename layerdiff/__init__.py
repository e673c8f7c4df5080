"""Layer-wise divergence debugging for ONNX models. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = ["BackendError", "InputError", "LayerdiffError", "Report", "assert_close", "bisect", "compare"]

if TYPE_CHECKING:
    from layerdiff.api import BackendError, InputError, LayerdiffError, Report, assert_close, bisect, compare


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'layerdiff' has no attribute {name!r}")
    from layerdiff import api

    return getattr(api, name)
