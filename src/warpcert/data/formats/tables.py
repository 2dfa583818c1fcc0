"""Text tables of points. Every line below the header is a point, a comment or a count, or else an error."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from warpcert.data.cloud import Scan
from warpcert.data.columns import Columns, check_unnamed
from warpcert.data.formats.cells import COMMENT_MARKS, NUMBER, Line, filled_lines, find_decimal_mark, split, to_float
from warpcert.data.formats.headers import Layout, find_layout
from warpcert.data.limits import check_claim
from warpcert.errors import WarpcertError

_HEAD_LINES = 256
_BLOCK_BYTES = 2**20
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average|avg|median|min(imum)?|max(imum)?|std|count):?", re.I)
_SPECIAL_LINE = re.compile(rf'\n[ \t"]*({"|".join(COMMENT_MARKS)}|({_SUMMARY.pattern})\W)', re.I)


def read_table(path: Path, columns: Columns) -> Scan:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        layout = find_layout(list(islice(filled_lines(file), _HEAD_LINES)), path.suffix.lower(), columns)
        file.seek(0)
        mark = find_decimal_mark(_marked_rows(file, layout), layout.separator, layout.columns)
        file.seek(0)
        points = _read_rows(file, layout, mark)
    _check_last_row(points, is_labelled=0 not in layout.columns)
    if layout.unnamed:
        check_unnamed(points, layout.first_row, layout.unnamed, layout.unnamed > 3 and not layout.has_attributes)
    return Scan(points)


def _marked_rows(file: TextIO, layout: Layout) -> Iterator[Line]:
    """The first rows, and the later ones that could hold a decimal mark."""
    comma = '"' if layout.separator == "," else ","
    for number, text in islice(enumerate(file, 1), layout.skipped, None):
        if (number <= _HEAD_LINES or "." in text or comma in text) and not Line(number, text).is_comment:
            yield Line(number, text)


def _read_rows(file: TextIO, layout: Layout, mark: str) -> np.ndarray:
    counts = []
    for line in filled_lines(islice(file, layout.skipped)):
        if line.is_comment:
            _check_comment(line, layout)
        elif line.point_count is not None:
            counts.append(line.point_count)
    values, start = bytearray(), layout.skipped + 1  # It grows in place, where joining arrays would double the memory.
    while texts := file.readlines(_BLOCK_BYTES):
        block = _plain_block(texts, layout, mark)
        if block is None:
            rows = []
            for line in filled_lines(texts, start):
                if line.is_comment:
                    _check_comment(line, layout)
                elif counts and line.point_count is not None:  # A PTS file may hold several scans.
                    counts.append(line.point_count)
                else:
                    rows.append(_point(line, layout, mark))
            block = np.array(rows, np.float64)
        values += block.tobytes()
        start += len(texts)
    points = np.frombuffer(values).reshape(-1, 3)
    check_claim(len(points))
    if counts and sum(counts) != len(points):
        raise WarpcertError(f"its count line says {sum(counts):,} points, but it has {len(points):,} rows")
    return points


def _plain_block(texts: list[str], layout: Layout, mark: str) -> np.ndarray | None:
    """The points of lines that are all just like the first row, read at once."""
    if 0 not in layout.columns and _SPECIAL_LINE.search("\n" + "".join(texts)):
        return None
    if mark == ",":
        if any("." in text for text in texts):
            return None
        texts = [text.replace(",", ".") for text in texts]
    try:
        rows = np.loadtxt(texts, layout.row_type, comments=None, delimiter=layout.separator, quotechar='"', ndmin=1)
    except ValueError:
        return None
    if len(rows) < len(texts) - texts.count("\n"):  # An unclosed quote has swallowed lines.
        return None
    return np.stack([rows[str(column)] for column in layout.columns], 1)


def _point(line: Line, layout: Layout, mark: str) -> list[float]:
    cells = split(line.text, layout.separator)
    coordinates = [cells[column] if column < len(cells) else "" for column in layout.columns]
    other_mark = "." if mark == "," else ","
    for axis, cell in zip("xyz", coordinates):
        if not NUMBER.fullmatch(cell):
            problem = f"has {cell!r} for {axis}; write numbers as -1234.5, without thousands separators or units"
            raise line.error(problem if cell else f"lacks a value for {axis}")
        if other_mark in cell:
            raise line.error(f"has {cell}, though the decimal mark is {mark!r}; save it without thousands separators")
    # A cell too many or too few shifts the later ones. Only the text at a row's end may vary.
    may_be_shifted = layout.separator is None or len(cells) != len(layout.first_row)
    if may_be_shifted and layout.numbers_after(cells) != layout.trailing_numbers:
        raise line.error(f"does not have the {len(layout.first_row)} values of the first row")
    if _SUMMARY.fullmatch(cells[0]):
        raise line.error("is a summary, not a point; delete it")
    return [to_float(cell) for cell in coordinates]


def _check_last_row(points: np.ndarray, is_labelled: bool) -> None:
    """A summary whose label is absent or in another language. Without a label, a mean could be a shape's centre."""
    if len(points) < 5 or not points[-1].all():
        return
    total, last = points[:-1].sum(0), points[-1]
    is_sum = np.allclose(total, last, rtol=1e-6, atol=0)
    is_mean = is_labelled and np.abs(total / (len(points) - 1) - last).max() < 1e-6 * np.ptp(points[:256], 0).max()
    if is_sum or is_mean:
        raise WarpcertError(f"its last row is the {'sum' if is_sum else 'mean'} of the others, not a point; delete it")


def _check_comment(line: Line, layout: Layout) -> None:
    """A point's name may start with #, and so do a spreadsheet's errors."""
    cells = split(line.text, layout.separator)
    if len(cells) == len(layout.first_row):
        values = [cells[column] for column in layout.columns if column < len(cells)]
        if sum(bool(NUMBER.fullmatch(cell) or re.match(r"#\w", cell)) for cell in values) >= 2:
            raise line.error("could be a comment, a point or a spreadsheet error; delete it or correct it")
