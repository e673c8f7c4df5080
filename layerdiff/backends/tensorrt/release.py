"""What a version of TensorRT can be told."""

import re
from dataclasses import dataclass

Version = tuple[int, int]
# The builder's precision flags, and the first version whose trtexec has each. They end with version 10.
_FLAGS_SINCE = {"fp16": (7, 0), "bf16": (9, 0), "int8": (7, 0), "fp8": (8, 6), "int4": (10, 1)}
_STRONG_TYPING_SINCE = (9, 0)
_ONLY_STRONG_TYPING_SINCE = (11, 0)


@dataclass(frozen=True)
class Release:
    """An installed one says what it has. For a command that runs elsewhere, `numbered` goes by its version."""

    version: Version
    rtx: bool
    flags: frozenset[str]  # the builder's precision flags
    types_strongly: bool

    @classmethod
    def numbered(cls, version: str, *, rtx: bool = False) -> "Release":
        number = version_of(version)
        has_flags = not rtx and number < _ONLY_STRONG_TYPING_SINCE
        flags = frozenset(name for name, since in _FLAGS_SINCE.items() if has_flags and number >= since)
        return cls(number, rtx, flags, rtx or number >= _STRONG_TYPING_SINCE)

    def is_at_least(self, major: int, minor: int = 0) -> bool:
        """TensorRT-RTX counts from 1, and is like version 11."""
        return self.rtx or self.version >= (major, minor)

    def __str__(self) -> str:
        return "TensorRT-RTX" if self.rtx else f"TensorRT {self.version[0]}.{self.version[1]}"


def version_of(text: str) -> Version:
    major, minor, *_ = (*map(int, re.findall(r"\d+", text)), 0, 0)
    return major, minor


# Those that commands are printed for. Every later 8 takes the flags of 7.2, and every later 10 those of 10.3.
SEVEN, EIGHT, TEN, ELEVEN = map(Release.numbered, ("7.2", "8.6", "10.3", "11.0"))
RTX = Release.numbered("1.4", rtx=True)
