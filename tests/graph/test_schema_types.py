import numpy as np
import pytest
from onnx import helper

from layerdiff.data.spec import Spec
from layerdiff.graph.schema_types import complete_types


@pytest.mark.parametrize(("domain", "dtype"), [("com.microsoft", np.float16), ("com.example", None)])
def test_types_pass_through_onnx_runtimes_operators_and_no_others(domain, dtype):
    nodes = [
        helper.make_node("EmbedLayerNormalization", ["ids", "", "table"], ["x", "lengths"], domain=domain),
        helper.make_node("Gelu", ["x"], ["gelu"], domain=domain),
        helper.make_node("Relu", ["gelu"], ["y"]),
    ]
    specs = {name: Spec(name, None, None) for node in nodes for name in node.output}
    specs |= {"ids": Spec("ids", np.dtype(np.int32), None), "table": Spec("table", np.dtype(np.float16), None)}
    complete_types(nodes, 20, specs)
    assert [specs[name].dtype for name in ("x", "gelu", "y", "lengths")] == [dtype, dtype, dtype, dtype and np.int32]
