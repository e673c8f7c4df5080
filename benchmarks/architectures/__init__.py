"""Real architectures from torchvision and transformers, shrunk, with seeded random weights, exported to ONNX.

    python -m benchmarks.architectures FOLDER [--only NAME...]

Nothing is downloaded. A third of the architectures are held out: measure on them, but do not tune on them.
"""

from .exporting import export
from .table import ARCHITECTURES, LARGE, Architecture

__all__ = ["ARCHITECTURES", "LARGE", "Architecture", "export"]
