"""A trtexec command line, read as the option parsers of TensorRT 7 to 11 read it."""

import functools
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from layerdiff.core.build import BOUNDS, POOLS, PRECISION_FLAGS, TYPES, WORKSPACE, Build
from layerdiff.core.errors import InputError
from layerdiff.core.vocabulary import Precision

# They name the model, or say how to time, log and save. None of them changes what the engine computes.
_HARMLESS = re.compile(
    "--(onnx|saveEngine|explicitBatch|explicitPrecision|buildOnly|skipInference|verbose|profilingVerbosity|nvtxMode"
    "|dump[A-Z].*|export[A-Z].*|iterations|warmUp|duration|avgRuns|percentile|sleepTime|idleTime|streams|infStreams"
    "|threads|exposeDMA|(no|include)DataTransfers|(use|no)(SpinWait|CudaGraph)|useManagedMemory|separateProfileRun"
    "|timeDeserialize|monitorMemory|noBuilderCache|noCompilationCache|(min|opt|max)ShapesCalib)"
)
_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_END_OF_COMMAND = re.compile(r"\d?[<>]|[|;&]")


@dataclass(frozen=True)
class Trtexec:
    """What a command asks for. `unread` are its words that bear on the engine, and that no `Build` can hold."""

    build: Build
    run_shapes: Mapping[str, Sequence[int]]
    unread: Sequence[str]
    prunes_weights: bool  # --sparsity=force

    @property
    def precision(self) -> Precision | None:
        """What the command would be called, as a value of --precision."""
        build = self.build
        if "int8" in build.precisions and build.calibration_cache:
            return Precision.INT8
        low = next((each for each in (Precision.FP16, Precision.BF16) if each in build.precisions), None)
        return low or (None if build.tf32 else Precision.FP32)


@functools.lru_cache(maxsize=8)
def read_trtexec(text: str) -> Trtexec:
    """The program's name may be left out. What stands before the first flag is skipped, so a log's line will do."""
    flags = _Flags(text)
    if flags.take("--loadEngine"):
        raise InputError("--like-trtexec loads an engine and builds none. Give that engine as --candidate.")
    strongly_typed, core = flags.has("--stronglyTyped"), flags.read("--useDLACore", int)
    sparsity = flags.read("--sparsity", _one_of("disable", "enable", "force"))
    constraints = flags.read("--precisionConstraints", _one_of("none", "obey", "prefer"))
    core = None if core == -1 else core
    precisions = _precisions(flags, on_dla=core is not None)
    run_shapes = flags.read("--shapes", _shapes) or {}
    plugins = [*flags.take("--plugins"), *flags.take("--staticPlugins")]
    build = Build(
        strongly_typed=strongly_typed,
        precisions=[] if strongly_typed else precisions,  # trtexec drops them
        tf32=not flags.has("--noTF32") and "NVIDIA_TF32_OVERRIDE=0" not in flags.before,
        constraints=None if constraints == "none" else constraints,
        layer_precisions=flags.read("--layerPrecisions", lambda x: _pairs(x, _one_of(*TYPES))) or {},
        layer_output_types=flags.read("--layerOutputTypes", lambda x: _pairs(x, _types)) or {},
        input_types=_io_types(flags, "--inputIOFormats"),
        output_types=_io_types(flags, "--outputIOFormats"),
        shapes=_profile(flags, run_shapes),
        pools=_pools(flags),
        plugins=plugins,
        calibration_cache=flags.read("--calib", str),
        sparse_weights=sparsity in ("enable", "force"),
        optimization_level=flags.read("--builderOptimizationLevel", int),
        dla_core=core,
        gpu_fallback=flags.has("--allowGPUFallback") and core is not None,
    )
    return Trtexec(build, run_shapes, flags.left(), sparsity == "force")


class _Flags:
    """A command's flags. Each is taken out as it is read, so those that are left were not honoured."""

    def __init__(self, text: str) -> None:
        words = list(_words(text))
        start = next((at for at, word in enumerate(words) if word.startswith("--")), len(words))
        self.before, self._words = words[:start], list[str]()
        if start == len(words) and not any("trtexec" in word for word in words):
            raise InputError(f'--like-trtexec "{text}" has no flag. Write it like "trtexec --onnx=model.onnx --fp16".')
        for word in words[start:]:
            if _END_OF_COMMAND.match(word):
                break
            if not word.startswith("-"):
                raise InputError(f'--like-trtexec has "{word}" among its flags. trtexec takes a value as --flag=VALUE.')
            self._words.append(word)

    def take(self, flag: str) -> list[str]:
        """Each value that it was given."""
        values = [word.partition("=")[2] for word in self._words if word.partition("=")[0] == flag]
        self._words = [word for word in self._words if word.partition("=")[0] != flag]
        return values

    def has(self, flag: str) -> bool:
        return bool(self.take(flag))

    def read(self, flag: str, parse: Callable[[str], Any]) -> Any:
        """The first value counts. Another, such as a second profile's, is left."""
        first, *others = self.take(flag) or [""]
        self._words += [f"{flag}={value}" for value in others if value != first]
        try:
            return parse(first) if first else None
        except ValueError as error:
            raise InputError(f"--like-trtexec has {flag}={first}, which cannot be read: {error}. Correct it.") from None

    def leave(self, word: str) -> None:
        self._words.append(word)

    def left(self) -> list[str]:
        return [word for word in self._words if not _HARMLESS.fullmatch(word.partition("=")[0])]


def _words(text: str) -> Iterator[str]:
    """Lines may be continued as in any shell. Another backslash is kept, for a path on Windows."""
    joined = re.sub(r"[\\^`]\r?\n| [\\^`](?= )", " ", text).replace("\\'", "")
    lexer = shlex.shlex(joined, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        yield from lexer
    except ValueError:
        raise InputError("--like-trtexec has a quote that is not closed. Give the command as you type it.") from None


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f'"{text}" is none of {", ".join(choices)}')
        return text

    return parse


def _types(text: str) -> list[str]:
    return list(map(_one_of(*TYPES), text.split("+")))


def _pairs(text: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    """NAME:VALUE,NAME:VALUE. A name may hold colons, and stand in single quotes."""
    pairs = [item.rpartition(":") for item in text.split(",") if item]
    if not all(name for name, _, _ in pairs):
        raise ValueError("each entry is NAME:VALUE")
    return {name.replace("'", ""): parse(value) for name, _, value in pairs}


def _shapes(text: str) -> dict[str, tuple[int, ...]]:
    def sizes(value: str) -> tuple[int, ...]:
        if not re.fullmatch(r"scalar|-?\d+(x-?\d+)*", value):
            raise ValueError(f'"{value}" is no shape like 1x3x224x224')
        return tuple(map(int, re.findall(r"-?\d+", value)))

    return _pairs(text, sizes)


def _precisions(flags: _Flags, *, on_dla: bool) -> list[str]:
    named = {name for name in PRECISION_FLAGS if flags.has(f"--{name}")}
    if flags.has("--best"):
        named |= {"fp16", "bf16", "int8"}
    if on_dla and "int8" not in named:
        named.add("fp16")
    return [name for name in PRECISION_FLAGS if name in named]


def _io_types(flags: _Flags, flag: str) -> list[str]:
    """Only linear tensors that need no scale."""
    text = flags.read(flag, str)
    if text and not re.fullmatch(r"((fp32|fp16|bf16|int32):chw(,|$))+", text):
        flags.leave(f"{flag}={text}")
        return []
    return re.findall(r"(\w+):chw", text or "")


def _profile(flags: _Flags, run_shapes: Mapping[str, Sequence[int]]) -> dict[str, dict[str, Sequence[int]]]:
    """A bound that is missing is taken from the nearest, and an input without any from --shapes."""
    low, usual, high = (flags.read(f"--{bound}Shapes", _shapes) or {} for bound in BOUNDS)
    usual = {**run_shapes, **low, **high, **usual}
    return {"min": usual | low, "opt": usual, "max": usual | high} if usual else {}


def _pools(flags: _Flags) -> dict[str, int]:
    def size(text: str) -> int:
        if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d*)?)([BKMG]?)", text, re.IGNORECASE)):
            raise ValueError(f'"{text}" is no size like 2048 or 2G')
        return int(float(match[1]) * _UNITS[match[2].upper() or "M"])

    pools = flags.read("--memPoolSize", lambda text: _pairs(text, size)) or {}
    if (workspace := flags.read("--workspace", size)) is not None:
        pools.setdefault(WORKSPACE, workspace)
    for name in pools.keys() - POOLS.keys():
        flags.leave(f"--memPoolSize={name}")
    return {name: nbytes for name, nbytes in pools.items() if name in POOLS}
