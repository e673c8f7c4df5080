"""Published models with their trained weights: healthy on each CPU candidate, and with one operator changed.

python -m benchmarks.published FOLDER [--only gpt2 ...]

It needs transformers, and timm for DETR. The inputs are seeded noise, and for GPT-2 a padded pair of sentences.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers

from benchmarks.processes import layerdiff


def _image(side):
    """Smooth, as photographs are."""
    return torch.nn.functional.interpolate(torch.randn(1, 3, side // 16, side // 16), side, mode="bicubic")


def _sentences():
    ids = torch.tensor([[464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13], [15496, 995, 0, *[50256] * 7]])
    return {"input_ids": ids, "attention_mask": (ids != 50256).long()}


MODELS = {
    "resnet": ("AutoModelForImageClassification", "microsoft/resnet-50", lambda: {"pixel_values": _image(224)}),
    "detr": ("DetrForObjectDetection", "facebook/detr-resnet-50", lambda: {"pixel_values": _image(256)}),
    "whisper": (
        "WhisperForConditionalGeneration",
        "openai/whisper-tiny",
        lambda: {
            "input_features": torch.randn(1, 80, 3000) / 3,
            "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]]),
        },
    ),
    "gpt2": ("AutoModelForCausalLM", "openai-community/gpt2", _sentences),
}


class _Logits(torch.nn.Module):
    def __init__(self, inner, names):
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *values):
        return self.inner(**dict(zip(self.names, values, strict=True))).logits


def export(name, folder):
    """Writes the model, its inputs and a changed copy. Returns the changed node."""
    kind, source, make = MODELS[name]
    torch.manual_seed(0)
    inner, inputs = getattr(transformers, kind).from_pretrained(source, attn_implementation="eager"), make()
    inner.config.use_cache = False
    if not (path := folder / f"{name}.onnx").exists():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module, names = (
                _Logits(inner, list(inputs)).eval(),
                {"input_names": list(inputs), "output_names": ["logits"]},
            )
            torch.onnx.export(module, tuple(inputs.values()), path, verbose=False, external_data=False, **names)
    np.savez(folder / f"{name}.npz", **{key: value.numpy() for key, value in inputs.items()})
    model = onnx.load(path)
    curves = [node for node in model.graph.node if node.op_type in ("Relu", "Erf", "Tanh", "Gelu")]
    node = curves[len(curves) // 2]
    node.op_type = "LeakyRelu" if node.op_type == "Relu" else "Softsign"
    del node.attribute[:]
    onnx.save(model, folder / "changed.onnx")
    return node.name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for name in arguments.only:
        print(name, "is changed at", export(name, arguments.folder))
        for candidate in (
            "ort",
            *(f"emulate --precision {each}" for each in ("tf32", "fp16", "bf16")),
            "emulate --precision fp16 --candidate-model changed.onnx",
        ):
            words = f"run {name}.onnx --inputs {name}.npz --candidate {candidate}".split()
            cost, report = layerdiff(*words, cwd=arguments.folder.resolve())
            findings = [(each["cause"], each["nodes"][-2:]) for each in report["findings"]]
            print(
                f"  {candidate}: {report['verdict']}, {report['outputs'][0]['rel_l2']}", findings[:4], cost, flush=True
            )
