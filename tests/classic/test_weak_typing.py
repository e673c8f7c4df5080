"""The whole flows where the builder chooses the precisions."""

import numpy as np

from benchmarks.graphs import Builder
from tests.classic.conftest import only
from tests.support import saved


def loud():
    b = Builder()
    x = b.linear(b.input("x", [4, 16]), 16, 16)
    np.savez("in.npz", x=b.normal(4, 16, scale=300))
    return [saved(b.model(b.linear(b.spelled_norm(x, 16, "ln"), 16, 8))), "--inputs", "in.npz"]


@only("8.6", "10.16")
def test_marked_tensors_keep_their_type_so_the_overflow_shows(classic, cli):
    result = cli("run", *loud(), "--candidate", "trt", "--precision", "fp16")
    plain, marked = classic.builds()  # and the plain one is not built again
    assert result.findings == [("overflow", ["ln_pow"])] and "Marking moved" not in result.text
    assert {marked["tensors"][name] for name in marked["tensors"].keys() - plain["tensors"]} == {"HALF"}
    assert plain["tensors"].items() <= marked["tensors"].items()


@only("10.3")
def test_a_pinned_tensor_stays_in_fp32_when_marked(classic, cli):
    command = "--fp16 --precisionConstraints=obey --layerPrecisions=ln_*:fp32"
    assert cli("run", *loud(), f"--like-trtexec={command}").report["verdict"] == "rounding"
    types = classic.builds()[-1]["tensors"]
    assert (types["ln_pow_out"], types["matmul0_out"]) == ("FLOAT", "HALF")


@only("8.6")
def test_fix_pins_what_it_keeps_and_prints_that_build(classic, cli):
    result = cli("fix", *loud(), "--candidate", "trt", "--precision", "fp16", "-o", "out.onnx")
    kept, verified = {each["node"]: each["ran_in"] for each in result.report["kept"]}, classic.builds()[-1]
    assert result.code == 0 and kept["ln_pow"] == "fp32" and "FP32 layers pinned" in result.text
    assert verified["precisions"] == dict.fromkeys(kept, "FLOAT") and "OBEY_PRECISION_CONSTRAINTS" in verified["flags"]
    for printed in classic.polygraphy(result.report["build"]["polygraphy"], result.report["flags"]["polygraphy"]):
        assert (printed["flags"], printed["precisions"]) == (verified["flags"], verified["precisions"])


@only("10.3")
def test_fix_needs_no_pins_where_types_hold(classic, cli):
    like = "--like-trtexec=--fp16 --builderOptimizationLevel=1"
    result = cli("fix", *loud(), like, "--precision", "fp16", "-o", "out.onnx")
    assert result.code == 0 and not result.report["build"] and "--precision takes its place: --fp16" in result.text
    assert {(x["level"], *x["flags"], *x["precisions"]) for x in classic.builds()} == {(1, "TF32")}
    assert "--builderOptimizationLevel=1" in result.report["flags"]["trtexec"]
