"""Give an architecture plausible weights and write it out with a sample of its inputs."""

import contextlib
import io
import logging
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np
import onnx

from .table import ARCHITECTURES, LARGE

CALIBRATION_BATCH = 32  # some BatchNorms see a 1x1 map, so the batch is all they have to estimate a variance from


def randomize(model):
    """Replace the libraries' initial values, many of them constants, by values of a trained model's size."""
    import torch

    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, torch.nn.Embedding):
                parameter.normal_(0, 0.5)
            elif name == "layer_scale":
                parameter.uniform_(0.1, 0.5)
            elif isinstance(module, torch.nn.BatchNorm2d) and name == "bias":
                # Centred on a ReLU's kink, a deep random network is chaotic: it amplifies any rounding error.
                parameter.normal_(1.0, 0.3)
            elif parameter.ndim > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)


def calibrate(model, sample, run, batch):
    """In one pass, scale every convolution to outputs of size one and set every BatchNorm's statistics."""
    import torch

    hooks = {}

    def rescale(module, _, output):
        hooks.pop(module).remove()  # a shared layer is scaled at its first use
        size = output.square().mean().sqrt()
        for parameter in module.parameters(recurse=False):
            parameter.div_(size)
        return output / size

    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            hooks[module] = module.register_forward_hook(rescale)
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
            batch = CALIBRATION_BATCH
    if hooks:
        run(model, **sample(batch))
    for hook in hooks.values():
        hook.remove()
    model.eval()


@contextlib.contextmanager
def quiet():
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def declare_shapes(path, outputs):
    """The TorchScript exporter declares some outputs as dynamic although every input is static."""
    model = onnx.load(path)
    for output in model.graph.output:
        for dimension, size in zip(output.type.tensor_type.shape.dim, outputs[output.name].shape, strict=True):
            dimension.dim_value = size
    onnx.save(model, path)


def write(name, folder):
    import torch

    architecture = (ARCHITECTURES | LARGE)[name]
    torch.manual_seed(zlib.crc32(name.encode()))
    model, sample, run = architecture.build()
    with torch.no_grad():
        randomize(model.eval())
        calibrate(model, sample, run, architecture.batch)
        inputs = sample(architecture.batch)
        outputs = run(model, **inputs)

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *values):
            return tuple(run(self.model, **dict(zip(inputs, values, strict=True))).values())

    path = folder / f"{name}.onnx"
    torch.onnx.export(
        Flat().eval(),
        tuple(inputs.values()),
        str(path),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamo=architecture.dynamo,
        opset_version=20 if architecture.dynamo else 17,
        external_data=name in LARGE,
        verbose=False,
    )
    if not architecture.dynamo:
        declare_shapes(path, outputs)
    np.savez(path.with_suffix(".npz"), **{key: value.contiguous().numpy() for key, value in inputs.items()})


def export(name: str, folder: Path | str) -> Path:
    """Write NAME.onnx and a sample of its inputs, NAME.npz, unless both exist. Returns the model's path."""
    path = Path(folder) / f"{name}.onnx"
    if path.exists() and path.with_suffix(".npz").exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch, quiet():
        write(name, Path(scratch))
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.suffix == ".onnx"):  # the model goes last
            file.replace(path.parent / file.name)
    return path
