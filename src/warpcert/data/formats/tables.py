"""Text tables. Below the header, every line is a comment, a count, or a point shaped like the first; else an error."""

import csv
import re
from collections.abc import Iterable
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from warpcert.data.attributes import attribute_columns
from warpcert.data.cloud import Contents
from warpcert.data.columns import (
    HOW_TO_CHOOSE,
    XYZ,
    Columns,
    are_normals_or_colours,
    check_unnamed,
    chosen_columns,
    listed,
    named_columns,
    names_coordinates,
    without_units,
)
from warpcert.data.limits import check_claim
from warpcert.errors import WarpcertError
from warpcert.features import Features, columns_of, width_of

XYZ_FIRST_SUFFIXES = (".xyz", ".xyzn", ".xyzrgb", ".pts", ".asc")

#: What some formats' conventions put in so many unnamed columns.
_USUAL_NAMES = {
    (".xyzn", 6): (*XYZ, "nx", "ny", "nz"),
    (".xyzrgb", 6): (*XYZ, "r", "g", "b"),
    (".pts", 7): (*XYZ, "intensity", "r", "g", "b"),
}
_HEAD_LINES = 256
_BLOCK_BYTES = 2**20
#: In order of preference. None stands for any white space.
_SEPARATORS = (";", "|", "\t", ",", None)
_NUMBER = re.compile(r"[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.I)
#: Meant as a number, even if unreadable, like `1,200.5` or `3 m`. Dates and times of day are text.
_NUMERIC = re.compile(rf"{_NUMBER.pattern}|[-+(\[{{$]*[.,]?\d[^-/:]*-?", re.I)
_COULD_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER_OR_ERROR = re.compile(rf"({_NUMBER.pattern})$|#\w", re.I)
_COUNT = re.compile(r'\s*"?(\d+)"?[\s,;]*')
_COMMENT = re.compile(r"\s*(#|//|%)")
_SUMMARY_WORDS = "(grand |sub)?totals?|sum|mean|average|avg|median|min(imum)?|max(imum)?|std|count"
_SUMMARY = re.compile(rf'[\s"]*({_SUMMARY_WORDS})[\s":,;|]', re.I)
#: These words tell a remark from a header that stands in a comment.
_SENTENCE = re.compile(r" (the|by|from|of|with|in|for|points|cloud|scan|data|file)\s")


class _Line(NamedTuple):
    number: int
    text: str

    def error(self, problem: str) -> WarpcertError:
        return WarpcertError(f"line {self.number}, {self.text.strip()[:60]!r}, {problem}")


class _Layout(NamedTuple):
    separator: str | None
    first_row: list[str]
    columns: list[int]
    #: Empty if the first rows leave it in doubt.
    decimal_mark: str


def read_table(path: Path, columns: Columns, features: Features) -> Contents:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        separator, above, rows = _divide(list(islice(_filled(file), _HEAD_LINES)))
        header = _header(above, rows, separator)
        numeric = [column for column in range(len(rows[0])) if any(_is_numeric(row, column) for row in rows)]
        is_unnamed = not header and columns in (None, XYZ)
        if is_unnamed:
            usual = _USUAL_NAMES.get((path.suffix.lower(), len(numeric)), ())
            found = attribute_columns(usual, len(numeric), None, features)
            chosen = [numeric[place] for place in chain(range(3), *found.values())]
        else:
            names = _names(header, rows, separator)
            chosen = _named(header, names, rows[0], columns, width_of(features))
            chosen += chain(*attribute_columns(names, len(rows[0]), columns, features).values())
        file.seek(0)
        layout = _Layout(separator, rows[0], chosen, _decimal_mark(rows, chosen, separator))
        values = _read_points(file, above[-1].number if above else 0, layout)
    points = values[:, :3]
    if is_unnamed:
        has_attributes = are_normals_or_colours(_values(rows, numeric[3:6]))
        is_xyz_first = path.suffix.lower() in XYZ_FIRST_SUFFIXES or (path.suffix.lower() == ".txt" and has_attributes)
        could_be_split = separator == "," and not any("." in cell for row in rows for cell in row)
        check_unnamed(points, rows[0], len(numeric), has_attributes, is_xyz_first and not could_be_split)
    return Contents(points, attributes={feature: values[:, own] for feature, own in columns_of(features).items()})


def _filled(texts: Iterable[str], start: int = 1) -> Iterable[_Line]:
    return (_Line(number, text) for number, text in enumerate(texts, start) if text.strip(' \t\n,;|"\xa0\x1a'))


def _split(text: str, separator: str | None) -> list[str]:
    text = re.sub(r"(?<=\d)\s+#.*", "", text.replace("\N{MINUS SIGN}", "-"))
    text = text if separator else " ".join(text.split())
    cells = next(csv.reader([text], delimiter=separator or " ", skipinitialspace=True), [])
    return ["nan" if cell.strip() == "NA" else cell.strip() for cell in cells]


def _is_row(cells: list[str]) -> bool:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= 3


def _is_numeric(cells: list[str], column: int) -> bool:
    return column < len(cells) and bool(_NUMERIC.fullmatch(cells[column]))


def _shape(cells: list[str]) -> str:
    """`n` for each number and `t` for each text, up to the last number."""
    return "".join("n" if _NUMERIC.fullmatch(cell) else "t" for cell in cells).rstrip("t")


def _values(rows: list[list[str]], columns: list[int]) -> np.ndarray:
    cells = [row[column] if column < len(row) else "" for row in rows for column in columns]
    values = [float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else np.nan for cell in cells]
    return np.reshape(values, (len(rows), len(columns)))


def _divide(head: list[_Line]) -> tuple[str | None, list[_Line], list[list[str]]]:
    """The separator, the lines above the first row, and the cells of the first rows."""
    if any("\0" in line.text for line in head):
        raise WarpcertError("it is not UTF-8 text; save it as UTF-8")
    if any(re.match(r"\s*(ncols|rows:|dsaa)\s", line.text, re.I) for line in head):
        raise WarpcertError("it is a raster of heights, not a cloud; export its cells as x, y and z")
    lines = [line for line in head if not _COMMENT.match(line.text)]
    separator = max(_SEPARATORS, key=lambda mark: sum(_is_row(_split(line.text, mark)) for line in lines[-16:]))
    lines = [line for line in lines if _is_row(_split(line.text, separator))]
    if not lines:
        problem = "no row has three plain numbers, such as -1234.5, without thousands separators"
        raise head[-1].error(f"is not a point: {problem}") if head else WarpcertError(problem)
    rows = [_split(line.text, separator) for line in lines]
    start = int(len(rows) > 1 and _is_pandas_header(lines[0], rows, separator))
    return separator, head[: head.index(lines[start])], rows[start:]


def _counts_from_zero(cells: list[str]) -> bool:
    numbers = list(filter(_NUMBER.fullmatch, cells))
    return len(numbers) >= 3 and numbers == [str(number) for number in range(len(numbers))]


def _is_pandas_header(line: _Line, rows: list[list[str]], separator: str | None) -> bool:
    """pandas heads unnamed columns 0, 1, 2, and never mixes 1 and 1.5 in a column."""
    are_whole = [{cell.lstrip("-").isdecimal() for cell in column} for column in zip(*rows[1:])]
    if not _counts_from_zero(rows[0]) or (rows[0][0] and {True, False} in are_whole):
        return False
    if not rows[0][0] or (rows[0][0] == "0" and separator == "," and {False} in are_whole):
        return True
    raise line.error("could be a header or a point; delete it or name the columns, or write the point's 0 as 0.0")


def _header(above: list[_Line], rows: list[list[str]], separator: str | None) -> list[str]:
    """The names in the last line that has coordinates' names; failing that, in the last that could be a header."""
    header: list[str] = []
    for line in reversed(above):
        text = re.sub(r"^[#/% ]*(\w+: )?", "", without_units(line.text))
        names = _split(text, next((mark for mark in _SEPARATORS if mark and text.count(mark) >= 2), None))
        if names_coordinates(names):
            return names
        if _counts_from_zero(names) and not _COMMENT.match(line.text):
            header = [*names[:-3], *XYZ] if names[-1] == "2" else names
        elif _COMMENT.match(line.text):
            if len(names) == len(rows[0]) and not _SENTENCE.search(text) and not _is_row(names):
                header = header or names
        elif not _COUNT.fullmatch(line.text):
            cells = [cell for cell in _split(line.text, separator) if cell]
            if _shape(cells) or _is_row(names):
                raise line.error("lacks a number for x, y or z, or has thousands separators; start a title with #")
            if len(cells) >= 3:
                header = header or names
    return header


def _names(header: list[str], rows: list[list[str]], separator: str | None) -> list[str]:
    """As much of the header as is known to stand above its columns."""
    if any(_lines_up(header, row, separator) for row in rows):
        return header
    # Later names may have spaces in them, as in CloudCompare's `//X Y Z Scalar field`.
    return header[:3] if len(header) > len(rows[0]) and {name.lower() for name in header[:3]} == set(XYZ) else []


def _named(header: list[str], names: list[str], row: list[str], columns: Columns, count: int) -> list[int]:
    """Where the user or the header says that x, y and z are."""
    if columns is not None:
        return chosen_columns(columns, names, len(row), count)[:3]
    if not names:
        raise WarpcertError(f"its header, {listed(header)}, does not line up with {listed(row)}; {HOW_TO_CHOOSE}")
    return named_columns(names)


def _lines_up(header: list[str], row: list[str], separator: str | None) -> bool:
    shape = _shape(row)
    if separator:
        return not any(header[len(row) :]) and not any(row[len(header) :])
    # Between spaces, a name of two words and a text of two words could cancel out and hide a shift.
    could_hide_shift = "tt" in shape and shape.count("n") > 3 and "date" not in map(str.lower, header)
    return len(header) == min(len(row), len(shape) + 1) and not could_hide_shift


def _decimal_mark(rows: list[list[str]], columns: list[int], separator: str | None) -> str:
    cells = [row[column] for row in rows for column in columns if column < len(row)]
    plain = "".join(cell for cell in cells if _NUMBER.fullmatch(cell) and not _COULD_BE_THOUSANDS.fullmatch(cell))
    if mark := re.search("[.,]", plain):
        return mark[0]
    # A point marks thousands only in a spreadsheet's export, and then the smaller numbers are whole.
    return "" if re.search("[1-9]", plain) and separator in (";", "\t") else "."


def _read_points(file: TextIO, skipped: int, layout: _Layout) -> np.ndarray:
    counts = []
    for line in _filled(islice(file, skipped)):
        if count := _COUNT.fullmatch(line.text):
            counts.append(int(count[1]))
        elif _COMMENT.match(line.text):
            _check_comment(line, layout)
    values, start = bytearray(), skipped + 1  # It grows in place, where joining arrays would double the memory.
    while texts := file.readlines(_BLOCK_BYTES):
        if (block := _plain_block(texts, layout)) is not None:
            values += block.tobytes()
        else:
            for line in _filled(texts, start):
                if counts and (count := _COUNT.fullmatch(line.text)):  # A PTS file may hold several scans.
                    counts.append(int(count[1]))
                elif _COMMENT.match(line.text):
                    _check_comment(line, layout)
                else:
                    values += np.array(_point(line, layout)).tobytes()
        start += len(texts)
    points = np.frombuffer(values).reshape(-1, len(layout.columns))
    check_claim(len(points))
    if counts and sum(counts) != len(points):
        raise WarpcertError(f"its count line says {sum(counts):,} points, but it has {len(points):,} rows")
    if len(points) > 4 and points[-1].all():
        total, tolerance = points[:-1].sum(0), 1e-6 * np.ptp(points[:_HEAD_LINES], 0).max()
        if any(np.abs(summary - points[-1]).max() < tolerance for summary in (total, total / (len(points) - 1))):
            raise WarpcertError("its last row is the sum or the mean of the others, not a point; delete it")
    return points


def _plain_block(texts: list[str], layout: _Layout) -> np.ndarray | None:
    """The points of lines that are all just like the first row, read at once."""
    if layout.decimal_mark != "." and "." in "".join(texts):
        return None
    if 0 not in layout.columns and any(_COMMENT.match(text) or _SUMMARY.match(text) for text in texts):
        return None
    if layout.decimal_mark == ",":
        texts = [text.replace(",", ".") for text in texts]
    row_type = [
        (str(column), "f8" if column in layout.columns or _NUMBER.fullmatch(cell) else "U1")
        for column, cell in enumerate(layout.first_row)
    ]
    try:
        rows = np.loadtxt(texts, row_type, comments=None, delimiter=layout.separator, quotechar='"', ndmin=1)
        points = np.stack([rows[str(column)] for column in layout.columns], 1)
    except ValueError:
        return None
    return points if len(points) == len(texts) - texts.count("\n") else None  # An unclosed quote swallows lines.


def _point(line: _Line, layout: _Layout) -> list[float]:
    cells = _split(line.text, layout.separator)
    coordinates = [cells[column] if column < len(cells) else "" for column in layout.columns]
    for axis, cell in zip_longest(XYZ, coordinates, fillvalue="a feature"):
        if not _NUMBER.fullmatch(cell):
            problem = f"has {cell!r} for {axis}; write numbers as -1234.5, without thousands separators or units"
            raise line.error(problem if cell else f"lacks a value for {axis}")
        if any(mark in cell and mark != layout.decimal_mark for mark in ".,"):
            raise line.error(f"has {cell}, which could be decimals or thousands; write all numbers as 1234 or 1.2340")
    # A cell too many or too few shifts the later ones. Only the text at a row's end may vary.
    could_be_shifted = layout.separator is None or len(cells) != len(layout.first_row)
    if could_be_shifted and _shape(cells) != _shape(layout.first_row):
        raise line.error(f"does not have the {len(layout.first_row)} values of the first row")
    if _SUMMARY.match(line.text):
        raise line.error("is a summary, not a point; delete it")
    return [float(cell.replace(",", ".")) for cell in coordinates]


def _check_comment(line: _Line, layout: _Layout) -> None:
    """A point's name may start with #, and so do a spreadsheet's errors."""
    cells = _split(line.text, layout.separator)
    values = [cell for column, cell in enumerate(cells) if column in layout.columns and _NUMBER_OR_ERROR.match(cell)]
    if len(cells) == len(layout.first_row) and len(values) >= 2:
        raise line.error("could be a comment, a point or a spreadsheet error; delete it or correct it")
