"""A table, for the terminal, Markdown and LaTeX. Names from users' files are escaped for each."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\n": " ",
    "\r": " ",
    "σ": r"$\sigma$",
    "α": r"$\alpha$",
    "°": r"$^\circ$",
    "ℓ": r"$\ell$",
    "±": r"$\pm$",
    "–": "--",
}


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines)]
        body = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in lines]
        return "\n".join([self.title, "", *body, "", self.note]).rstrip()

    def markdown(self) -> str:
        def escaped(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))

        lines = [
            map(escaped, self.header),
            [":--"] + ["--:"] * (len(self.header) - 1),
            *(map(escaped, row) for row in self.rows),
        ]
        return "\n".join(
            [escaped(self.title), "", *(f"| {' | '.join(line)} |" for line in lines), "", escaped(self.note), ""]
        )

    def latex(self) -> str:
        def escaped(text: str) -> str:
            return "".join(_LATEX.get(character, character) for character in text)

        header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in [self.header, *self.rows])
        caption, columns = escaped(f"{self.title}. {self.note}"), "l" + "r" * (len(self.header) - 1)
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{columns}}}"]
        return "\n".join(
            [*opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table}", ""]
        )
