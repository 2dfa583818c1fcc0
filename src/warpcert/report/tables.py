"""A table, for the terminal, Markdown and LaTeX. Names from users' files are escaped for each."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from warpcert.progress import printable
from warpcert.report.latex import column_blocks, latex_table

#: In characters.
_WIDEST_CELL, _WIDEST_LINE, _WIDEST_IN_PRINT = 56, 120, 32


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    #: The (row, column) of each cell that is the best in its column.
    bold: Collection[tuple[int, int]] = ()
    #: How many of the first columns say what a row is. With any, a wide table is cut, and they are repeated.
    keys: int = 0

    @classmethod
    def of(cls, title: str, rows: Sequence[Mapping[str, str]], note: str = "") -> "Table":
        """From rows of cells by heading. A row may lack some."""
        header = list(dict.fromkeys(name for row in rows for name in row))
        return cls(title, header, [[row.get(name, "") for name in header] for row in rows], note)

    def _marked(self, rows: Sequence[Sequence[str]], bold: str) -> list[list[str]]:
        return [
            [bold.format(cell) if (row, column) in self.bold else cell for column, cell in enumerate(cells)]
            for row, cells in enumerate(rows)
        ]

    def __str__(self) -> str:
        rows = self._marked([[shortened(cell, _WIDEST_CELL) for cell in row] for row in self.rows], "*{}")
        lines = [list(map(one_line, self.header)), *rows]
        widths = [max(map(cell_len, column)) for column in zip(*lines)]
        body = []
        for block in column_blocks([width + 2 for width in widths], self.keys, _WIDEST_LINE if self.keys else math.inf):
            body += ["  ".join(_padded(line[own], widths[own], not own) for own in block).rstrip() for line in lines]
            body.append("")
        note = f"{'* marks the best. ' if self.bold else ''}{one_line(self.note)}"
        return "\n".join([one_line(self.title), "", *body, note]).rstrip()

    def markdown(self) -> str:
        def escaped(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", one_line(text))

        lines = [
            list(map(escaped, self.header)),
            [":--"] + ["--:"] * (len(self.header) - 1),
            *self._marked([list(map(escaped, row)) for row in self.rows], "**{}**"),
        ]
        return "\n".join(
            [escaped(self.title), "", *(f"| {' | '.join(line)} |" for line in lines), "", escaped(self.note), ""]
        )

    def latex(self, label: str = "tab:acr") -> str:
        """It needs no package, and fits a two-column page."""
        header, *rows = ([shortened(cell, _WIDEST_IN_PRINT) for cell in row] for row in [self.header, *self.rows])
        return latex_table(one_line(f"{self.title}. {self.note}"), label, header, rows, self.bold, self.keys or 1)


def _padded(cell: str, width: int, to_left: bool) -> str:
    """Some characters take two places."""
    space = " " * (width - cell_len(cell))
    return cell + space if to_left else space + cell


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def shortened(text: str, most: int) -> str:
    """Both ends stay, since a path's last part is what tells it from others."""
    text = one_line(text)
    return text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 + 1 - most :]}"
