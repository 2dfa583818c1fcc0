"""Matplotlib figures. They are made without pyplot, so they need no display and leave no global state."""

import io
import math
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
from warpcert.progress import printable
from warpcert.report.series import share_reaching
from warpcert.storage import MARK, Output

FIGURE = Output("a figure or table that warpcert made")
#: Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "-.", (0, (6, 1)), (0, (3, 1, 1, 1, 1, 1)))
#: A dollar sign in a user's name is text, not mathematics.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


class Curve(NamedTuple):
    label: str
    #: (objects, levels); the curve is their envelope.
    radii: np.ndarray
    look: dict[str, Any]


def look_of(position: int) -> dict[str, Any]:
    return {
        "color": PALETTE[position % len(PALETTE)],
        "linestyle": _DASHES[position // len(PALETTE) % len(_DASHES)],
        "linewidth": 1.8,
    }


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=2)


@mpl.rc_context(_STYLE)
def curves_figure(title: str, footer: str, axes_text: tuple[str, float, str], curves: Sequence[Curve]) -> Figure:
    """`axes_text` is the radius's label, what radii are multiplied by, and the share's label."""
    x_label, scale, y_label = axes_text
    # The legend goes under the axes, where it hides no curve. Sizes are in inches.
    below = 0.85 + 0.17 * math.ceil(sum(bool(curve.label) for curve in curves) / 2)
    height = below + 3.3
    figure = Figure(figsize=(6.4, height))
    axes = figure.add_axes((0.1, below / height, 0.87, 2.9 / height))
    top = max(float(curve.radii.max()) for curve in curves) or 1.0
    at = np.linspace(0, 1.03 * top, 310)
    lines = [axes.plot(at * scale, 100 * share_reaching(curve.radii, at).max(0), **curve.look)[0] for curve in curves]
    named = [(line, printable(curve.label)[:52]) for line, curve in zip(lines, curves) if curve.label]
    figure.legend(
        *zip(*named), fontsize=7.5, frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 0.2 / height)
    )
    axes.set(xlim=(0, at[-1] * scale), ylim=(0, 102), xlabel=printable(x_label), ylabel=y_label)
    axes.grid(alpha=0.25)
    figure.text(0.5, 0.98, _wrapped(title, 80), ha="center", va="top", fontsize=10)
    figure.text(0.5, 0.02, _wrapped(footer, 110), ha="center", fontsize=7.5, color="#444444")
    return figure


def curves_by_sigma(radii: np.ndarray, sigmas: Sequence[str], best: int) -> list[Curve]:
    """Each σ dashed, under their envelope. The first, the last and the best are named."""
    if len(sigmas) == 1:
        return [Curve(f"σ = {sigmas[0]}", radii, {"color": PALETTE[1], "linewidth": 1.6})]
    curves = [Curve(f"envelope of {len(sigmas)} σ", radii, {"color": "black", "linewidth": 2, "zorder": 3})]
    for level, sigma in enumerate(sigmas):
        label = f"σ = {sigma}" if level in (0, len(sigmas) - 1) else ""
        look: dict[str, Any] = {"color": mpl.colormaps["cividis"](0.85 * level / (len(sigmas) - 1)), "linewidth": 0.8}
        if level == best:
            label, look = f"σ = {sigma} (best single)", {"color": PALETTE[1], "linewidth": 1.6, "zorder": 4}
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


def rendered(figure: Figure, kind: str, dpi: int = 150) -> bytes:
    with io.BytesIO() as buffer, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=kind, dpi=dpi, metadata={"Creator": MARK})
        return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    kind = look_up("picture format", path.suffix[1:].lower(), {kind: kind for kind in ("png", "pdf", "svg")})
    FIGURE.write(path, rendered(figure, kind))
