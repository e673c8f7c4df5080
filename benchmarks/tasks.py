"""Trained models with real inputs: a language model, a detector and a classifier.

python -m benchmarks.tasks FOLDER

Needs torch, transformers, scikit-image and pillow. Files that are in FOLDER already are used again.
"""

import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from benchmarks.decoding import Decoder
from benchmarks.published import _write_once

BILINEAR = 2  # in Pillow
PHOTOS = """astronaut brick camera cell chelsea clock_motion coffee coins grass gravel hubble_deep_field ihc
microaneurysms moon motorcycle_left motorcycle_right page retina rocket text"""


def export(model, example, target, inputs, outputs, axes=None):
    target.parent.mkdir(parents=True, exist_ok=True)
    model.register_forward_hook(lambda _model, _inputs, results: results[: len(outputs)])  # no hidden states
    names = {"input_names": inputs, "output_names": outputs, "dynamic_axes": axes}
    torch.onnx.export(model.eval(), example, target, dynamo=False, opset_version=18, **names)


def write_decoder(source, target):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager", dtype=torch.float32)

    class WithPast(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, tokens, mask, positions, *past):
            cache = transformers.DynamicCache(config=model.config)
            for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys, values
            logits = model(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
            return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    tokens = torch.randint(1000, (3, 12), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        layers = model(tokens[:2, :4], use_cache=True).past_key_values.layers
    past = [each for layer in layers for each in (layer.keys, layer.values)]
    parts = [f"{index}.{kind}" for index in range(len(layers)) for kind in ("key", "value")]
    sequence, total = "sequence_length", "total_sequence_length"
    inputs = {"input_ids": {1: sequence}, "attention_mask": {1: total}, "position_ids": {1: sequence}}
    inputs |= {f"past_key_values.{part}": {2: "past_sequence_length"} for part in parts}
    outputs = {"logits": {1: sequence}} | {f"present.{part}": {2: total} for part in parts}
    axes = {name: {0: "batch_size", **lengths} for name, lengths in (inputs | outputs).items()}
    example = (tokens[:2, 4:7], torch.ones(2, 7, dtype=torch.int64), torch.arange(4, 7).repeat(2, 1), *past)
    export(WithPast(), example, target, list(inputs), list(outputs), axes)

    decoder = Decoder(target, batch=len(tokens))
    pieces = [decoder.feed(piece.numpy()) for piece in tokens.split([6, 1, 5], dim=1)]
    # Rounding moves the logits by under 1e-3, and a wrong mask or position by far more.
    np.testing.assert_allclose(np.hstack(pieces), model(tokens).logits.detach(), rtol=0, atol=5e-3)


def export_decoder(source, folder):
    """In FP32, with a cache under optimum's names. The tokenizer's files go beside it."""
    _write_once(folder / "model.onnx", partial(write_decoder, source))
    if not (folder / "tokenizer.json").exists():
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)


def _write_q4(original, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(original), bits=4, block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def _write_fp16(original, target):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(convert_float_to_float16(onnx.load(original), keep_io_types=False))
    converted.topological_sort()  # the converter puts its Casts last
    onnx.save(converted.model, target)


def convert_decoder(folder):
    original = folder / "model.onnx"
    _write_once(original.with_stem("model_q4"), partial(_write_q4, original))
    _write_once(original.with_stem("model_fp16"), partial(_write_fp16, original))


def _photos():
    import skimage
    from PIL import Image

    paths = sorted(Path(skimage.data.data_dir).iterdir())
    return {path.stem: Image.open(path).convert("RGB") for path in paths if path.stem in PHOTOS.split()}


def _pixels(photo, size, box=None):
    scaled = np.asarray(photo.resize(size, BILINEAR, box)) / 255
    normalised = (scaled - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)


def _rename(key):
    """From timm's ResNet to that of transformers, as timm needs torchvision."""
    key = re.sub(r"layer(\d)\.", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers.", key)
    key = re.sub(r"(?<=\d\.)(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[1]}", key)
    key = re.sub(r"\b(conv|bn)1", r"embedder.embedder.\1", key)
    key = key.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return key.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")


def _load(loader, source, config):
    weights = load_file(hf_hub_download(source, "model.safetensors"))
    weights = {re.sub(r"^fc", "classifier.1", _rename(key)): value for key, value in weights.items()}
    return loader.from_pretrained(None, config=config, state_dict=weights, attn_implementation="eager")


def _write_detr(target, permute=False):
    backbone = transformers.ResNetConfig(out_indices=[1, 2, 3, 4])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    model = _load(transformers.DetrForObjectDetection, "facebook/detr-resnet-50", config)
    if permute:
        cycle, rows = np.random.default_rng(0).permutation(91), np.arange(92)
        rows[cycle] = np.roll(cycle, 1)  # every class moves, and "no object" stays last
        for parameter in model.class_labels_classifier.parameters():
            parameter.data = parameter.data[rows]
    export(model, torch.zeros(1, 3, 480, 640), target, ["pixel_values"], ["logits", "pred_boxes"])


def export_detr(folder):
    _write_once(folder / "model.onnx", _write_detr)
    _write_once(folder / "permuted.onnx", partial(_write_detr, permute=True))
    (folder / "photos").mkdir(exist_ok=True)
    for name, photo in _photos().items():
        if not (path := folder / f"photos/{name}.npz").exists():
            np.savez(path, pixel_values=_pixels(photo, (640, 480)))


def _write_resnet(target):
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    model = _load(transformers.ResNetForImageClassification, "timm/resnet18.a1_in1k", config)
    export(model, torch.zeros(1, 3, 224, 224), target, ["image"], ["logits"])


def export_resnet(folder):
    _write_once(folder / "model.onnx", _write_resnet)


def crops(count, seed, size=(224, 224)):
    """Feeds for the ResNet: random squares of the photographs."""
    random, photos = np.random.default_rng(seed), list(_photos().values())
    for _ in range(count):
        photo = photos[random.integers(len(photos))]
        side = random.uniform(0.4, 1) * min(photo.size)
        left, top = random.uniform(0, np.array(photo.size) - side)
        yield {"image": _pixels(photo, size, (left, top, left + side, top + side))}


if __name__ == "__main__":
    root = Path(sys.argv[1])
    export_decoder("HuggingFaceTB/SmolLM2-135M-Instruct", root / "smollm2")
    convert_decoder(root / "smollm2")
    export_decoder("openai-community/gpt2", root / "gpt2")
    export_detr(root / "detr")
    export_resnet(root / "resnet")
