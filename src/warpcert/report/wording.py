"""Radii, guarantees and tables in words. Names from users' files are escaped for each format here."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

_NORMS = {"abs": "", "l1": " (ℓ1 norm)", "l2": " (ℓ2 norm)", "angle": " (about any axis)"}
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


def scale_of(settings: dict[str, Any]) -> float:
    """Angles are shown in degrees."""
    return 180 / math.pi if settings["unit"] == "rad" else 1.0


def amount(value: float, settings: dict[str, Any], proved: bool = False) -> str:
    """Three digits, with a degree sign for angles. What is `proved` is rounded down, never up."""
    shown = value * scale_of(settings)
    if proved and shown > 0:
        step = 10.0 ** (math.floor(math.log10(shown)) - 2)
        shown = math.floor(shown / step + 1e-9) * step
    return f"{float(f'{shown:.3g}'):g}" + "°" * (settings["unit"] == "rad")


def sigma_text(sigma: Sequence[float]) -> str:
    return "+".join(f"{part:.3g}" for part in sigma)


def axis_label(settings: dict[str, Any]) -> str:
    unit = {"rad": ", degrees", "length": ", object radii"}.get(settings["unit"], "")
    per_height = " per unit height" if settings["deformation"] == "twisting" else ""
    return f"{settings['deformation']} radius{unit}{per_height}{_NORMS.get(settings.get('norm', ''), '')}"


def conditions(settings: dict[str, Any]) -> str:
    """What every figure and table carries."""
    if settings["kind"] == "verify":
        return "exact proof for the unsmoothed network"
    samples = f"{settings['selection_samples']:,} + {settings['samples']:,} samples"
    if settings["stopping_rule"] == "sequential":
        samples = f"up to {settings['samples']:,} samples"
    paper = ", paper's protocol" if settings["protocol"] == "paper" else ""
    return f"{settings['guarantee']} guarantee{paper}, α = {settings['alpha']:.3g}, {samples}"


def guarantee_sentence(settings: dict[str, Any]) -> str:
    deformation = settings["deformation"]
    if settings["kind"] == "verify":
        return f"Exact: a proved object keeps the network's own class for every {deformation} in the range."
    within = f"within its radius{_NORMS[settings['norm']]}"
    if settings["asked_radius"]:
        within = "within the range asked for"
    risk = f"each certificate is wrong with probability at most {settings['alpha']:.3g}"
    if settings["guarantee"] == "input":
        return (
            f"Input guarantee: deform a certified object by any {deformation} {within} "
            f"and the smoothed classifier gives the same class; {risk}."
        )
    return (
        f"Parameter guarantee: the class holds when the noise's own {deformation} parameters are shifted {within}, "
        f"which does not prove that it holds for a deformed input; {risk}."
    )


def file_name(text: str, taken: set[str]) -> str:
    """Safe on any file system, and not yet in `taken`."""
    stem = re.sub(r"[^a-z0-9+.]+", "-", text.lower()).strip("-.")[:120] or "result"
    name = next(
        name for number in range(len(taken) + 1) if (name := stem + f"-{number + 1}" * bool(number)) not in taken
    )
    taken.add(name)
    return name


def spreadsheet_safe(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )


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
