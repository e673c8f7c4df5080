"""`fix --precision fp16` on published models, and each written file on 20 inputs that the search never saw.

python -m benchmarks.cures FOLDER [--only minilm ...]

Needs what `published` and `tasks` need. Texts are sentences of Python's reference manual, pictures are crops of
scikit-image's, and speech is the Piper voice spelling those sentences out. SmolLM2 is fixed from one step of decoding.
"""

import argparse
import re
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import transformers
from scipy.signal import resample_poly

from benchmarks import published, tasks
from benchmarks.decoding import Decoder
from benchmarks.processes import layerdiff
from layerdiff.core.options import Options
from layerdiff.core.vocabulary import Precision
from layerdiff.diagnosis.layout import Layout
from layerdiff.diagnosis.limit import Standing
from layerdiff.session.opening import open_session

GIVEN, FRESH = 4, 20
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sentences():
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())
    found = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{50,160}\.", text)))
    return [found[at] for at in np.random.default_rng(0).permutation(len(found))]


def tokens(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return (np.array([tokenizer(each)["input_ids"]], np.int64) for each in sentences())


def minilm(folder):
    model, _ = published.prepare_variant("ort-transformers", published.prepare_model("minilm", folder))
    ids = tokens("sentence-transformers/all-MiniLM-L6-v2")
    return model, ({"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": 0 * x} for x in ids)


def flan_t5(folder):
    """It is exported with fixed shapes."""

    def feeds(texts):
        for first, second in zip(texts, texts, strict=False):
            ids = np.vstack([np.hstack([each[:, :10], each[:, -1:]]) for each in (first, second)])
            start = np.hstack([np.zeros((2, 1), np.int64), ids[:, :3]])
            yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "decoder_input_ids": start}

    texts = (each for each in tokens("google/flan-t5-small") if each.size > 11)
    return published.prepare_model("flan-t5-small", folder), feeds(texts)


def smollm2(folder):
    """The first sample is a step of decoding, and the second is its prompt. Prompts and steps alternate from there."""
    tasks.export_decoder(SMOLLM2, folder / "smollm2")
    decoder = Decoder(path := folder / "smollm2/model.onnx")
    empty = decoder.cache

    def feeds():
        for ids in tokens(SMOLLM2):
            decoder.length, decoder.cache, length = 0, empty, ids.size
            chosen = decoder.feed(ids)[:, -1:].argmax(-1)
            mask, positions = np.ones((1, length + 1), np.int64), np.arange(length + 1)[None]
            yield {"input_ids": chosen, "attention_mask": mask, "position_ids": positions[:, -1:], **decoder.cache}
            yield {"input_ids": ids, "attention_mask": mask[:, 1:], "position_ids": positions[:, :-1], **empty}

    return path, feeds()


def piper(folder):
    """Letters stand in for phonemes. The voice's own settings draw noise."""

    def feed(text):
        letters = [14 + ord(each) - ord("a") if each.isalpha() else 3 for each in text.lower()[:60]]
        ids = np.array([[*(each for letter in (1, *letters) for each in (min(letter, 38), 0)), 2]], np.int64)
        return {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([0.667, 1, 0.8])}

    return published.prepare_model("piper", folder), map(feed, sentences())


def whisper(folder):
    path, texts = piper(folder)
    voice = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")

    def feed(text):
        sound = resample_poly(voice.run(None, text)[0].ravel(), 320, 441)  # from 22,050 to 16,000 a second
        features = extractor(sound, sampling_rate=16000, return_tensors="np").input_features
        return published.MODELS["whisper"].inputs() | {"input_features": features}

    return published.prepare_model("whisper", folder), map(feed, texts)


def detr(folder):
    tasks.export_detr(folder / "detr")
    return folder / "detr/model.onnx", ({"pixel_values": each["image"]} for each in tasks.crops(99, 0, (640, 480)))


MODELS = {
    "minilm": minilm,
    "flan-t5-small": flan_t5,
    "smollm2": smollm2,
    "whisper": whisper,
    "detr": detr,
    "piper": piper,
}


def write_samples(feeds, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number, feed in enumerate(feeds):
        np.savez(folder / f"{number:02}.npz", **feed)


def errors_under_rounding(model, fixed, inputs):
    """For each sample: in its worst output, with every FP16 result really rounded."""
    with open_session(model, inputs, Options("emulate", candidate_model=fixed), converted_to=Precision.FP16) as session:
        standing = Standing(Layout(session), session.build(), session.experiment(session.model, session.inputs))
        return [standing.by_sample[sample] for sample in session.samples]


def measure(name, root):
    model, feeds = MODELS[name](root)
    folder = root / f"{name}.cure"
    if not (folder / "fresh").exists():
        write_samples(islice(feeds, 1 if name == "smollm2" else GIVEN), folder / "given")
        write_samples(islice(feeds, FRESH), folder / "fresh")
    cost, report = layerdiff("fix", model, "--inputs", "given", "--precision", "fp16", "-o", "fixed.onnx", cwd=folder)
    print(cost.output[cost.output.find(model.name) :], f"{name}: {report['verdict']} in {cost}", flush=True)
    if report["output"]:
        gaps = errors_under_rounding(model, folder / "fixed.onnx", folder / "fresh")
        print(
            f"{name}: {sum(not gap.past for gap in gaps)} of {FRESH} hold, worst {max(gap.error for gap in gaps):.1e}"
        )
        cost, check = layerdiff("run", model, "--inputs", "fresh/00.npz", "--candidate-model", "fixed.onnx", cwd=folder)
        print(f"{name}: `run` on the first of them is {check['verdict']}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for each in arguments.only:
        measure(each, arguments.folder)
