"""A model's structure from its names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerdiff.core.blocks import path_of, patterns_of, sections_of, tree_of
from layerdiff.core.report import Layer


def rows(*names):
    return [Layer(name, "Add", f"t{at}") for at, name in enumerate(names)]


@pytest.mark.parametrize(
    ("name", "module", "path"),
    [
        ("node_add_7", "model.layers.11.mlp", ["model", "layers.11", "mlp"]),
        ("model/block1/conv/Conv2D", None, ["model", "block1", "conv"]),
        ("layer1.0.conv1", None, ["layer1", "0"]),
        ("block_3_expand", None, ["block_3"]),
        ("Conv_3", None, []),
    ],
)
def test_where_a_node_lies(name, module, path):
    assert path_of(Layer(name, "Add", "t", module=module)) == path


def test_a_summary_goes_down_to_the_layers_and_no_further():
    inner = [f"m/encoder/layer.{at}/{part}/{op}" for at in range(3) for part in ("attn", "mlp") for op in "AB"]
    sections = sections_of(rows("Mul", "m/embed/A", "m/embed/B", *inner))
    assert [each.path or each.name for each in sections] == [
        *["m.embed", "m.encoder.layer.0", "m.encoder.layer.1", "m.encoder.layer.2", "other nodes"]
    ]


def test_names_that_tell_nothing_give_sections_by_depth():
    sections = sections_of(rows(*(f"Conv_{at}" for at in range(80))))
    assert [each.name for each in sections[:2]] == ["nodes 1 to 10", "nodes 11 to 20"] and len(sections) == 8


@given(st.lists(st.text("ab1/._", max_size=9), min_size=1, max_size=30))
def test_each_row_lies_in_one_place(names):
    def leaves(block):
        found = [*block.own, *(row for child in block.children for row in leaves(child))]
        assert sorted(found) == block.rows
        return found

    everything = list(range(len(names)))
    assert sorted(leaves(tree_of(rows(*names)))) == everything
    assert sorted(row for block in sections_of(rows(*names)) for row in block.rows) == everything


def test_a_pattern_keeps_the_numbers_that_do_not_differ():
    assert patterns_of(["/gpt2/h.3/ln_1", "/gpt2/h.10/ln_1", "/gpt2/ln_f"]) == ["/gpt2/h.*/ln_1", "/gpt2/ln_f"]
