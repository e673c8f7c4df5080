"""Published models with their trained weights, on the CPU: healthy in each runtime and after each usual conversion,
and with one operator changed.

python -m benchmarks.published FOLDER [--only gpt2 ...] [--variants ort slim ...] [--prepare]

Exports need transformers, DETR needs timm, and `slim` needs onnxslim. The inputs are short sentences or seeded noise.
Files that are in FOLDER already are used again.
"""

import argparse
import importlib.util
import shutil
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import onnxruntime

from benchmarks.processes import layerdiff

ALARMS = {"fault", "optimization"}  # the causes that blame the candidate, which no healthy variant deserves


class Unavailable(Exception):
    """A package or a published file is missing. That says nothing of layerdiff, so no run is counted."""


class DidNotRun(Exception):
    """A command of layerdiff gave no result."""


def _need(*packages):
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise Unavailable(f"needs {' and '.join(missing)}")


def _download(source, file, target):
    try:
        path = huggingface_hub.hf_hub_download(source, file)
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        raise Unavailable(f"{file} of {source} cannot be downloaded ({type(error).__name__})") from error
    shutil.copyfile(path, target)


@dataclass(frozen=True)
class Downloaded:
    """A model that is published as ONNX. `fp16` is its publisher's own conversion."""

    source: str
    inputs: Callable[[], dict]
    fp16: str | None = None
    file: str = "onnx/model.onnx"

    def write(self, target):
        _download(self.source, self.file, target)


@dataclass(frozen=True)
class Exported:
    """A model that this class of transformers loads. Its one output is the logits."""

    source: str
    inputs: Callable[[], dict]
    loader: str
    packages: tuple[str, ...] = ()
    fp16 = None

    def write(self, target):
        _need("torch", "transformers", *self.packages)
        import torch
        import transformers

        inputs = {name: torch.from_numpy(value) for name, value in self.inputs().items()}

        class Logits(torch.nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner

            def forward(self, *values):
                return self.inner(**dict(zip(inputs, values, strict=True))).logits

        try:
            inner = getattr(transformers, self.loader).from_pretrained(self.source, attn_implementation="eager")
        except OSError as error:
            raise Unavailable(f"{self.source} cannot be downloaded ({type(error).__name__})") from error
        inner.config.use_cache = False
        module, names = Logits(inner).eval(), {"input_names": list(inputs), "output_names": ["logits"]}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(module, tuple(inputs.values()), target, verbose=False, external_data=False, **names)


def _noise(*shape, scale=1.0):
    return np.random.default_rng(0).normal(0, scale, shape).astype(np.float32)


def _image(side):
    """Smooth, as photographs are."""
    from scipy.ndimage import zoom

    return {"pixel_values": zoom(_noise(1, 3, side // 16, side // 16), (1, 1, 16, 16))}


def _padded(*sentences, pad=0):
    longest = max(map(len, sentences))
    ids = np.array([each + [pad] * (longest - len(each)) for each in sentences], np.int64)
    return {"input_ids": ids, "attention_mask": np.int64(ids != pad)}


def _gpt2_inputs():
    return _padded([464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13], [15496, 995, 0], pad=50256)


def _minilm_inputs():
    fox = [101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102]
    inputs = _padded(fox, [101, 7592, 2088, 999, 102])
    return {**inputs, "token_type_ids": np.zeros_like(inputs["input_ids"])}


def _t5_inputs():
    """Two prompts, and the start of each answer."""
    inputs = _padded([13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5, 1], [8774, 296, 55, 1])
    return {**inputs, "decoder_input_ids": np.array([[0, 644, 4598, 229], [0, 8774, 296, 55]], np.int64)}


def _whisper_inputs():
    """Its encoder takes 30 seconds of sound, and no less."""
    start = np.array([[50258, 50259, 50359, 50363]], np.int64)
    return {"input_features": _noise(1, 80, 3000, scale=1 / 3), "decoder_input_ids": start}


def _kokoro_inputs():
    """The phonemes of one word between two pads. Small noise stands in for a voice."""
    phonemes = np.array([[0, 50, 83, 54, 156, 57, 135, 0]], np.int64)
    return {"input_ids": phonemes, "style": _noise(1, 256, scale=0.1), "speed": np.ones(1, np.float32)}


def _piper_inputs():
    """The phonemes of "hello world", with a pad after each; and the voice's own settings, which draw noise."""
    phonemes = [1, 20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17]
    ids = np.array([[*(each for phoneme in phonemes for each in (phoneme, 0)), 2]], np.int64)
    return {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([0.667, 1, 0.8])}


MODELS = {
    "resnet": Exported("microsoft/resnet-50", partial(_image, 224), "AutoModelForImageClassification"),
    "detr": Exported("facebook/detr-resnet-50", partial(_image, 256), "DetrForObjectDetection", ("timm",)),
    "whisper": Exported("openai/whisper-tiny", _whisper_inputs, "WhisperForConditionalGeneration"),
    "gpt2": Exported("openai-community/gpt2", _gpt2_inputs, "AutoModelForCausalLM"),
    "minilm": Downloaded("Xenova/all-MiniLM-L6-v2", _minilm_inputs),
    "flan-t5-small": Exported("google/flan-t5-small", _t5_inputs, "AutoModelForSeq2SeqLM"),
    "kokoro": Downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", _kokoro_inputs, fp16="onnx/model_fp16.onnx"),
    "piper": Downloaded(
        "rhasspy/piper-voices", _piper_inputs, file="en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
}


def _layerdiff(command, original, *flags):
    """The cost and the report of a command on a model and its inputs."""
    inputs = original.with_suffix(".npz")
    try:
        return layerdiff(command, original.name, "--inputs", inputs.name, *flags, cwd=original.parent)
    except RuntimeError as error:
        last_words = str(error).split()[-60:]  # progress lines come first
        raise DidNotRun(" ".join(last_words)) from error


def _convert(original, target):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        converted = OnnxModel(convert_float_to_float16(onnx.load(original), keep_io_types=True))
    converted.topological_sort()  # the converter puts its Casts last
    onnx.save(converted.model, target)


def _publishers_fp16(original, target):
    model = MODELS[original.stem]
    _download(model.source, model.fp16, target)


def _slim(original, target):
    _need("onnxslim")
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(original)), target)


def _optimize(original, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(target), 3
    onnxruntime.InferenceSession(original, options, ["CPUExecutionProvider"])


def _fuse(original, target):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(original), opt_level=0).save_model_to_file(str(target))


def _fix(original, target):
    _, report = _layerdiff("fix", original, "--candidate", "emulate", "--precision", "fp16", "-o", target.name)
    if report["verdict"] != "fixed":
        raise DidNotRun(f"fix wrote no model: {report['summary']}")


def _middle_activation(model):
    activations = [node for node in model.graph.node if node.op_type in ("Relu", "Erf", "Tanh", "Gelu")]
    return activations[len(activations) // 2]


def _change(original, target):
    node = _middle_activation(model := onnx.load(original))
    node.op_type = "LeakyRelu" if node.op_type == "Relu" else "Softsign"
    del node.attribute[:]
    onnx.save(model, target)


@dataclass(frozen=True)
class Variant:
    """The flags of one run. `write(original, target)` makes its --candidate-model, if it has one."""

    flags: str = ""
    write: Callable[[Path, Path], None] | None = None
    healthy: bool = True
    alone: bool = False  # what it writes is the model itself, and no --candidate-model


VARIANTS = {
    "ort": Variant("--candidate ort"),
    "openvino-fp32": Variant("--candidate openvino --precision fp32"),
    "openvino-bf16": Variant("--candidate openvino --precision bf16"),
    "emulate-tf32": Variant("--candidate emulate --precision tf32"),
    "emulate-fp16": Variant("--candidate emulate --precision fp16"),
    "emulate-bf16": Variant("--candidate emulate --precision bf16"),
    "converted-fp16": Variant(write=_convert),
    "published-fp16": Variant(write=_publishers_fp16),
    "slim": Variant("--candidate ort", _slim),
    "ort-basic": Variant("--candidate ort", _optimize),
    "ort-transformers": Variant("--candidate ort", _fuse, alone=True),
    "fix": Variant("--candidate emulate", _fix),
    "changed": Variant("--candidate emulate --precision fp16", _change, healthy=False),
}


def _write_once(target, write):
    """Under another name until it is whole, so that an interrupted file is never used again."""
    if not target.exists():
        unfinished = target.with_suffix(".part.onnx")
        write(unfinished)
        unfinished.replace(target)


def prepare_model(name, folder):
    original = folder / f"{name}.onnx"
    _write_once(original, MODELS[name].write)
    if not (inputs := original.with_suffix(".npz")).exists():
        np.savez(inputs, **MODELS[name].inputs())
    return original


def prepare_variant(name, original):
    """The model and the flags of its run."""
    variant = VARIANTS[name]
    if variant.write is None:
        return original, variant.flags.split()
    target = original.with_suffix(f".{name}.onnx")
    _write_once(target, partial(variant.write, original))
    if variant.alone:
        shutil.copyfile(original.with_suffix(".npz"), target.with_suffix(".npz"))
        return target, variant.flags.split()
    return original, [*variant.flags.split(), "--candidate-model", target.name]


def run(original, flags, healthy, counts):
    """Counts the run's result, and returns it in words."""
    cost, report = _layerdiff("run", original, *flags)
    findings = report["findings"]
    counts["inconclusive"] += report["verdict"] == "inconclusive"
    if healthy:
        counts["alarms"] += any(each["cause"] in ALARMS for each in findings)
    else:
        changed = _middle_activation(onnx.load(original)).name
        counts["found"] += [(each["cause"], each["nodes"]) for each in findings] == [("fault", [changed])]
    error = report["outputs"][0]["rel_l2"] if report["outputs"] else None
    error = f"{error:.2e}" if isinstance(error, float) else error
    named = [(each["cause"], each["nodes"][-2:]) for each in findings[:4]]
    more = f" and {len(findings) - len(named)} more" if len(findings) > len(named) else ""
    unseen = ", ".join(f"{len(report[key])} {key}" for key in ("unjudged", "unverified"))
    return f"{report['verdict']}, error {error}, {named}{more}, {unseen}, {cost.seconds:.1f} s"


def try_variant(name, original, counts, *, only_prepare):
    """What came of it, in words."""
    healthy = VARIANTS[name].healthy
    try:
        model, flags = prepare_variant(name, original)
        result = " ".join(flags) if only_prepare else run(model, flags, healthy, counts)
    except Unavailable as reason:
        return f"skipped: {reason}"
    except DidNotRun as reason:
        counts["did not run"] += 1
        result = f"did not run: {reason}"
    counts["healthy" if healthy else "changed"] += 1
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--prepare", action="store_true", help="Only write the files.")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    counts = Counter()
    for model in arguments.only:
        try:
            original = prepare_model(model, folder)
        except Unavailable as reason:
            print(f"{model:13} skipped: {reason}", flush=True)
            continue
        for variant in arguments.variants:
            is_missing = variant == "published-fp16" and MODELS[model].fp16 is None
            if is_missing or (variant == "ort-transformers" and model != "minilm"):  # its defaults are for BERT
                continue
            result = try_variant(variant, original, counts, only_prepare=arguments.prepare)
            print(f"{model:13} {variant:14} {result}", flush=True)
    if not arguments.prepare:
        print(
            f"{counts['healthy'] + counts['changed']} runs; "
            f"{counts['alarms']} of {counts['healthy']} healthy ones with a fault or an optimization; "
            f"{counts['inconclusive']} inconclusive; {counts['did not run']} did not run; "
            f"{counts['found']} of {counts['changed']} changed operators were the only finding"
        )


if __name__ == "__main__":
    main()
