"""Images are refused, since only their owner knows the preprocessing. The refusal holds a loader to start from."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from layerdiff.core.errors import InputError
from layerdiff.core.text import listing
from layerdiff.data.naming import required
from layerdiff.data.spec import Spec

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_MODES: dict[object, str] = {3: "RGB", 1: "L", 4: "RGBA"}  # by the number of channels, the likeliest first
_USUAL_SIDE = 224  # ImageNet's, for an axis that the model leaves open


def refusal(path: Path, specs: Sequence[Spec]) -> InputError:
    problem = (
        f"{path} {'holds images' if path.is_dir() else 'is an image'}, and layerdiff cannot guess the preprocessing."
    )
    takers = [spec for spec in required(specs) if _channel_axis(spec) is not None]
    if not takers:
        return InputError(
            f"{problem} No input is shaped like an image: {listing(map(str, specs))}. "
            "Write a load_data() that yields a dict of arrays for each, and give its file as --inputs."
        )
    image = max(takers, key=lambda spec: len(spec.shape or ()))
    code = "\n".join(_loader(path, image, [spec for spec in required(specs) if spec is not image]))
    return InputError(
        f"{problem} Save this as loader.py, make the lines marked CHECK do what the model was trained with, "
        f"and give --inputs loader.py. It needs Pillow.\n\n{code}"
    )


def _channel_axis(spec: Spec) -> int | None:
    """Counted from the end: -3 for channels first, -1 for channels last."""
    if spec.shape is None or len(spec.shape) not in (3, 4):
        return None
    if axes := [axis for channels in _MODES for axis in (-3, -1) if spec.shape[axis] == channels]:
        return axes[0]
    return -3 if len(spec.shape) == 4 and not isinstance(spec.shape[1], int) else None


def _type_of(spec: Spec) -> str:
    return spec.dtype.name if spec.dtype is not None and spec.dtype.kind in "biuf" else "float32"


def _loader(path: Path, spec: Spec, others: Sequence[Spec]) -> list[str]:
    shape, first = spec.shape or (), _channel_axis(spec) == -3
    sides = shape[-2:] if first else shape[-3:-1]
    height, width = (side if isinstance(side, int) else _USUAL_SIDE for side in sides)
    mode = _MODES.get(shape[-3 if first else -1], "RGB")
    steps = [
        f'image = Image.open(path).convert("{mode}")  # CHECK: the order of channels',
        f"image = image.resize(({width}, {height}))  # CHECK: size, crop or padding",
        "x = np.atleast_3d(np.asarray(image, np.float32))",
    ]
    if np.dtype(_type_of(spec)).kind == "f":
        steps += ["x = x / 255  # CHECK: the range", "x = (x - 0.0) / 1.0  # CHECK: mean and standard deviation"]
    elif spec.dtype == np.int8:
        steps.append("x = x - 128  # CHECK: the zero point")
    if first:
        steps.append("x = x.transpose(2, 0, 1)")
    if len(shape) == 4:
        steps.append(f"x = np.stack([x] * {shape[0]})" if isinstance(shape[0], int) and shape[0] > 1 else "x = x[None]")
    steps.append(f'feed = {{{spec.name!r}: x.astype("{_type_of(spec)}")}}')
    by_symbol = dict(zip(sides, (height, width), strict=True)) | {None: 1}
    for other in others:
        lengths = tuple(size if isinstance(size, int) else by_symbol.get(size, 1) for size in other.shape or ())
        steps.append(f'feed[{other.name!r}] = np.ones({lengths}, "{_type_of(other)}")  # CHECK: a placeholder')
    place = f"Path({str(path.absolute())!r})"
    found = f'sorted({place}.rglob("*"))' if path.is_dir() else f"[{place}]"
    return [
        "from pathlib import Path",
        "import numpy as np",
        "from PIL import Image",
        "",
        f"SUFFIXES = {SUFFIXES}",
        "",
        "def load_data():",
        f"    for path in {found}:",
        '        if path.suffix.lower() not in SUFFIXES or path.name.startswith("."):',
        "            continue",
        *(f"        {step}" for step in [*steps, "yield feed"]),
    ]
