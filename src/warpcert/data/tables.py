"""Text tables of points, as people and their tools save them."""

import csv
import re
from pathlib import Path

import numpy as np

from warpcert.errors import WarpcertError

_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_AXIS_NAME = re.compile(
    r"\W*(?:(?:pos|position|points?|coord|coordinate|location)[ _.:]?)?([a-z]+|[012])(?:[ _(\[].*)?"
)
_AXES = ({"x", "easting", "east", "0"}, {"y", "northing", "north", "1"}, {"z", "elevation", "height", "altitude", "2"})
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|VALUE!|REF!|NUM!|NAME\?|NULL!)")
_COMMENTS = ("#", "//", "%")


def read_table(path: Path) -> np.ndarray:
    text = path.read_text(encoding="utf-8-sig", errors="replace").replace("\N{MINUS SIGN}", "-")
    if "\0" in text:
        raise WarpcertError("it is not UTF-8 text; save it as UTF-8")
    if cell := _SPREADSHEET_ERROR.search(text):  # It would pass for a comment.
        raise WarpcertError(f"line {text.count(chr(10), 0, cell.start()) + 1} has the spreadsheet error {cell[0]}")
    lines = text.splitlines()
    start = next((number for number, line in enumerate(lines) if _is_data(line)), None)
    if start is None:
        raise WarpcertError("no row has three numbers")
    separator = _separator(lines[start])
    preamble = [line for line in lines[:start] if _is_filled(line)]
    body = [line.partition("#")[0] for line in lines[start:] if _is_filled(line) and not _is_comment(line)]
    counts = [int(count) for line in preamble[-2:] if (count := line.strip(' \t,;"')).isdecimal()]
    if counts:  # A PTS file may hold several scans, each under its own count.
        counts += [int(line) for line in body if line.strip().isdecimal()]
        body = [line for line in body if not line.strip().isdecimal()]
        if sum(counts) != len(body):
            raise WarpcertError(f"its count line says {sum(counts):,} points, but it has {len(body):,} rows")
    elif preamble and not _is_comment(preamble[-1]) and _is_broken_row(preamble[-1], separator):
        raise WarpcertError(f"the row {preamble[-1][:60]!r} has fewer than three numbers")
    # pandas heads unnamed columns 0, 1, 2.
    if [field for field in _fields(body[0], separator) if field][:3] == ["0", "1", "2"] and "." in "".join(body[1:3]):
        preamble.append(body.pop(0))
    return _parse(body, separator, _columns(preamble, body, separator))


def _is_filled(line: str) -> bool:
    return bool(line.strip(' \t,;|"\xa0\x1a'))


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(_COMMENTS)


def _separator(line: str) -> str | None:
    """None stands for any white space. A comma separates unless it is inside spaced-out numbers."""
    line = line.partition("#")[0]
    if mark := next((mark for mark in ";|" if mark in line), None):
        return mark
    if line.strip().count("\t") >= 2 and all(
        " " not in cell.strip() or not _NUMBER.match(cell.strip()) for cell in line.split("\t")
    ):
        return "\t"
    return None if "," not in line or sum(bool(_NUMBER.fullmatch(word)) for word in line.split()) >= 3 else ","


def _fields(line: str, separator: str | None) -> list[str]:
    cells = line.split() if separator is None else next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip().strip('"') for cell in cells]


def _is_data(line: str) -> bool:
    if _is_comment(line):
        return False
    numeric = [bool(_NUMBER.fullmatch(field)) for field in _fields(line.partition("#")[0], _separator(line)) if field]
    return sum(numeric) >= 3 and (_separator(line) is not None or sum(numeric) >= len(numeric) - 1 or all(numeric[:3]))


def _is_broken_row(line: str, separator: str | None) -> bool:
    """Mostly numbers, so not a title or a header."""
    fields = [field for field in _fields(line, separator) if field]
    return 2 * sum(bool(_NUMBER.fullmatch(field)) for field in fields) > len(fields)


def _columns(preamble: list[str], body: list[str], separator: str | None) -> list[int]:
    """The columns that a header calls x, y and z; failing that, the first three numeric ones after any row numbers."""
    first = _fields(body[0], separator)
    numeric = [column for column, field in enumerate(first) if _NUMBER.fullmatch(field)]
    leading = [_fields(line, separator)[numeric[0] :][:1] for line in body[:50]]
    if len(numeric) > 3 and len(body) > 3 and (start := first[numeric[0]]).isdecimal():
        numeric = numeric[leading == [[str(int(start) + row)] for row in range(len(leading))] :]
    for header in reversed(preamble[-3:]):
        header = re.sub(r"\s*[(\[].*?[)\]]", "", header.lower().lstrip("#/% "))
        names = [match and match[1] for match in map(_AXIS_NAME.fullmatch, _fields(header, separator))]
        named = [[column for column, name in enumerate(names) if name in axis] for axis in _AXES]
        if all(named):
            # R leaves its row names out of the header, and "columns: x y z" has a word too many.
            surplus = len(names) - len(first)
            offset = -surplus if (surplus > 0 and names[-1]) or (surplus == -1 and numeric[0] == 1) else 0
            chosen = [min(columns, key=lambda column: len(names[column] or "")) + offset for columns in named]
            if min(chosen) < 0:
                raise WarpcertError(f"its header has more columns than its rows: {header[:60]!r}")
            return chosen
        if sum(map(bool, named)) == 2 and len(names) == len(first):
            raise WarpcertError(f"its header names only two of x, y and z: {header[:60]!r}")
    return numeric[:3]


def _parse(body: list[str], separator: str | None, columns: list[int]) -> np.ndarray:
    # A value missing from a spaced-out row would silently shift the later ones.
    if separator is None:
        width = len(body[0].split())
        if ragged := next((line for line in body if len(line.split()) != width), None):
            raise WarpcertError(f"the row {ragged[:60]!r} does not have the {width} values of the first row")
    rows = body
    if separator != ",":
        rows = [line.replace(",", ".") for line in body]
    elif '"' in body[0]:
        separator, rows = ";", [";".join(_fields(line, ",")).replace(",", ".") for line in body]
    try:
        return np.loadtxt(rows, delimiter=separator, usecols=columns, quotechar='"', comments=None, ndmin=2)
    except ValueError as error:
        for line in body:
            fields = _fields(line, _separator(body[0]))
            if not all(column < len(fields) and _NUMBER.fullmatch(fields[column]) for column in columns):
                raise WarpcertError(f"the row {line[:60]!r} does not have a number for each of x, y and z") from error
        raise
