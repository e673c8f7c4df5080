"""With one attribute or weight changed after export, is that node the one `export` finding?

python -m benchmarks.exports [--seed 2000] [--trials 20]
"""

import argparse
import contextlib
import functools
import io
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from benchmarks import faults
from benchmarks.diagnosis import every_tensor
from layerdiff import compare


class Block(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        shortcut = [nn.Conv2d(channels, width, 1, stride, bias=False), nn.BatchNorm2d(width)] * (stride > 1)
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.shortcut(x)
        return self.relu(y)


def resnet18(width=16):
    layers = [nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for before, after in ((1, 1), (1, 2), (2, 4), (4, 8)):
        layers += [Block(before * width, after * width, after // before), Block(after * width, after * width, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 10)), torch.randn(
        2, 3, 64, 64
    )


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 5)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True) for _ in range(2)
        )

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return {"hidden": x, "logits": self.head(x[:, 0])}


def transformer():
    return Encoder(), torch.randint(0, 50, (2, 12))


def export(module, example, dynamo=False, **options):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module, (example,), path := Path(folder, "m.onnx"), input_names=["x"], dynamo=dynamo, **options
        )
        return onnx.load(path)


@functools.cache
def exported(make, dynamo):
    """A module in which no two parameters are alike, its export, and a sample."""
    torch.manual_seed(0)
    module, example = make()
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.ndim == 1:
                tensor += 0.2 * (torch.rand_like(tensor) if "var" in name else torch.randn_like(tensor))
    return module.eval(), export(module, example, dynamo), {"x": example.numpy()}


def trial(seed, **options):
    """The node that was changed, and the report."""
    module, model, feeds = exported((resnet18, transformer)[seed % 2], seed % 4 > 1)
    random, right = np.random.default_rng(seed), every_tensor(model, feeds)
    while True:
        kind = random.choice([faults.attribute, faults.axis, faults.padding, faults.constant, faults.layout])
        index = random.integers(len(model.graph.node))
        site = faults.Site(model, index, None, random)
        readers = [node for node in model.graph.node if {each.name for each in site.weights()} & set(node.input)]
        if len(readers) > 1 or site.node.op_type in ("Concat", "Identity") or not kind(site):
            continue
        name = site.node.output[0]
        if not np.allclose(every_tensor(site.model, feeds)[name], right[name], rtol=1e-4):
            report = compare(site.model, feeds, candidate="ort", reference=module, **options)
            return site.node.name, report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2000)
    parser.add_argument("--trials", type=int, default=20)
    arguments = parser.parse_args()
    named = explained = patched = 0
    for seed in range(arguments.seed, arguments.seed + arguments.trials):
        with tempfile.TemporaryDirectory() as folder:
            node, report = trial(seed, workaround=(target := Path(folder, "patched.onnx")))
            patched += target.exists()
        findings = [(finding.cause, finding.nodes) for finding in report.findings]
        named += findings == [("export", [node])]
        explained += any(finding.as_if for finding in report.findings)
        print(seed, node, findings, [finding.as_if for finding in report.findings], flush=True)
    print(f"of {arguments.trials}: {named} named alone, {explained} with an as_if, {patched} patched")
