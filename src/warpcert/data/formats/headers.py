"""What the first lines of a text table say: where its rows start, and which cells are x, y and z."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np

from warpcert.data.columns import (
    HOW_TO_CHOOSE,
    XYZ,
    Columns,
    are_normals_or_colours,
    check_orientation,
    chosen_columns,
    listed,
    named_columns,
    names_coordinates,
    without_units,
)
from warpcert.data.formats.cells import (
    NUMBER,
    SEPARATORS,
    Line,
    count_numbers,
    find_separator,
    is_numeric,
    split,
    to_float,
)
from warpcert.errors import WarpcertError

XYZ_FIRST_SUFFIXES = (".xyz", ".xyzn", ".xyzrgb", ".pts", ".asc")

_RASTER = re.compile(r"\s*(ncols|nrows|rows:|cols:|dsaa)(\s+\d+)?\s*", re.IGNORECASE)
_HEADER_LEAD = re.compile(r"^[#/% ]*((columns|fields|format) *:\s*)?", re.IGNORECASE)
#: A comment with a word for each column is a header, unless it reads as a remark.
_PROSE = re.compile(r":|\s(a|the|by|from|of|with|in|for|to|at|on|is|are|points|cloud|scan|data|file)\s", re.IGNORECASE)
#: What R, MATLAB and Excel call columns that were given no names.
_DEFAULT_NAME = re.compile(r"(V|Var|Column ?)\d+")


@dataclass(frozen=True)
class Layout:
    separator: str | None
    #: How many lines stand above the first row.
    skipped: int
    first_row: list[str]
    columns: list[int]
    #: How many numeric columns the first three were taken from, where neither a header nor the user chose them.
    unnamed: int = 0
    #: Normals or colours in the next three columns show that nothing stands before x.
    has_attributes: bool = False

    def numbers_after(self, cells: Sequence[str]) -> int:
        """How many numbers follow the coordinates, up to the first text."""
        return len(list(takewhile(is_numeric, cells[max(self.columns) + 1 :])))

    @cached_property
    def trailing_numbers(self) -> int:
        return self.numbers_after(self.first_row)

    @cached_property
    def row_type(self) -> np.dtype:
        """Between spaces, the numbers after the coordinates are read too: text there shows that one is missing."""
        numbers, after = set(self.columns), max(self.columns) + 1
        if self.separator is None:
            numbers.update(range(after, after + self.trailing_numbers))
        width = max(len(self.first_row), after)
        return np.dtype([(str(column), "f8" if column in numbers else "U1") for column in range(width)])


def find_layout(head: Sequence[Line], suffix: str, columns: Columns) -> Layout:
    separator, start, rows = _divide(head)
    preamble, skipped, width = head[:start], head[start].number - 1, len(rows[0])
    header = _find_header(preamble, separator, width)
    for line in preamble[preamble.index(header) + 1 :] if header else preamble:
        _check_not_a_row(line, separator, width)
    names = _names(header, separator) if header else []
    aligned = _aligned(names, rows, separator) if names else []
    if columns in (None, XYZ) and (not names or _are_default(aligned)):
        # A column without even a default name holds the row names.
        return _unnamed_layout(separator, head[start], rows, suffix, has_row_names=aligned[:1] == [""])
    if columns is not None:
        return Layout(separator, skipped, rows[0], chosen_columns(columns, aligned, width))
    if not aligned:
        raise WarpcertError(
            f"its header, {listed(names)}, does not line up with its rows, {listed(rows[0])}; {HOW_TO_CHOOSE}"
        )
    return Layout(separator, skipped, rows[0], named_columns(aligned))


def _divide(head: Sequence[Line]) -> tuple[str | None, int, list[list[str]]]:
    """The separator, the first row's place in the head, and the cells of the first rows."""
    if any("\0" in line.text for line in head):
        raise WarpcertError("it is not UTF-8 text; save it as UTF-8")
    if any(_RASTER.fullmatch(line.text) for line in head[:8]):
        raise WarpcertError("it is a raster of heights, not a cloud; export its cells as x, y and z")
    uncommented = [line for line in head if not line.is_comment]
    separator = find_separator([line.text for line in uncommented[:8] + uncommented[-8:]])
    split_lines = [(line, split(line.text, separator)) for line in uncommented]
    rows = [(line, cells) for line, cells in split_lines if count_numbers(cells) and sum(map(is_numeric, cells)) >= 3]
    if not rows:
        raise WarpcertError("no row has three plain numbers, such as -1234.5")
    if len(rows) > 1 and _is_pandas_header(*rows[0], [cells for _, cells in rows[1:]], separator):
        del rows[0]
    return separator, head.index(rows[0][0]), [cells for _, cells in rows]


def _counts_from_zero(cells: Sequence[str]) -> bool:
    named = [cell for cell in cells if cell]
    return len(named) >= 3 and named == [str(number) for number in range(len(named))]


def _is_pandas_header(line: Line, cells: list[str], below: list[list[str]], separator: str | None) -> bool:
    """pandas heads unnamed columns 0, 1, 2, and never mixes 1 and 1.5 in a column."""
    if not _counts_from_zero(cells):
        return False
    if not cells[0]:
        return True
    spellings = [{cell.lstrip("-").isdecimal() for cell in column} for column in zip(*below)]
    if any(len(kinds) > 1 for kinds in spellings):
        return False
    if separator == "," and {False} in spellings:
        return True
    raise line.error("could be a header or a point; delete it or name the columns, or write the point's 0 as 0.0")


def _names(line: Line, separator: str | None) -> list[str]:
    """A header in a comment often has another separator than the rows."""
    text = _HEADER_LEAD.sub("", line.text)
    if separator is None or separator not in text:
        text = without_units(text)
        separator = next((mark for mark in SEPARATORS if mark and text.count(mark) >= 2), None)
    return split(text, separator)


def _are_default(names: Sequence[str]) -> bool:
    return _counts_from_zero(names) or (any(names) and all(_DEFAULT_NAME.fullmatch(name) for name in names if name))


def _find_header(preamble: Sequence[Line], separator: str | None, width: int) -> Line | None:
    """The last line that names coordinates; failing that, the last that could name columns at all."""
    for line in reversed(preamble):
        if names_coordinates(_names(line, separator)):
            return line
    for line in reversed(preamble):
        cells = [cell for cell in split(line.text, separator) if cell]
        if line.is_comment:
            cells = _names(line, separator)
            if len(cells) != width or _PROSE.search(line.text):
                continue
        if len(cells) >= 3 and (not count_numbers(cells) or _counts_from_zero(cells)):
            return line
    return None


def _check_not_a_row(line: Line, separator: str | None, width: int) -> None:
    if line.is_comment or line.point_count is not None:
        return
    cells = split(line.text, separator)
    numeric = sum(map(is_numeric, cells))
    if 2 * numeric > len(cells) or (numeric and len(cells) == width) or count_numbers(line.text.split()) >= 3:
        raise line.error("lacks a number for x, y or z; if it is a title, start it with #")


def _aligned(names: list[str], rows: list[list[str]], separator: str | None) -> list[str]:
    """The names, each at its column's position; none where that is not certain."""
    if any(_fits(names, row, separator) for row in rows):
        return names
    while names and not names[-1]:
        names = names[:-1]
    if all(len(row) > len(names) and not any(row[len(names) :]) for row in rows):  # Separators end the rows.
        return names
    if len(names) >= len(rows[0]):  # Later names may have spaces in them, as in CloudCompare's `//X Y Z Scalar field`.
        is_xyz_first = {name.lower() for name in names[:3]} == set(XYZ)
        return names[:3] if is_xyz_first else []
    are_row_names = all(row[0] == str(number) or not is_numeric(row[0]) for number, row in enumerate(rows, 1))
    with_row_names = ["", *names]  # R leaves them out of its header.
    return with_row_names if are_row_names and _fits(with_row_names, rows[0], separator) else []


def _fits(names: list[str], row: list[str], separator: str | None) -> bool:
    """Between spaces, a name of two words and a text of two words could cancel out and hide a shift."""
    if separator is not None:
        return len(names) == len(row) or (len(names) == len(row) + 1 and not names[-1])
    kinds = "".join("n" if is_numeric(cell) else "t" for cell in row)
    if kinds.count("n") == 3 and len(names) == len(row):  # A shift would put text in a coordinate.
        return True
    kinds = re.sub("t+$", "t", kinds)
    has_date_and_time = "date" in map(str.lower, names)
    return len(names) == len(kinds) and ("tt" not in kinds or has_date_and_time)


def _unnamed_layout(
    separator: str | None, first: Line, rows: list[list[str]], suffix: str, has_row_names: bool
) -> Layout:
    first_row = rows[0]
    numeric = [
        column
        for column in range(int(has_row_names), len(first_row))
        if any(is_numeric(row[column]) for row in rows if column < len(row))
    ]
    if not all(first_row[column] for column in numeric[:3]):
        raise first.error("lacks a value")
    has_attributes = len(numeric) >= 6 and are_normals_or_colours(_numbers(rows, numeric[3:6]))
    is_xyz_first = suffix in XYZ_FIRST_SUFFIXES or (suffix == ".txt" and has_attributes)
    if separator == "," and all(cell.lstrip("-").isdecimal() for row in rows for cell in row if cell):
        is_xyz_first = False  # Some of the commas could be inside numbers.
    if len(numeric) < 3 or (len(numeric) > 3 and not is_xyz_first):
        check_orientation(len(rows), len(numeric))
        raise WarpcertError(f"it has {len(numeric)} numeric columns and no names: {listed(first_row)}; {HOW_TO_CHOOSE}")
    return Layout(separator, first.number - 1, first_row, numeric[:3], len(numeric), has_attributes)


def _numbers(rows: list[list[str]], columns: list[int]) -> np.ndarray:
    triples = [[row[column] for column in columns] for row in rows if len(row) > columns[-1]]
    return np.array([[to_float(cell) if NUMBER.fullmatch(cell) else np.nan for cell in cells] for cells in triples])
