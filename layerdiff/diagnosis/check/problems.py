"""The things that can be wrong at one node. Those with particulars are classes; the rest are a `Plain`."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from layerdiff.core.vocabulary import Cause
from layerdiff.graph.model import Node


class Plain(Enum):
    """A defect that needs no particulars."""

    NO_OPSET = auto()
    OUT_OF_ORDER = auto()
    SHARED_NAME = auto()
    NO_SUCH_OPERATOR = auto()
    NOT_IN_OPSET = auto()
    SCALE_PER_CHANNEL = auto()  # under an opset that has none
    # Quantized forms that TensorRT does not take.
    INTEGER_OPERATOR = auto()
    ASYMMETRIC = auto()
    COMPUTED_SCALE = auto()
    ACTIVATION_PER_CHANNEL = auto()


@dataclass(frozen=True)
class Unprovided:
    """Nothing provides this tensor, which the node reads or, without a node, the model returns."""

    tensor: str


@dataclass(frozen=True)
class WrittenTwice:
    """This tensor exists already."""

    tensor: str


@dataclass(frozen=True)
class WrongDeclaration:
    """A tensor's type or shape is `inferred`, and declared otherwise."""

    tensor: str
    inferred: Any  # a dtype, or a shape
    declared: Any


@dataclass(frozen=True)
class UnimportedDomain:
    """The model has no opset for the node's domain."""

    domain: str


@dataclass(frozen=True)
class UnknownAttribute:
    """The operator has no such attribute in this opset."""

    name: str


@dataclass(frozen=True)
class InputCount:
    """The operator does not take this many inputs in this opset."""

    inputs: int


@dataclass(frozen=True)
class Rejected:
    """ONNX's checker or its inference said this of the node or, without one, of the model."""

    words: str


Complaint = Plain | UnknownAttribute | InputCount | Rejected


@dataclass(frozen=True)
class OtherOpset:
    """The node would be valid under `opset`, the nearest such to the declared one."""

    complaint: Complaint
    opset: int
    declared: int


@dataclass(frozen=True)
class Refused:
    """A runtime said this of the node or, without one, of the model. `alone` if the node was offered by itself."""

    runtime: str
    words: str
    alone: bool


@dataclass(frozen=True)
class VersionRefused:
    """A runtime does not know the model's IR version or opset."""

    runtime: str
    words: str


@dataclass(frozen=True)
class CodeType:
    """TensorRT has no quantizer to this type."""

    dtype: str


@dataclass(frozen=True)
class OutsideFp16:
    """The node reads a constant whose largest value overflows in FP16, or else vanishes."""

    value: float
    overflows: bool


@dataclass(frozen=True)
class BadScale:
    """A scale that is not finite and positive."""

    value: float


@dataclass(frozen=True)
class UnevenGrid:
    """There are not as many zero points as scales."""

    scales: int
    zero_points: int


@dataclass(frozen=True)
class ScalesMisfit:
    """The scales do not fit the axis that they are for. `channels` is None if the input has no such axis."""

    scales: int
    axis: int
    rank: int
    channels: int | None


Defect = (
    Complaint
    | Unprovided
    | WrittenTwice
    | WrongDeclaration
    | UnimportedDomain
    | OtherOpset
    | Refused
    | VersionRefused
    | CodeType
    | OutsideFp16
    | BadScale
    | UnevenGrid
    | ScalesMisfit
)


@dataclass(frozen=True)
class Problem:
    """One defect at one node, or of the whole model. A `risk` is only a note."""

    cause: Cause
    node: Node | None
    defect: Defect
    risk: bool = False
