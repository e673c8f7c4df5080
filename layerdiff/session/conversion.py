"""What a conversion between float formats needs to know of a model first."""

from onnx import helper

from layerdiff.core.errors import InputError, RunFailure
from layerdiff.core.vocabulary import Precision
from layerdiff.graph.all_graphs import AllGraphs
from layerdiff.graph.float_types import narrow_formats
from layerdiff.graph.model import Model
from layerdiff.graph.retype import inlined, retype
from layerdiff.session.session import Session


def with_learned_types(session: Session, model: Model) -> Model:
    """With the types that cannot be inferred declared as a run shows them. Without one, they stay unknown."""
    hidden = [name for node in model.nodes if model.hides_types(node) for name in node.writes]
    unknown = [name for name in hidden if name in model.consumers and model.specs[name].dtype is None]
    # A sequence comes back as one array, so it would be taken for a tensor.
    unknown = [name for name in unknown if not any("Sequence" in node.op for node in model.consumers[name])]
    if not (unknown := [name for name in unknown if model.specs[name].tensor]):
        return model
    try:
        seen = session.experiment(model, session.store(session.inputs.sample(0)), unknown)
    except RunFailure:
        return model
    proto = model.copy_proto()
    declared = {value.name: value for value in (*proto.graph.value_info, *proto.graph.output)}
    for name in (each for each in unknown if seen.get(each).dtype.kind not in "US"):
        value = declared[name] if name in declared else proto.graph.value_info.add(name=name)
        value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(seen.get(name).dtype)
    return Model(proto, model.folder, model.label)


def meant_and_given(session: Session, model: Model) -> tuple[Model, Model]:
    """For a model that is to be converted: its form in FP32, and itself. Both have their functions inlined."""
    given = inlined(model)
    return retype(given, Precision.FP32, session.scratch.new("model")) if narrow_formats(given) else given, given


def check_convertible(session: Session, model: Model, precision: Precision) -> None:
    """A run in which nothing has the format would say nothing of it. A builder's flag may reach what types do not."""
    graphs = AllGraphs(inlined(model))
    if graphs.convertible(precision) or (
        session.options.precision and session.candidate.runtime.prepared(model) is model
    ):
        return
    label, left = precision.upper(), graphs.unconvertible(precision)
    cause = f"{left[0]} cannot be converted to {label}, nor can any other" if left else "none computes in floats"
    raise InputError(
        f"--precision {precision} reaches no node of {model.label}: {cause}. "
        f"If you have it in {label} already, compare that file as --candidate-model; else leave --precision out."
    )
