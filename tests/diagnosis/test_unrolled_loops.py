"""A Python loop that was exported with another count than the module runs."""

import inspect
import sys
from pathlib import Path

import pytest
from onnx import numpy_helper

from layerdiff import compare
from tests.support import saved

torch = pytest.importorskip("torch")
exports = pytest.importorskip("benchmarks.exports")
nn = torch.nn


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.steps = body, 3
        self.cell, self.out = nn.Linear(8, 8), nn.Linear(8, 2)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.eval()

    def forward(self, x):
        return self.out(self.body(self, x))


def carried(net, x):
    h = torch.zeros_like(x[:, 0])
    for t in range(x.shape[1]):
        h = torch.tanh(net.cell(h) + x[:, t])
    return h


def stacked(net, x):
    return torch.stack([net.cell(x[:, t]) for t in range(x.shape[1])], 1)


def concatenated(net, x):
    parts = []
    for t in range(x.shape[1]):
        parts.append(net.cell(x[:, t : t + 1]).relu())
    return torch.cat(parts, 1)


def averaged(net, x):
    return sum(net.cell(x[:, t]) for t in range(x.shape[1])) / x.shape[1]


def bare(net, x):
    h, t = x[:, 0].sin(), 0
    while t < x.shape[1]:
        h = (0.5 * h + x[:, t]).sin()
        t += 1
    return h


def backwards(net, x):
    h = torch.zeros_like(x[:, 0])
    for t in reversed(range(x.shape[1])):
        h = torch.tanh(net.cell(h) + x[:, t])
    return h


def nested(net, x):
    h = x[:, 0].cos()
    for t in range(x.shape[1]):
        for layer in net.layers:
            h = torch.tanh(layer(h) + x[:, t])
    return h


def unbound(net, x):
    h = torch.zeros_like(x[:, 0])
    for x_t in x.unbind(1):
        h = torch.tanh(net.cell(h) + x_t)
    return h


def by_attribute(net, x):
    for _ in range(net.steps):
        x = x + torch.tanh(net.cell(x))
    return x


def counting_down(net, x):
    left = net.steps
    while left:
        x, left = x + torch.tanh(net.cell(x)), left - 1
    return x


def by_batch(net, x):
    for _ in range(x.shape[0]):
        x = x + torch.tanh(net.cell(x))
    return x


def layered(net, x):
    for layer in net.layers:
        x = x + torch.tanh(layer(x))
    return x


def exported(net, length=3, dynamo=False):
    if not dynamo:
        return exports.export(net, torch.ones(2, length, 8), dynamic_axes={"x": {0: "batch", 1: "time"}})
    # This exporter fixes an axis that a loop counts, and users open it again in the file.
    model = exports.export(net, torch.ones(2, length, 8), True)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "time"
    del model.graph.value_info[:]
    return model


def finding_of(net, model, *lengths, batch=2):
    feeds = [{"x": torch.randn(batch, length, 8).numpy()} for length in lengths]
    [finding] = compare(model, feeds, candidate="ort:plain", reference=net).findings
    assert finding.cause == "export"
    return finding


def line_of(body):
    lines, first = inspect.getsourcelines(body)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if 'for ' in line or 'while ' in line)}"


@pytest.mark.parametrize(
    ("body", "dynamo"),
    [
        *((body, False) for body in (carried, stacked, concatenated, averaged, bare, backwards, nested)),
        (carried, True),
    ],
)
def test_a_longer_input(body, dynamo):
    net, tracer = Net(body), sys.gettrace()
    finding = finding_of(net, exported(net, dynamo=dynamo), 5)
    assert finding.as_if == "a Python loop unrolled for 3 steps, not 5" and finding.source == line_of(body)
    assert finding.nodes and not any(name.startswith("/out/") for name in finding.nodes)
    assert "while_loop" in finding.advice
    assert "range" not in globals() and sys.gettrace() is tracer


def test_the_nodes_are_the_last_step_though_another_sample_is_right():
    net = Net(carried)
    finding = finding_of(net, exported(net), 3, 5, 4)
    assert "/Tanh_2" in finding.nodes and "/cell_2/Gemm" in finding.nodes and "/Tanh_1" not in finding.nodes


@pytest.mark.parametrize(("ours", "theirs"), [(1, 4), (2, 3), (12, 20)])
def test_other_counts(ours, theirs):
    net = Net(carried)
    assert finding_of(net, exported(net, ours), theirs).as_if.startswith(f"a Python loop unrolled for {ours} step")


@pytest.mark.parametrize(("body", "length"), [(carried, 2), (carried, 1), (unbound, 5), (unbound, 2)])
def test_a_file_that_does_not_run(body, length):
    net = Net(body)
    finding = finding_of(net, exported(net), length)
    assert f"for 3 steps, but on these inputs it runs {length}" in finding.message and "cannot run" in finding.message
    assert finding.as_if is None and finding.source == line_of(body)


@pytest.mark.parametrize(
    ("body", "steps", "dynamo"), [(by_attribute, 5, False), (by_attribute, 2, True), (counting_down, 5, False)]
)
def test_a_count_from_an_attribute(body, steps, dynamo):
    net = Net(body)
    model, net.steps = exported(net, dynamo=dynamo), steps
    assert finding_of(net, model, 3).as_if == f"a Python loop unrolled for 3 steps, not {steps}"
    assert net.steps == steps


def test_a_count_from_the_batch_size():
    net = Net(by_batch)
    assert finding_of(net, exported(net), 3, batch=4).as_if == "a Python loop unrolled for 2 steps, not 4"


@pytest.mark.parametrize("layer", [1, 3])
def test_a_wrong_weight_in_a_list_of_layers_is_no_loop(layer):
    model = exported(net := Net(layered))
    [bias] = [each for each in model.graph.initializer if each.name == f"layers.{layer}.bias"]
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + 1, bias.name))
    finding = finding_of(net, model, 5)
    assert "loop" not in finding.message.replace(__file__, "") and finding.module == f"layers.{layer}"


@pytest.mark.parametrize(("body", "at"), [(layered, 1), (layered, -1), (carried, 1), (carried, -1)])
def test_a_changed_node_in_a_loop_of_the_right_length_is_no_loop(body, at):
    model = exported(net := Net(body))
    node = [node for node in model.graph.node if node.op_type == "Tanh"][at]
    node.op_type = "Sigmoid"
    finding = finding_of(net, model, 3)
    assert "loop" not in finding.message.replace(__file__, "") and node.name in finding.nodes


def test_a_frozen_size_beside_a_right_loop_is_no_loop():
    net = Net(lambda net, x: by_attribute(net, x) / int(x.shape[1]))
    assert "Python loop" not in finding_of(net, exported(net, 2), 3).message


def test_a_module_in_a_file_that_refuses_some_lengths(cli):
    code = (
        "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        assert x.shape[1] == 5 or "
        "torch.jit.is_tracing()\n        return sum([x[:, t].sin() for t in range(x.shape[1])])\n"
    )
    Path("net.py").write_text(code)
    exec(code, scope := {})
    model = saved(exported(scope["Net"]()))
    result = cli("run", model, "--shapes", "x:2x5x8", "--candidate", "ort", "--reference", "net.py:Net")
    [finding] = result.report["findings"]
    assert finding["as_if"] == "a Python loop unrolled for 3 steps, not 5" and finding["source"].endswith("net.py:5")
