"""On the GPU: `run` against one bare Polygraphy build and run of the plain model, and then again on other inputs.

python -m benchmarks.builds FOLDER [--only mobilenet_v3_large deeplabv3_resnet50 swin_t llama-1b]

The image models are torchvision's, at batch 2 in TF32. The Llama runs in FP16 on both routes; `run` also
converts it, which the bare route is spared.
"""

import argparse
import os
from pathlib import Path

import numpy as np

from benchmarks import architectures, large
from benchmarks.processes import layerdiff, measure, polygraphy, tensorrt_flags
from layerdiff.core.vocabulary import Precision
from layerdiff.data.encode import polygraphy_inputs
from layerdiff.graph import files
from layerdiff.graph.retype import retype

MODELS = ("mobilenet_v3_large", "deeplabv3_resnet50", "swin_t", "llama-1b")


def model_and_feeds(name, folder):
    """The model in FP32, the one that the bare route builds, the flags that make `run` build that, and a sample."""
    if name not in architectures.LARGE:
        path, data = large.export(name, folder)
        return path, path, [], dict(np.load(data))
    path, narrow = architectures.export(name, folder), folder / f"{name}-fp16.onnx"
    if not narrow.exists():
        files.save(retype(files.load(path, folder / "weights"), Precision.FP16, folder / "retyped"), narrow)
    return path, narrow, ["--precision", "fp16"], dict(np.load(path.with_suffix(".npz")))


def compare(name, folder):
    path, built, flags, feeds = model_and_feeds(name, folder)
    others = {
        key: np.flip(value, -1).copy() if key in ("image", "input_ids") else value for key, value in feeds.items()
    }
    for file, sample in (("first.json", feeds), ("second.json", others)):
        (folder / file).write_text(polygraphy_inputs([sample]))
    trt = tensorrt_flags(folder, feeds)
    bare = measure(*polygraphy(hide_torch=True), "run", built, *trt, "--load-inputs", "first.json", cwd=folder)
    assert "PASSED" in bare.output, bare.output
    command = ["run", path, "--candidate", "trt", *flags, "--inputs"]
    first, report = layerdiff(*command, "first.json", cwd=folder)
    second, again = layerdiff(*command, "second.json", cwd=folder, warm=True)
    print(first.output)
    print(
        f"{name:19} bare {bare}  run {first} ({first.seconds / bare.seconds:.2f} times, {report['verdict']})  "
        f"again {second} ({second.seconds / first.seconds:.2f} of that, {again['verdict']})",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=MODELS, metavar="NAME")
    arguments = parser.parse_args()
    os.environ.setdefault("LAYERDIFF_DISK", "12G")  # the Llama's two engines are past half of the default
    for each in arguments.only:
        compare(each, arguments.folder.absolute())
