"""A trip through graphsurgeon loses nothing, also for the models that it spoils or refuses by itself."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper, parser

from benchmarks.graphs import FAMILIES, chain
from layerdiff.graph import files, weights
from layerdiff.graph.mark import mark
from layerdiff.graph.model import Model
from layerdiff.graph.round_trip import ImportedGraph
from layerdiff.graph.surgery import Surgery
from tests.support import saved

HEAD = '<ir_version: 10, opset_import: ["": 21, "local": 1, "ai.onnx.ml": 3]>'


def parsed(text):
    return parser.parse_model(HEAD + text)


def plain():
    return parsed("g (float[2] x) => (float[2] y) { t = Neg(x) y = Relu(t) }")


def with_metadata():
    model = plain()
    model.doc_string, model.graph.node[0].doc_string, model.graph.input[0].doc_string = "model", "node", "input"
    for holder in (model, model.graph, model.graph.node[1]):
        holder.metadata_props.add(key="pkg.torch.onnx.stack_trace", value='File "net.py", line 3')
    return model


def with_attribute(attribute):
    model = plain()
    model.graph.node[0].attribute.extend([helper.make_attribute("first", 1), attribute])
    return model


def with_weights(*tensors):
    model = plain()
    model.graph.initializer.extend(tensors)
    model.graph.node[0].input.append(tensors[0].name)
    return model


def with_sparse_weights():
    model, values = plain(), numpy_helper.from_array(np.float32([2]), "s")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([0])), [2])
    )
    return model


def with_overloads():
    model = parsed(
        """g (float[2] x) => (float[2] y) { t = local.F(x) y = local.F(t) }
        <domain: "local", opset_import: ["": 21]> F (a) => (b) { b = Neg(a) }
        <domain: "local", opset_import: ["": 21]> F (a) => (b) { b = Relu(a) }"""
    )
    for function, node, overload in zip(model.functions, model.graph.node, "ab", strict=True):
        function.overload = node.overload = overload
    return model


BRANCHING = """g (float[2] x, bool c) => (float[2] y) <float[2] w = {1, 2}> { t = Neg(x)
    y = If(c) <then_branch = a () => (float[2] p) { p = Add(t, w) },
               else_branch = b () => (float[2] q) { q = Abs(x) }> }"""
AWKWARD = {
    "metadata": with_metadata,
    "overridable input": lambda: parsed(
        "g (float k, float[2] x) => (float[2] y) <float k = {2}> { t = Mul(x, k) y = Neg(t) }"
    ),
    "optional": lambda: parsed("g (optional(float[2]) x) => (float[2] y) { t = OptionalGetElement(x) y = Neg(t) }"),
    "map": lambda: parsed(
        "g (float[1,2] x) => (seq(map(int64, float)) y) "
        "{ t = Neg(x) y = ai.onnx.ml.ZipMap<classlabels_int64s=[1,2]>(t) }"
    ),
    "sequence": lambda: parsed("g (seq(float[2]) x) => (float[?] y) { t = ConcatFromSequence<axis=0>(x) y = Neg(t) }"),
    "overloads": with_overloads,
    "subgraph": lambda: parsed(BRANCHING),
    "empty list": lambda: with_attribute(helper.make_attribute("axes", [], attr_type=onnx.AttributeProto.INTS)),
    "bytes": lambda: with_attribute(helper.make_attribute("blob", b"\xff\x00")),
    "type": lambda: with_attribute(helper.make_attribute("type", helper.make_tensor_type_proto(1, [2]))),
    "unread weights": lambda: with_weights(*(numpy_helper.from_array(np.float32([1]), name) for name in "ba")),
    "sparse weights": with_sparse_weights,
}


def loaded(proto):
    return Model(proto, Path.cwd(), "the model")


def there_and_back(model):
    imported = ImportedGraph(model.proto)
    return imported.export_whole(imported.graph)


@pytest.mark.parametrize("kind", AWKWARD)
def test_what_graphsurgeon_alone_spoils_comes_back_whole(kind):
    model = loaded(AWKWARD[kind]())
    try:
        by_itself = gs.export_onnx(gs.import_onnx(model.copy_proto()), do_type_check=False)
        spoiled = by_itself.graph != model.proto.graph
    except Exception:
        spoiled = True
    assert spoiled, "graphsurgeon now does this itself, so round_trip.py need not"
    assert there_and_back(model) == model.proto


@pytest.mark.parametrize("kind", AWKWARD)
def test_marking_adds_an_output_and_nothing_else(kind):
    model = loaded(AWKWARD[kind]())
    before = model.copy_proto()
    marked = mark(model, ["t", "y", "t"], typed=False)
    assert marked.graph.output.pop() == onnx.ValueInfoProto(name="t")
    assert marked == before == model.proto


@given(st.sampled_from(sorted(FAMILIES)), st.integers(0, 20))
def test_any_generated_model_comes_back_as_it_was(family, seed):
    model = loaded(FAMILIES[family](seed)[0])
    assert there_and_back(model) == model.proto


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fnuz])
def test_types_that_numpy_lacks_pass_without_a_word(dtype, capfd):
    model = loaded(with_weights(numpy_helper.from_array(np.arange(5).astype(dtype), "w")))
    assert there_and_back(model) == model.proto and capfd.readouterr() == ("", "")


def test_weights_stay_on_disk(tmp_path):
    model = files.load(saved(FAMILIES["transformer"](0)[0]), tmp_path / "weights")
    on_disk = [name for name, tensor in model.initializers.items() if weights.is_external(tensor)]
    for file in files.weight_files(model):
        file.unlink()  # so that any attempt to read one fails
    edited = Surgery(model).finish()
    assert on_disk and all(edited.initializers[name] == model.initializers[name] for name in on_disk)


def test_a_long_chain_in_reverse_order():
    proto = chain(5000)[0]
    proto.graph.node.reverse()
    model = loaded(proto)
    assert len(mark(model, model.tensors, typed=False).graph.output) == len(model.tensors)


def test_pruning_spares_what_only_a_subgraph_reads():
    proto = parsed(BRANCHING)
    proto.graph.node.append(helper.make_node("Exp", ["x"], ["dead"]))
    surgery = Surgery(loaded(proto))
    surgery.prune()
    pruned = surgery.finish()
    assert [node.op for node in pruned.nodes] == ["Neg", "If"] and list(pruned.initializers) == ["w"]
    onnx.checker.check_model(pruned.proto, full_check=True)


def test_an_edit_outranks_the_attribute_that_was_carried_across():
    proto = parsed("g (float[2] x) => (float16[2] y) { y = Cast<to=1, saturate=0>(x) }")
    proto.graph.node[0].attribute[0].doc_string = "keeps these attributes from graphsurgeon"
    model = loaded(proto)
    surgery = Surgery(model)
    surgery.node(model.nodes[0]).attrs["to"] = TensorProto.FLOAT16
    [node] = surgery.finish().nodes
    assert node.attributes == {"to": TensorProto.FLOAT16, "saturate": 0} and len(node.proto.attribute) == 2
