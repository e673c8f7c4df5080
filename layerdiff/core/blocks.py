"""A model's structure, as its modules' paths or its nodes' names tell it."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from layerdiff.core.report import Layer

OTHERS = "other nodes"  # the name of the section that holds those between the blocks
_TOO_LARGE = 0.3  # of a model's rows; a summary says little with a block that holds more, such as a whole encoder
_A_SERIES = 3  # blocks that differ only by a number are the layers that a summary is after, however large
_BY_DEPTH = 8  # equal sections, for a model whose names tell nothing
_DEEPEST = 12  # parts of a path; the names of a file can nest without end
_NUMBERED_START = re.compile(r"(\D*[A-Za-z]_?\d+)_[A-Za-z]")  # as in block_3_expand, and not in Conv_3


@dataclass
class Block:
    """A module, or a run of nodes. Rows are positions in a report's layers, in graph order.

    `rows` are all that lie in it, and `own` those that lie in none of its `children`.
    """

    name: str
    path: str = ""
    rows: list[int] = field(default_factory=list)
    own: list[int] = field(default_factory=list)
    children: list["Block"] = field(default_factory=list)


def without_numbers(name: str) -> str:
    """The same for one place in each layer."""
    return re.sub(r"\d+", "*", name)


def patterns_of(names: Iterable[str]) -> list[str]:
    """One for all the names that differ only by numbers, with * for those that do differ."""
    groups: dict[str, list[list[str]]] = {}
    for name in names:
        groups.setdefault(re.sub(r"\d+", "0", name), []).append(re.split(r"(\d+)", name))
    columns = (zip(*group, strict=True) for group in groups.values())
    return ["".join(pieces[0] if len(set(pieces)) == 1 else "*" for pieces in each) for each in columns]


def shared_start(paths: Sequence[Sequence[str]]) -> list[str]:
    return [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))]


def path_of(row: Layer) -> list[str]:
    """The blocks that a node lies in, from the outermost. A number belongs to the name before it."""
    if row.module:
        parts = row.module.split(".")
    elif "/" in row.node or "." in row.node:
        parts = row.node.split("/" if "/" in row.node else ".")[:-1]
    else:
        parts = [start[1]] if (start := _NUMBERED_START.match(row.node)) else []
    path: list[str] = []
    for part in filter(None, parts):
        if part.isdigit() and path and not path[-1][-1].isdigit():
            path[-1] += f".{part}"
        else:
            path.append(part)
    return path[:_DEEPEST]


def tree_of(layers: Sequence[Layer]) -> Block:
    """No block in it holds just one row, or just one other block."""
    root = Block("", rows=list(range(len(layers))))
    _split(root, [path_of(row) for row in layers], 0)
    return root


def _split(block: Block, paths: Sequence[list[str]], depth: int) -> None:
    groups: dict[str | None, list[int]] = {}
    for row in block.rows:
        groups.setdefault(paths[row][depth] if depth < len(paths[row]) else None, []).append(row)
    for name, rows in groups.items():
        if name is None or len(rows) == 1:
            block.own += rows
            continue
        child = Block(name, f"{block.path}.{name}" if block.path else name, rows)
        _split(child, paths, depth + 1)
        if len(child.children) == 1 and not child.own:
            [child] = child.children
            child.name = f"{name}.{child.name}"
        block.children.append(child)
    block.own.sort()


def sections_of(layers: Sequence[Layer]) -> list[Block]:
    """The blocks that sum a model up, in graph order. The nodes between them come last."""
    named = list(_sections_in(tree_of(layers), len(layers)))
    covered = {row for block in named for row in block.rows}
    if len(named) < 2 or 2 * len(covered) < len(layers):
        return _by_depth(len(layers))
    between = [row for row in range(len(layers)) if row not in covered]
    named.sort(key=lambda block: block.rows[-1])  # a block's weights may come before all else
    return [*named, Block(OTHERS, "", between, between)] if between else named


def _sections_in(block: Block, total: int) -> Iterator[Block]:
    series = Counter(without_numbers(child.name) for child in block.children)
    for child in block.children:
        is_one_of_many = series[without_numbers(child.name)] >= _A_SERIES
        is_divided = 2 * len(child.own) < len(child.rows)
        if len(child.rows) > _TOO_LARGE * total and is_divided and not is_one_of_many:
            yield from _sections_in(child, total)
        else:
            yield child


def _by_depth(total: int) -> list[Block]:
    length = max(math.ceil(total / _BY_DEPTH), 1)
    runs = [list(range(start, min(start + length, total))) for start in range(0, total, length)]
    return [Block(span_of(run), "", run, run) for run in runs]


def span_of(rows: Sequence[int]) -> str:
    return f"nodes {rows[0] + 1:,} to {rows[-1] + 1:,}"
