"""Matplotlib figures. They are made without pyplot, so they need no display and leave no global state."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from warpcert.errors import look_up
from warpcert.report.series import share_reaching
from warpcert.report.tables import one_line, shortened
from warpcert.storage import MARK, Output

FIGURE = Output("a figure or table that warpcert made")
#: Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
#: In inches: a column of a two-column page, so that a figure is printed at its own size; and a line of small text.
_WIDTH, _LINE = 3.3, 0.125
_SMALL = 7
_DASHES = ("-", "-.", (0, (6, 1)), (0, (3, 1, 1, 1, 1, 1)))
#: A dollar sign in a user's name is text, not mathematics.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


class Curve(NamedTuple):
    label: str
    #: (objects, levels); the curve is their envelope.
    radii: np.ndarray
    look: dict[str, Any]
    #: It ends at the ceiling that σ and the samples set.
    at_ceiling: bool = False


def look_of(position: int) -> dict[str, Any]:
    return {
        "color": PALETTE[position % len(PALETTE)],
        "linestyle": _DASHES[position // len(PALETTE) % len(_DASHES)],
        "linewidth": 1.4,
    }


def _wrapped(text: str, width: int, lines: int = 2) -> str:
    return textwrap.fill(one_line(text), width, max_lines=lines, placeholder="…")


def _by_phrases(text: str, width: int) -> str:
    """Lines break after commas."""
    joined = ", ".join(phrase.replace(" ", "\0") for phrase in one_line(text).split(", "))
    return textwrap.fill(joined, width, break_on_hyphens=False).replace("\0", " ")


def _height(*texts: str) -> float:
    return _LINE * sum(text.count("\n") + 1 for text in texts)


@mpl.rc_context(_STYLE)
def curves_figure(title: str, footer: str, axes_text: tuple[str, float, str], curves: Sequence[Curve]) -> Figure:
    """`axes_text` is the radius's label, what radii are multiplied by, and the share's label."""
    x_label, scale, y_label = _wrapped(axes_text[0], 44), *axes_text[1:]
    if any(curve.at_ceiling for curve in curves):
        footer += ", ▸ ends at the ceiling set by σ and the samples"
    title, footer = _wrapped(title, 50, 3), _by_phrases(footer, 58)
    labels = [_wrapped(shortened(curve.label, 90), 48) for curve in curves if curve.label]
    columns = 2 if max(map(len, labels)) <= 22 else 1
    # The legend goes under the axes, where it hides no curve.
    under_legend = 0.08 + _height(footer)
    below = under_legend + _height(*labels[::columns]) + 0.42 + _height(x_label)
    height = below + 1.75 + 0.14 + 1.1 * _height(title)
    figure = Figure(figsize=(_WIDTH, height))
    axes = figure.add_axes((0.155, below / height, 0.81, 1.75 / height))
    top = max(float(curve.radii.max(where=np.isfinite(curve.radii), initial=0)) for curve in curves) or 1.0
    at = np.linspace(0, 1.04 * top, 310)
    lines = [axes.plot(at * scale, 100 * share_reaching(curve.radii, at).max(0), **curve.look)[0] for curve in curves]
    for curve in (curve for curve in curves if curve.at_ceiling):
        end = curve.radii.max(keepdims=True)[0]
        axes.plot(
            end * scale, 100 * share_reaching(curve.radii, end).max(0), ">", color=curve.look["color"], ms=4, zorder=5
        )
    named = [line for line, curve in zip(lines, curves) if curve.label]
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, under_legend / height), "borderaxespad": 0}
    figure.legend(named, labels, fontsize=_SMALL, frameon=False, ncols=columns, labelspacing=0.25, **place)
    axes.set(xlim=(0, at[-1] * scale), ylim=(0, 103), xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    figure.text(0.5, 1 - 0.04 / height, title, ha="center", va="top")
    figure.text(0.5, 0.04 / height, footer, ha="center", va="bottom", fontsize=_SMALL, color="#444444")
    return figure


def curves_by_sigma(radii: np.ndarray, sigmas: Sequence[str], best: int, at_ceiling: bool = False) -> list[Curve]:
    """Each σ dashed, under their envelope. The first, the last and the best are named."""
    if len(sigmas) == 1:
        return [Curve(f"σ = {sigmas[0]}", radii, {"color": PALETTE[1], "linewidth": 1.4}, at_ceiling)]
    curves = [
        Curve(f"envelope of {len(sigmas)} σ", radii, {"color": "black", "linewidth": 1.6, "zorder": 3}, at_ceiling)
    ]
    for level, sigma in enumerate(sigmas):
        label = f"σ = {sigma}" if level in (0, len(sigmas) - 1) else ""
        look: dict[str, Any] = {"color": mpl.colormaps["cividis"](0.85 * level / (len(sigmas) - 1)), "linewidth": 0.7}
        if level == best:
            label, look = f"σ = {sigma} (best single)", {"color": PALETTE[1], "linewidth": 1.3, "zorder": 4}
        curves.append(Curve(label, radii[:, [level]], look | {"linestyle": "--"}))
    return curves


def _draw_cloud(axes: Axes, points: np.ndarray, centre: tuple[float, float]) -> None:
    """Seen from a little above, z up, coloured by height."""
    x, y, z = points.T
    across, depth = 0.82 * x - 0.57 * y, 0.57 * x + 0.82 * y
    order, dot = np.argsort(-depth), float(np.clip(2500 / len(points), 1.5, 12))
    left, up = centre[0] + across[order], centre[1] + (0.94 * z + 0.34 * depth)[order]
    axes.scatter(left, up, dot, z[order], cmap="viridis", linewidths=0, rasterized=True)


@mpl.rc_context(_STYLE)
def clouds_figure(title: str, footer: str, rows: Sequence[Sequence[tuple[str, np.ndarray]]]) -> Figure:
    width, height = max(6.4, 1.6 * len(rows[0])), 1.85 * len(rows) + 0.75
    figure = Figure(figsize=(width, height))
    # One axes in inches for all the clouds, since making an axes costs more than drawing on it.
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, height))
    axes.set_axis_off()
    for column, clouds in enumerate(zip(*rows)):
        size = max(float(np.linalg.norm(points, axis=1).max()) for _, points in clouds) / 0.75
        for row, (caption, points) in enumerate(clouds):
            x, y = width * (column + 0.5) / len(rows[0]), height - 1.5 - 1.85 * row
            _draw_cloud(axes, points / size, (x, y))
            axes.text(x, y + 0.78, _wrapped(caption, 26), ha="center", va="bottom", fontsize=8)
    figure.text(0.5, 1 - 0.08 / height, _wrapped(title, 80), ha="center", va="top", fontsize=10)
    figure.text(0.5, 0.06 / height, _wrapped(footer, 110), ha="center", fontsize=7.5, color="#444444")
    return figure


@mpl.rc_context({"pdf.fonttype": 42})  # Publishers refuse Matplotlib's usual Type 3 fonts.
def rendered(figure: Figure, kind: str) -> bytes:
    dpi = 300 if figure.get_figwidth() <= _WIDTH else 150
    with io.BytesIO() as buffer, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=kind, dpi=dpi, metadata={"Creator": MARK})
        return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    kind = look_up("picture format", path.suffix[1:].lower(), {kind: kind for kind in ("png", "pdf", "svg")})
    FIGURE.write(path, rendered(figure, kind))
