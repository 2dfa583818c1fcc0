"""A table in plain LaTeX that fits a two-column page. TeX is not at hand, so widths are estimated from above."""

import re
import unicodedata
from collections.abc import Collection, Sequence

#: In points: the narrowest column and page among the usual two-column styles, and the space around a cell.
_COLUMN, _PAGE, _PADDING = 225.0, 465.0, 6.0
_WIDEST_HEADING = 12
#: Of the characters that are much wider or narrower than a digit or a capital, in points.
_WIDTHS = {"MW@…": 9.5, "m%&w+=<>#≈": 7.1, "fijlrt .,:;()-": 3.4}
_ESCAPES = {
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
    "σ": r"$\sigma$",
    "α": r"$\alpha$",
    "°": r"$^\circ$",
    "ℓ": r"$\ell$",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "§": r"$^\S$",
    "≈": r"$^\approx$",
    "–": "--",
    "…": r"\dots{}",
}
#: Accents that LaTeX's default fonts can put on a letter.
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u0327\u030c\u030a", "`'^~\"cvr"))


def escaped(text: str) -> str:
    return "".join(_ESCAPES.get(character) or _letter(character) for character in text)


def _letter(character: str) -> str:
    """pdfLaTeX stops at a character that it does not know."""
    base, *accents = list(unicodedata.normalize("NFD", character))
    if not base.isascii():
        return "?"
    return f"\\{_ACCENTS[accents[0]]}{{{base}}}" if accents and accents[0] in _ACCENTS else base


def _width(text: str) -> float:
    """In Computer Modern at 8 points, which is wider than Times."""
    return sum(
        next((width for some, width in _WIDTHS.items() if own in some), 7.1 if own.isupper() else 4.9) for own in text
    )


def _lines(heading: str) -> list[str]:
    lines = [""]
    for word in re.findall(r"[^ +-]*[ +-]?", heading):
        if lines[-1] and len(lines[-1] + word.rstrip()) > _WIDEST_HEADING:
            lines.append("")
        lines[-1] += word
    return [line.strip() for line in lines if line]


def column_blocks(widths: Sequence[float], keys: int, most: float) -> list[list[int]]:
    """The columns in blocks no wider than `most`, each of which repeats the first `keys`."""
    blocks = [list(range(keys))]
    for column in range(keys, len(widths)):
        if blocks[-1][keys:] and sum(widths[own] for own in [*blocks[-1], column]) > most:
            blocks.append(list(range(keys)))
        blocks[-1].append(column)
    return blocks


def latex_table(
    caption: str,
    label: str,
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    bold: Collection[tuple[int, int]],
    keys: int,
) -> str:
    """One column wide if it can be, else both; and past that, in blocks."""
    headings = list(map(_lines, header))
    widths = [
        _PADDING + max(map(_width, [*lines, *(row[column] for row in rows)])) for column, lines in enumerate(headings)
    ]
    blocks = column_blocks(widths, keys, _PAGE)
    cells = [
        [rf"\shortstack[r]{{{_stacked(lines)}}}" if lines[1:] else escaped("".join(lines)) for lines in headings],
        *(
            [
                rf"\textbf{{{escaped(cell)}}}" if (row, column) in bold else escaped(cell)
                for column, cell in enumerate(own)
            ]
            for row, own in enumerate(rows)
        ),
    ]
    kind = "table" if sum(widths) <= _COLUMN else "table*"
    opening = [rf"\begin{{{kind}}}", r"\centering", rf"\caption{{{escaped(caption)}}}", rf"\label{{{label}}}"]
    style = r"\footnotesize\setlength{\tabcolsep}{3pt}\renewcommand{\arraystretch}{1.2}\medskip"
    body = "\n\\par\\medskip\n".join(_tabular([[row[column] for column in block] for row in cells]) for block in blocks)
    return "\n".join([*opening, style, body, rf"\end{{{kind}}}", ""])


def _stacked(lines: Sequence[str]) -> str:
    return r"\\".join(rf"\vphantom{{lg}}{escaped(line)}" for line in lines)


def _tabular(cells: Sequence[Sequence[str]]) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    opening = rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}"
    return "\n".join([opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"])
