"""A line of a text table: its cells, and the numbers in them."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from warpcert.errors import WarpcertError

#: In order of preference. None stands for any white space.
SEPARATORS = (";", "|", "\t", ",", None)
COMMENT_MARKS = ("#", "//", "%")
NUMBER = re.compile(r"[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan?|inf(inity)?)", re.IGNORECASE)

_BADLY_SPELLED_NUMBER = re.compile(r"[-+(\[{]*[.,]?\d.*")
_DATE_OR_TIME = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}\b.*|\d\d?:\d\d.*")
_COULD_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_TRAILING_COMMENT = re.compile(r"(?<=\d)\s+#.*")


class Line(NamedTuple):
    number: int
    text: str

    @property
    def is_comment(self) -> bool:
        return self.text.lstrip().startswith(COMMENT_MARKS)

    @property
    def point_count(self) -> int | None:
        """The number of points, on a line that holds nothing else."""
        digits = self.text.rstrip().rstrip(",;").strip(' "')
        return int(digits) if digits.isdecimal() else None

    def error(self, problem: str) -> WarpcertError:
        return WarpcertError(f"line {self.number}, {self.text.strip()[:60]!r}, {problem}")


def filled_lines(texts: Iterable[str], start: int = 1) -> Iterable[Line]:
    return (Line(number, text) for number, text in enumerate(texts, start) if text.strip(' \t\n,;|"\xa0\x1a'))


def split(text: str, separator: str | None) -> list[str]:
    text = text.replace("\N{MINUS SIGN}", "-")
    if "#" in text:
        text = _TRAILING_COMMENT.sub("", text)
    if '"' in text:
        text = " ".join(text.split()) if separator is None else text
        cells = next(csv.reader([text], delimiter=separator or " ", skipinitialspace=True), [])
    else:
        cells = text.split(separator)
    return [cell.strip() for cell in cells]


def count_numbers(cells: Iterable[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells)


def is_numeric(cell: str) -> bool:
    """Meant as a number, even if it cannot be read, like `1,200.5` or `3 m`."""
    return bool(NUMBER.fullmatch(cell) or (_BADLY_SPELLED_NUMBER.fullmatch(cell) and not _DATE_OR_TIME.fullmatch(cell)))


def find_separator(texts: Sequence[str]) -> str | None:
    """The one that leaves three numbers in most of the lines; failing that, three that are badly spelled."""

    def fit(separator: str | None) -> tuple[int, int]:
        rows = [split(text, separator) for text in texts]
        plain = sum(count_numbers(cells) >= 3 for cells in rows)
        return plain, 0 if plain else sum(sum(map(is_numeric, cells)) >= 3 for cells in rows)

    return max(SEPARATORS, key=fit)


def find_decimal_mark(rows: Iterable[Line], separator: str | None, columns: Sequence[int]) -> str:
    """The mark of the first coordinate that can be read in only one way."""
    doubtful, has_whole = None, False
    for row in rows:
        cells = split(row.text, separator)
        for cell in filter(NUMBER.fullmatch, (cells[column] for column in columns if column < len(cells))):
            if _COULD_BE_THOUSANDS.fullmatch(cell):
                doubtful = doubtful or (row, cell)
            elif "," in cell or "." in cell:
                return "," if "," in cell else "."
            else:
                has_whole = True
    if doubtful:
        row, cell = doubtful
        # A point marks thousands only in a spreadsheet's export, and then the smaller numbers are whole.
        if "," in cell or (has_whole and separator in (";", "\t")):
            raise row.error(f"has {cell}, which could be decimals or thousands; save it as 1234 or 1.2340")
    return "."


def to_float(number: str) -> float:
    """R writes a missing value as NA."""
    return math.nan if number.upper().endswith("NA") else float(number.replace(",", "."))
