"""The models that a search chooses among: each has some parts in full precision, and the rest in the low one."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Container

from layerdiff.core.vocabulary import SIXTEEN_BIT, Precision
from layerdiff.graph.all_graphs import AllGraphs
from layerdiff.graph.float_types import opset_for
from layerdiff.graph.model import Model, Node
from layerdiff.graph.operators import Trait
from layerdiff.graph.opset import raise_opset
from layerdiff.graph.repeats import multiplies
from layerdiff.graph.retype import retype
from layerdiff.graph.unquantize import without
from layerdiff.session.session import Session


class Mixes(ABC):
    """Made from the candidate's model."""

    def __init__(self, session: Session) -> None:
        self.session = session

    @abstractmethod
    def make(self, kept: Collection[str]) -> Model:
        """The model in which these parts have full precision."""

    @abstractmethod
    def floor(self) -> Model:
        """The one in which all of them have."""


class FloatMixes(Mixes):
    """The parts are the `nodes` that can be converted, by name, in bodies too.

    A file that `is_converted` already keeps the nodes that it has in FP32, and they are no parts.
    """

    def __init__(self, session: Session, precision: Precision) -> None:
        super().__init__(session)
        model = session.candidate.model
        graphs = AllGraphs(model)
        opset = opset_for(model, graphs.convertible(precision).values(), precision)
        self.precision, self.model = precision, raise_opset(model, opset) if opset > model.opset else model
        self.graphs = graphs if self.model is model else AllGraphs(self.model)
        self.is_converted = _is_mostly_in(precision, self.graphs)
        nodes = self.graphs.convertible(precision)
        self.in_fp32 = {name for name in nodes if self.is_converted and self.graphs.formats[name] is Precision.FP32}
        self.nodes = {name: node for name, node in nodes.items() if name not in self.in_fp32}
        self.narrow_constants = _narrow_constants(self.graphs, nodes)
        self.nodes |= {node.name: node for node in self.narrow_constants}

    def make(self, kept: Collection[str]) -> Model:
        return retype(self.model, self.precision, self.session.scratch.new("retyped"), {*kept, *self.in_fp32})

    def floor(self) -> Model:
        return self.session.model


def _narrow_constants(graphs: AllGraphs, convertible: Container[str]) -> list[Node]:
    """The nodes that another converter left computing on constants and shapes in 16 bits, if any of them rounds."""
    nodes = [node for name, node in graphs.convertible(Precision.FP32).items() if name not in convertible]
    nodes = [node for node in nodes if graphs.is_static(node) and graphs.formats[node.name] in SIXTEEN_BIT]
    return [] if all(node.has(Trait.EXACT, Trait.ROUNDS_ONCE) for node in nodes) else nodes


def _is_mostly_in(precision: Precision, graphs: AllGraphs) -> bool:
    """By its products, or by all that computes if it has none."""
    computing = [node for node in graphs.nodes if not node.has(Trait.EXACT, Trait.ROUNDS_ONCE)]
    computing = [node for node in computing if node.name in graphs.formats and not graphs.is_static(node)]
    counted = [node for node in computing if multiplies(node)] or computing
    return 2 * sum(graphs.formats[node.name] is precision for node in counted) > len(counted)


class QuantizerMixes(Mixes):
    """The parts are quantizers, named by their codes."""

    def make(self, kept: Collection[str] | None) -> Model:
        session = self.session
        return without(session.candidate.model, session.model, session.scratch.new("model"), kept)

    def floor(self) -> Model:
        return self.make(None)
