"""An application that prepares its photographs wrongly for a trained ResNet-18. Only its FP16 logits are saved.

python -m benchmarks.preprocessing FOLDER [--candidate trt] [--only bgr ...] [--prepare]

The export needs timm, and the photographs need scikit-image and Pillow. Files that are in FOLDER already are used
again, and --model and --inputs name ready ones elsewhere, so the machine that runs it needs none of those.
"""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from layerdiff import compare
from layerdiff.core.options import Options
from layerdiff.session.opening import open_session

SOURCE = "timm/resnet18.a1_in1k"
PHOTOGRAPHS = ("chelsea", "coffee", "rocket", "astronaut")
SIDE = 224
MEAN = np.float32([0.485, 0.456, 0.406]).reshape(3, 1, 1)
DEVIATION = np.float32([0.229, 0.224, 0.225]).reshape(3, 1, 1)


def export(target):
    import timm
    import torch

    module = timm.create_model(f"hf_hub:{SOURCE}", pretrained=True).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["image"], "output_names": ["logits"]}
        torch.onnx.export(module, (torch.zeros(1, 3, SIDE, SIDE),), target, dynamo=False, **names)


def save_photographs(target):
    from PIL import Image, ImageOps
    from skimage import data

    fitted = [ImageOps.fit(Image.fromarray(getattr(data, name)()), (SIDE, SIDE)) for name in PHOTOGRAPHS]
    np.save(target, np.stack(fitted))


def planar(pixels):
    return np.float32(pixels).transpose(0, 3, 1, 2)


def normalized(values):
    return (values - MEAN) / DEVIATION


def right(pixels):
    return normalized(planar(pixels) / 255)


def interleaved(images):
    return images.transpose(0, 2, 3, 1).reshape(images.shape)


def as_fp16_bytes(images):
    """They fill half of each image's buffer."""
    halves = np.float16(images).reshape(len(images), -1)
    return np.concatenate([halves, np.zeros_like(halves)], axis=1).view(np.float32).reshape(images.shape)


@dataclass(frozen=True)
class Application:
    """What it feeds, given N x H x W x 3 bytes, and the words that `as_if` must hold. A control has none."""

    feeds: Callable[[np.ndarray], np.ndarray]
    words: tuple[str, ...] = ()
    faulty: bool = False  # it runs a model with one operator changed
    other_photographs: bool = False


APPLICATIONS = {
    "nhwc": Application(lambda pixels: interleaved(right(pixels)), ("NHWC",)),
    "bgr": Application(lambda pixels: right(pixels[..., ::-1]), ("BGR",)),
    "bgr-afterwards": Application(lambda pixels: right(pixels)[:, ::-1], ("BGR",)),
    "not-divided": Application(lambda pixels: normalized(planar(pixels)), ("not divided by 255",)),
    "divided-twice": Application(lambda pixels: right(pixels / 255), ("255 twice",)),
    "not-normalized": Application(lambda pixels: planar(pixels) / 255, ("without ImageNet",)),
    "normalized-twice": Application(lambda pixels: normalized(right(pixels)), ("ImageNet", "twice")),
    "other-mean": Application(lambda pixels: planar(pixels) / 127.5 - 1, ("without ImageNet", "0.5")),
    "fp16-bytes": Application(lambda pixels: as_fp16_bytes(right(pixels)), ("float16",)),
    "reordered": Application(lambda pixels: right(pixels)[::-1], ("order",)),
    "bgr-not-divided": Application(lambda pixels: normalized(planar(pixels[..., ::-1])), ("BGR", "255")),
    "as-decoded": Application(lambda pixels: interleaved(planar(pixels[..., ::-1])), ("BGR", "255", "NHWC")),
    "healthy": Application(right),
    "planted-fault": Application(right, faulty=True),
    "other-photograph": Application(right, other_photographs=True),
    "shifted": Application(lambda pixels: right(np.roll(pixels, 1, axis=2))),
    "bgr-shifted": Application(lambda pixels: right(np.roll(pixels, 1, axis=2)[..., ::-1])),
}


def with_fault(path):
    model = onnx.load(path)
    activations = [node for node in model.graph.node if node.op_type == "Relu"]
    activations[len(activations) // 2].op_type = "LeakyRelu"
    return model


def samples_of(images):
    return [{"image": np.ascontiguousarray(image[None], np.float32)} for image in images]


def save_outputs(model, images, runtime, folder):
    """One build in FP16 runs all of `images`, which has a batch for each application."""
    samples = [sample for batch in images.values() for sample in samples_of(batch)]
    with open_session(model, samples, Options(runtime, precision="fp16")) as session:
        results = session.build()
        logits = (results.get("logits", sample) for sample in session.samples)
        for name, batch in images.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            for number in range(len(batch)):
                np.savez(folder / name / f"{number}.npz", logits=next(logits))


def judge(name, report):
    """Whether the answer is right: the one finding names the mistake, or for a control none blames the inputs."""
    words = APPLICATIONS[name].words
    if name == "healthy":
        return not report.findings
    if not words:
        return report.exit_code != 0 and all(each.cause != "input" for each in report.findings)
    causes = [each.cause for each in report.findings]
    return causes == ["input"] and all(word in report.findings[0].as_if for word in words)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--candidate", default="emulate", help="The runtime of the application.")
    parser.add_argument("--model", type=Path, help='A ready export, from "image" to "logits".')
    parser.add_argument("--inputs", type=Path, help="Ready photographs: an .npy file of N x 224 x 224 x 3 bytes.")
    parser.add_argument("--samples", type=int, default=2, help="Photographs to use. `reordered` needs two.")
    parser.add_argument("--only", nargs="+", choices=APPLICATIONS, default=APPLICATIONS)
    parser.add_argument("--prepare", action="store_true", help="Only write the model and the photographs.")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    model, photographs = arguments.model or folder / "resnet18.onnx", arguments.inputs or folder / "photographs.npy"
    for target, write in ((model, export), (photographs, save_photographs)):
        if not target.exists():
            write(target)
    if arguments.prepare:
        return
    every = np.load(photographs)
    pixels, others = every[: arguments.samples], np.roll(every, -arguments.samples, axis=0)[: arguments.samples]
    saved = folder / f"{arguments.candidate}-{len(pixels)}"
    for faulty in (False, True):
        chosen = {name: APPLICATIONS[name] for name in arguments.only if APPLICATIONS[name].faulty == faulty}
        if images := {name: each.feeds(others if each.other_photographs else pixels) for name, each in chosen.items()}:
            save_outputs(with_fault(model) if faulty else model, images, arguments.candidate, saved)
    counts = Counter()
    for name in arguments.only:
        for precision in ("fp16", None):
            began = time.monotonic()
            report = compare(model, samples_of(right(pixels)), candidate=saved / name, precision=precision)
            good = judge(name, report)
            counts[bool(APPLICATIONS[name].words), good] += 1
            named = [f"{each.cause}: {each.as_if}" if each.as_if else str(each.cause) for each in report.findings]
            print(
                f"{name:17} {precision or 'not given':9} {'right' if good else 'WRONG'}  {report.verdict}, "
                f"error {report.outputs[0].rel_l2:.1e}, {named}, {time.monotonic() - began:.0f} s",
                flush=True,
            )
    print(
        f"{counts[True, True]} of {counts[True, True] + counts[True, False]} mistakes named; "
        f"{counts[False, True]} of {counts[False, True] + counts[False, False]} controls right"
    )


if __name__ == "__main__":
    main()
