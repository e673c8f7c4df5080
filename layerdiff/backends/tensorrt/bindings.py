"""TensorRT's module, inside a worker. Whatever differs between its versions is found by feature, and not by number."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from polygraphy import config as polygraphy_config
from polygraphy.logger import G_LOGGER

from layerdiff.backends import cuda
from layerdiff.core.build import PRECISION_FLAGS
from layerdiff.data.dtypes import dtype_named

sys.modules["torch"] = None  # type: ignore[assignment]  # or Polygraphy imports it, for seconds, to test each array
G_LOGGER.module_severity = G_LOGGER.ERROR
cuda.expose_runtime()

RTX = bool(polygraphy_config.USE_TENSORRT_RTX)
trt: Any = __import__("tensorrt_rtx" if RTX else "tensorrt")
_IN_NUMPY = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}
_IN_TENSORRT = {"fp32": "FLOAT", "fp16": "HALF"}


def features() -> dict[str, Any]:
    flags = [name for name in PRECISION_FLAGS if not RTX and hasattr(trt.BuilderFlag, name.upper())]
    return {
        "version": trt.__version__,
        "rtx": RTX,
        "flags": flags,
        "types_strongly": not flags or hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"),
        "debug_tensors": hasattr(trt.INetworkDefinition, "mark_unfused_tensors_as_debug_tensors"),
    }


def data_type(name: str) -> Any:
    """By trtexec's name for it."""
    return getattr(trt.DataType, _IN_TENSORRT.get(name, name.upper()))


def numpy_type(data_type: Any) -> np.dtype[Any]:
    return dtype_named(_IN_NUMPY.get(data_type.name, data_type.name.lower()))
