"""PyTorch as the reference, with both exporters."""

import copy
from pathlib import Path

import numpy as np
import pytest

from layerdiff import compare
from tests.support import changed, findings, parsed, saved

torch = pytest.importorskip("torch")
exports = pytest.importorskip("benchmarks.exports")
nn = torch.nn


def against(module, model, *examples, candidate="ort:plain", **options):
    return compare(model, [{"x": x.numpy()} for x in examples], candidate=candidate, reference=module, **options)


def only_finding(report):
    [finding] = report.findings
    assert finding.cause == "export"
    return finding


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("make", [exports.resnet18, exports.transformer])
def test_a_faithful_export_is_paired_and_sound(make, dynamo):
    module, model, feeds = exports.exported(make, dynamo)
    report = compare(model, feeds, candidate="ort", reference=module)
    assert report.verdict == "match" and report.pairing.unpaired == [] and max(report.stages.values()) < 1e-5
    results, twin = {}, copy.deepcopy(module)
    for name in report.pairing.modules:

        def keep(module, given, y, name=name):
            results.setdefault(name, []).append((y[0] if isinstance(y, tuple) else y).detach().clone())

        twin.get_submodule(name).register_forward_hook(keep)
    twin(torch.from_numpy(feeds["x"]))
    tensors = exports.every_tensor(model, feeds)
    for name, paired in report.pairing.modules.items():
        for tensor, result in zip(paired, results[name], strict=True):
            np.testing.assert_allclose(tensors[tensor], result, atol=1e-4)
    assert len(results) >= 10


@pytest.mark.parametrize("seed", [*range(6), 1001, 1007])
def test_a_change_after_export_is_the_one_finding(seed):
    node, report = exports.trial(seed)
    assert findings(report) == [("export", [node])] and report.findings[0].as_if


def net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 4)).eval(), torch.randn(6, 8)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(16)])
def test_training_mode_is_named_and_the_module_is_left_as_it_was(layer):
    module, x = net(layer())
    model, state = exports.export(module, x), copy.deepcopy(module.state_dict())
    finding = only_finding(against(module.train(), model, x))
    assert "training mode" in finding.message and finding.module == "1" and module.training
    torch.testing.assert_close(module.state_dict(), state)


def test_a_module_that_differs_between_runs():
    module, x = net(Applying(lambda x: x + torch.rand_like(x)))
    assert "each time" in only_finding(against(module, exports.export(*net(nn.Identity())), x)).message


def test_another_checkpoint_is_one_finding():
    module, model, feeds = exports.exported(exports.resnet18, False)
    other = copy.deepcopy(module)
    for weights in other.parameters():
        weights.data += 0.05 * torch.randn_like(weights)
    assert "are not the module's" in only_finding(compare(model, feeds, candidate="ort", reference=other)).message


def test_a_frozen_branch_is_named_with_its_line():
    module = nn.Sequential(Applying(lambda x: x.sin() if x.sum() > 0 else x.cos()), nn.Linear(8, 4)).eval()
    x = torch.rand(6, 8)
    finding = only_finding(against(module, exports.export(module, x), x, -x))
    assert "froze the branch" in finding.message and __file__ in finding.source


@pytest.mark.parametrize(
    "function", [lambda x: x.reshape(int(x.shape[0]), 4, 4).flatten(1), lambda x: x / int(x.shape[0])]
)
def test_a_frozen_shape(function):
    module, x = net(Applying(function))
    model = exports.export(module, x, dynamic_axes={"x": {0: "batch"}})
    assert "frozen at export" in only_finding(against(module, model, x, x[:5])).message


def test_a_file_with_a_function_and_an_exported_program(cli):
    code = (
        "import torch\ndef make():\n    torch.manual_seed(0)\n    return torch.nn.Sequential(torch.nn.Linear(8, "
        "8), torch.nn.ELU()).eval()\n"
    )
    Path("net.py").write_text(code)
    exec(code, scope := {})
    module, x = scope["make"](), torch.randn(6, 8)
    torch.export.save(torch.export.export(module, (x,)), "net.pt2")
    module[1].alpha = 0.9
    model = saved(exports.export(module, x))
    for reference in ("net.py:make", "net.pt2"):
        result = cli("run", model, "--shapes", "x:6x8", "--candidate", "ort", "--reference", reference)
        assert result.findings == [("export", ["/1/Elu"])] and result.report["findings"][0]["module"] == "1"
    result = cli("run", model, "--reference", "net.py:maek")
    assert result.code == 2 and 'Did you mean "make"' in result.err


def test_a_checkpoint_is_never_unpickled(cli):
    module, x = net()
    torch.save(module, "net.pt")
    np.save("x.npy", x.numpy())
    result = cli("run", saved(exports.export(module, x)), "--inputs", "x.npy", "--reference", "net.pt")
    assert result.code == 2 and "pickle" in result.err


class Quantizer(nn.Module):
    def __init__(self, scale, low=-128):
        super().__init__()
        self.scale, self.low, self.on = scale, low, True

    def forward(self, x):
        return torch.fake_quantize_per_tensor_affine(x, self.scale, 0, self.low, 127) if self.on else x


def by_hand():
    torch.manual_seed(0)
    layers = [Quantizer(1 / 64), nn.Conv2d(3, 8, 3), nn.ReLU(), Quantizer(0.02), nn.Conv2d(8, 4, 3)]
    return nn.Sequential(*layers).eval(), torch.randn(2, 3, 16, 16)


@pytest.mark.parametrize(
    ("change", "words"), [({"low": -127}, "-127 to 127"), ({"scale": 0.017}, "its scale"), ({"on": False}, "is off")]
)
def test_a_quantizer_that_differs(change, words):
    module, x = by_hand()
    model = exports.export(module, x)
    vars(module[0]).update(change)
    finding = only_finding(against(module, model, x))
    assert words in finding.message and finding.nodes == ["/0/QuantizeLinear"]


def test_a_quantizer_that_the_file_lacks():
    module, x = by_hand()
    module[3].on = False
    model = exports.export(module, x)
    module[3].on = True
    assert only_finding(against(module, model, x)).module == "3"


def test_flipped_ties_are_rounding():
    module, x = by_hand()
    module[0].scale = 0.03
    ties = (torch.randint(-60, 60, x.shape) + 0.5) * 0.03
    report = against(module, exports.export(module, x), ties, max_error=1e-3)
    assert report.verdict == "rounding" and report.outputs[0].rel_l2 > 1e-3 and "ties" in str(report)


@pytest.mark.filterwarnings("ignore")
def test_a_network_from_torch_ao():
    ao = pytest.importorskip("torch.ao.quantization")
    torch.manual_seed(0)
    module = nn.Sequential(ao.QuantStub(), nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3), ao.DeQuantStub())
    module.qconfig = ao.QConfig(
        ao.FakeQuantize.with_args(quant_min=0, quant_max=255), ao.default_per_channel_weight_fake_quant
    )
    module, x = ao.prepare_qat(module), torch.randn(2, 3, 16, 16)
    module(x)
    model = exports.export(module.apply(ao.disable_observer).eval(), x)
    assert (
        against(module, model, x).exit_code == against(module, model, x, candidate="ort", max_error=0.3).exit_code == 0
    )
    assert "training mode" in only_finding(against(module.apply(ao.enable_observer).train(), model, 3 * x)).message


def test_a_patched_export_is_verified_and_written():
    module, x = net(nn.LeakyReLU(0.1), nn.Linear(16, 16), nn.Linear(16, 16), nn.Softmax(-1))
    model = exports.export(module, x, False)
    leaky, softmax = (next(n.name for n in model.graph.node if n.op_type == op) for op in ("LeakyRelu", "Softmax"))
    wrong = changed(changed(model, leaky, alpha=0.3), softmax, axis=0)
    report = against(module, wrong, x, 2 * x, workaround="patched.onnx")
    assert [(each.nodes, each.as_if) for each in report.findings] == [([leaky], "alpha=0.1"), ([softmax], "axis=1")]
    assert all("patched.onnx is that model" in each.advice for each in report.findings)
    assert against(module, "patched.onnx", torch.randn(6, 8)).verdict == "match"


def test_no_patch_is_written_that_cures_only_a_part():
    module, x = net(nn.LeakyReLU(0.1))
    model = exports.export(module, x, False)
    wrong = changed(model, next(node.name for node in model.graph.node if node.op_type == "LeakyRelu"), alpha=0.3)
    with torch.no_grad():
        module[-1].weight.normal_()
    report = against(module, wrong, x, workaround="patched.onnx")
    assert [each.as_if for each in report.findings] == ["alpha=0.1", None] and not Path("patched.onnx").exists()
    assert "patched.onnx was not written" in report.notes[-1]


def test_an_old_resize_is_patched_in_a_newer_opset():
    module, x = nn.Upsample(scale_factor=2.0, mode="bilinear").eval(), torch.randn(1, 2, 6, 6)
    text = '(float[1,2,6,6] x) => (float[1,2,12,12] y) {y = Resize<mode="linear">(x, twice)}'
    report = against(module, parsed(text, 10, twice=np.float32([1, 1, 2, 2])), x, workaround="patched.onnx")
    assert only_finding(report).as_if == "coordinate_transformation_mode=half_pixel (the meaning since opset 11)"
    assert against(module, "patched.onnx", -x).verdict == "match"
