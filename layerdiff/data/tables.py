"""CSV and its kin, for a model with one flat input. What could be read in two ways is refused."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from layerdiff.core.errors import InputError
from layerdiff.core.text import count, listing, size
from layerdiff.data.naming import Sample, required, sole_input
from layerdiff.data.spec import Spec

SUFFIXES = (".csv", ".tsv")
MAX_BYTES = 256 << 20  # its cells take about ten times as much in memory
_SEPARATORS = "\t;| ,"  # the comma is last, so that in a tie it is a decimal comma
_TELLING_ROWS = 100  # enough to get past any titles
_NUMBER = re.compile(r"[+-]?((\d+([.,]\d+|\.)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.ASCII | re.IGNORECASE)
_INTEGER = re.compile(r"[+-]?\d{1,20}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_VALUE = re.compile(r"[\W\d]*\d[\W\d]*|#?n/?a|null|none", re.IGNORECASE)  # meant as one, though it is no number
_NO_FEATURE = re.compile(r"|unnamed: 0|index|id|label|target|class", re.IGNORECASE)
_Row = tuple[int, list[str]]  # its line, and its cells


def samples(path: Path, specs: Sequence[Spec]) -> Iterator[Sample]:
    """One for each row, or for as many rows as a fixed batch takes."""
    spec = sole_input(specs)
    shape = (spec.shape if spec else None) or ()
    width = shape[-1] if len(shape) in (1, 2) else None
    if spec is None or not isinstance(width, int) or spec.dtype is None or spec.dtype.kind in "OUS":
        raise InputError(
            f"{path} is a table, which fits one numeric input of the shape NxF or F, with F fixed. The model takes "
            f"{listing(map(str, required(specs))) or 'nothing'}. Give an .npz file or a loader."
        )
    separator, rows = _read(path)
    rows = _data(path, rows, spec, width)
    _check_marks(path, rows, separator if width > 1 else "")
    batch = shape[0] if len(shape) == 2 and isinstance(shape[0], int) and shape[0] > 1 else 1
    if len(rows) % batch:
        raise InputError(f"{path} has {count(len(rows), 'row')}, but {spec} takes {batch} at a time. Give a multiple.")
    integral = spec.dtype.kind in "iu"  # a float would round those past 2**53
    for start in range(0, len(rows), batch):
        values = [
            [int(cell) if integral and _INTEGER.fullmatch(cell) else float(cell.replace(",", ".")) for cell in cells]
            for _, cells in rows[start : start + batch]
        ]
        yield f"{path}, line {rows[start][0]}", {spec.name: values if len(shape) == 2 else values[0]}


def _read(path: Path) -> tuple[str, list[_Row]]:
    """The separator that gives the most numbers, and the rows that are not empty."""
    if (nbytes := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} is {size(nbytes)}; the limit for a table is {size(MAX_BYTES)}. Keep fewer rows.")
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), "replace").replace("\N{MINUS SIGN}", "-").rstrip("\x1a")

    def split(separator: str) -> Iterator[_Row]:
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells

    def numbers(separator: str) -> int:
        try:
            rows = itertools.islice(split(separator), _TELLING_ROWS)
            return sum(bool(_NUMBER.fullmatch(cell)) for _, cells in rows for cell in cells)
        except csv.Error:  # a long row that was not split
            return 0

    separator = max(_SEPARATORS, key=numbers)
    try:
        return separator, list(split(separator))
    except csv.Error as error:
        raise InputError(f"{path} is no table ({error}). Save it as CSV again.") from None


def _data(path: Path, rows: list[_Row], spec: Spec, width: int) -> list[_Row]:
    """Without titles, header and empty margins. Each row that is left has `width` numbers."""
    above = list(itertools.takewhile(lambda row: _is_heading(row[1], width), rows))
    rows = rows[len(above) :]
    if not rows:
        raise InputError(f"{path} has no row of numbers. Give {count(width, 'number')} in a row, for {spec}.")
    filled = {column for _, cells in rows for column, cell in enumerate(cells) if cell}
    left, right = min(filled), max(filled) + 1
    if right - left < width:  # an empty column is one of the values
        left, right = 0, max(right, width)
    rows = [(line, cells[left:right]) for line, cells in rows]
    for line, cells in rows:
        if len(cells) != width:
            fix = (
                "Remove any index or label column, and thousands separators." if len(cells) > width else "Complete it."
            )
            raise InputError(f"{path}, line {line} has {count(len(cells), 'column')}, but {spec} takes {width}. {fix}")
        for column, cell in enumerate(cells, left + 1):
            if not _NUMBER.fullmatch(cell):
                raise InputError(
                    f"{path}, line {line}, column {column} {f'holds {cell[:40]!r}' if cell else 'is empty'}. "
                    "Give a plain number, without units or thousands separators, or NaN."
                )
    # A title is no header, even where empty cells pad it to the width of one.
    headers = [cells[left:right] for _, cells in above if sum(map(bool, cells[left:right])) > width / 2]
    for header in headers:
        if odd := [name for name in header if _NO_FEATURE.fullmatch(name)]:
            raise InputError(
                f"{path} has a column called {odd[0]!r}, as an index or a label is. Remove it, "
                f"or rename it if it is one of the {width} values of {spec}."
            )
    if not headers and width > 1 and len(rows) > 1 and rows[0][1] == [str(column) for column in range(width)]:
        raise InputError(
            f"{path}, line {rows[0][0]} counts the columns from 0, as a header from pandas does. "
            "Remove it, or put a header of names above it if it is data."
        )
    return rows


def _is_heading(cells: list[str], width: int) -> bool:
    """A title or a header. A row of data with a bad cell is none, so it is reported and not skipped."""
    values = [bool(_NUMBER.fullmatch(cell) or _VALUE.fullmatch(cell)) for cell in cells if cell]
    return not any(values) or (not values[0] and len(values) < width)


def _check_marks(path: Path, rows: list[_Row], separator: str) -> None:
    """A point or a comma must be a decimal mark beyond doubt: 1,234 and 1.234 are each a thousand somewhere."""
    commas, points = ([(line, cell) for line, cells in rows for cell in cells if mark in cell] for mark in ",.")
    fix = "Write numbers with a decimal point and no thousands separators, and put commas between them."
    if commas and points:
        raise InputError(
            f"{path} has {commas[0][1]} in line {commas[0][0]}, and {points[0][1]} in line {points[0][0]}. {fix}"
        )
    doubtful = commas or (points if separator in (";", "\t") else [])  # what spreadsheets write beside decimal commas
    if doubtful and all(_GROUPED.fullmatch(cell) for _, cell in doubtful):
        line, cell = doubtful[0]
        raise InputError(f"{path}, line {line}: {cell} may have decimals or a thousands separator. {fix}")
