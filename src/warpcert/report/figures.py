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
from warpcert.progress import printable
from warpcert.report.series import share_reaching
from warpcert.report.sweep import Sweep
from warpcert.report.verification import Verification
from warpcert.report.wording import axis_label, conditions, scale_of, sigma_text
from warpcert.storage import write_atomically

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


def _look(position: int) -> dict[str, Any]:
    return {
        "color": PALETTE[position % len(PALETTE)],
        "linestyle": _DASHES[position // len(PALETTE) % len(_DASHES)],
        "linewidth": 1.8,
    }


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=2)


@mpl.rc_context(_STYLE)
def curves_figure(title: str, footer: str, series: Sweep, curves: Sequence[Curve]) -> Figure:
    # The legend goes under the axes, where it hides no curve. Sizes are in inches.
    below = 0.85 + 0.17 * -(-sum(bool(curve.label) for curve in curves) // 2)
    figure = Figure(figsize=(6.4, height := below + 3.3))
    axes = figure.add_axes((0.1, below / height, 0.87, 2.9 / height))
    top = max(float(curve.radii.max()) for curve in curves) or 1.0
    at, scale = np.linspace(0, 1.03 * top, 310), scale_of(series.settings)
    lines = [axes.plot(at * scale, 100 * share_reaching(curve.radii, at).max(0), **curve.look)[0] for curve in curves]
    named = [(line, printable(curve.label)[:52]) for line, curve in zip(lines, curves) if curve.label]
    figure.legend(
        *zip(*named), fontsize=7.5, frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 0.2 / height)
    )
    axes.set(xlim=(0, at[-1] * scale), ylim=(0, 102), xlabel=printable(axis_label(series.settings)))
    axes.set_ylabel("certified accuracy, %" if series.labelled else "objects certified, %")
    axes.grid(alpha=0.25)
    figure.text(0.5, 0.98, _wrapped(title, 80), ha="center", va="top", fontsize=10)
    figure.text(0.5, 0.02, _wrapped(footer, 110), ha="center", fontsize=7.5, color="#444444")
    return figure


def sweep_figure(sweep: Sweep) -> Figure:
    """Each σ dashed, under their envelope."""
    count, curves = len(sweep.sigmas), []
    for level, sigma in enumerate(sweep.sigmas):
        best = level == sweep.best_level
        colour = PALETTE[1] if best else mpl.colormaps["cividis"](0.85 * level / max(1, count - 1))
        label = (
            f"σ = {sigma_text(sigma)}" + " (best single)" * (best and count > 1)
            if best or level in (0, count - 1)
            else ""
        )
        look = {
            "color": colour,
            "linestyle": "--" if count > 1 else "-",
            "linewidth": 1.6 if best else 0.8,
            "zorder": 2 + 2 * best,
        }
        curves.append(Curve(label, sweep.radii[:, [level]], look))
    envelope = [Curve(f"envelope of {count} σ", sweep.radii, {"color": "black", "linewidth": 2, "zorder": 3})] * (
        count > 1
    )
    return curves_figure(sweep.title, conditions(sweep.settings), sweep, envelope + curves)


def envelopes_figure(
    title: str, sweeps: Sequence[Sweep], labels: Sequence[str], exact: Sequence[Verification] = ()
) -> Figure:
    """Each sweep's envelope with its best single σ dotted, and exact curves of the unsmoothed networks."""
    curves = []
    for position, (sweep, label) in enumerate(zip(sweeps, labels)):
        single = f" (dotted: σ = {sigma_text(sweep.best_sigma)})" if len(sweep.sigmas) > 1 else ""
        curves.append(Curve(label + single, sweep.radii, _look(position)))
        curves.append(
            Curve("", sweep.radii[:, [sweep.best_level]], _look(position) | {"linestyle": ":", "linewidth": 1})
        )
    for position, series in enumerate(exact, len(sweeps)):
        label = f"{series.label}, {series.settings['points']} points, unsmoothed: exact"
        curves.append(Curve(label, series.radii, _look(position) | {"linestyle": "--"}))
    several = len({sweep.settings["alpha"] for sweep in sweeps}) > 1
    footer = conditions(sweeps[0].settings)
    footer = footer.replace(f"α = {sweeps[0].settings['alpha']:.3g}", "α as in the legend") if several else footer
    return curves_figure(title, f"{footer}, {len(sweeps[0].objects):,} objects", sweeps[0], curves)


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
        figure.savefig(buffer, format=kind, dpi=dpi)
        return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    kind = look_up("picture format", path.suffix[1:].lower(), {kind: kind for kind in ("png", "pdf", "svg")})
    with write_atomically(path) as file:
        file.write(rendered(figure, kind))
