"""Which tables and figures a report has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from warpcert.deformations import Deformation, known_deformation
from warpcert.report.attacks import Attacks
from warpcert.report.comparison import acr_table, comparable, paired_table, rivals
from warpcert.report.figures import Curve, clouds_figure, curves_by_sigma, curves_figure, look_of
from warpcert.report.series import Series
from warpcert.report.sweep import Sweep
from warpcert.report.tables import Table
from warpcert.report.verification import Verification
from warpcert.report.wording import amount, attack_conditions, conditions, file_name, interval_text
from warpcert.runs.reading import grouped

_WEAKEST = 4


@dataclass
class Picture:
    name: str
    draw: Callable[[], Figure]
    #: Dots by the thousand are kept as pixels.
    vector: bool = True


@dataclass
class Section:
    title: str
    tables: list[Table] = field(default_factory=list)
    figures: list[Picture] = field(default_factory=list)
    #: Shown only when opened.
    folded: bool = False


def sections(
    sweeps: Sequence[Sweep], verifications: Sequence[Verification], attacks: Sequence[Attacks], alphas: Sequence[float]
) -> list[Section]:
    groups = comparable(sweeps)
    found = [
        Section("Average certified radius", [*map(acr_table, groups), *map(paired_table, groups)]),
        _comparisons(sweeps, verifications),
        _attacks(attacks),
        _alpha_ablation(sweeps, alphas),
        _point_ablation(sweeps),
        Section("Exact verification", [series.table() for series in verifications]),
        *(_details(sweep, folded=len(sweeps) > 2) for sweep in sweeps),
        _every_object([*sweeps, *verifications, *attacks]),
    ]
    taken: set[str] = set()
    for picture in (picture for section in found for picture in section.figures):
        picture.name = file_name(picture.name, taken)
    return [section for section in found if section.tables or section.figures]


def _envelopes_figure(
    title: str, sweeps: Sequence[Sweep], labels: Sequence[str], exact: Sequence[Verification] = ()
) -> Figure:
    """Each sweep's envelope with its best single σ dotted, and exact curves of the unsmoothed networks."""
    curves = []
    for position, (sweep, label) in enumerate(zip(sweeps, labels)):
        single = f" (dotted: σ = {sweep.sigma_names[sweep.best_level]})" if len(sweep.sigmas) > 1 else ""
        curves.append(Curve(label + single, sweep.radii, look_of(position), sweep.envelope_at_ceiling))
        dotted = look_of(position) | {"linestyle": ":", "linewidth": 1}
        curves.append(Curve("", sweep.radii[:, [sweep.best_level]], dotted))
    for position, series in enumerate(exact, len(sweeps)):
        label = f"{series.label}, {series.settings.points} points, unsmoothed: exact"
        curves.append(Curve(label, series.radii, look_of(position) | {"linestyle": "--"}))
    several = len({sweep.settings.procedure.alpha for sweep in sweeps}) > 1
    footer = conditions(sweeps[0].settings, "α as in the legend" if several else None)
    return curves_figure(title, f"{footer}, {len(sweeps[0].objects):,} objects", sweeps[0].axes(), curves)


def _comparisons(sweeps: Sequence[Sweep], verifications: Sequence[Verification]) -> Section:
    section = Section("Models compared")
    for own in (own for group in comparable(sweeps) for own in rivals(group)):
        deformation, dataset = own[0].settings.deformation, own[0].settings.labels.dataset
        exact = _exact_curves(verifications, deformation, dataset)
        if len(sweeps) > 1 or exact:
            draw = partial(_envelopes_figure, f"{deformation} on {dataset}", own, _labels(own), exact)
            section.figures.append(Picture(f"envelopes-{dataset}-{deformation}", draw))
    return section


def _labels(sweeps: Sequence[Sweep]) -> list[str]:
    """With the points, where those differ."""
    if len({sweep.settings.points for sweep in sweeps}) == 1:
        return [sweep.label for sweep in sweeps]
    sizes = [f", {sweep.settings.points} points" for sweep in sweeps]
    return [sweep.label if size in sweep.label else sweep.label + size for sweep, size in zip(sweeps, sizes)]


def _attacks(attacks: Sequence[Attacks]) -> Section:
    section = Section("Attacks", [series.table() for series in attacks])
    for series in attacks:
        labels = series.settings.labels
        name = f"attacked-{labels.dataset}-{labels.model}-{series.settings.change}"
        section.figures.append(Picture(name, partial(_attacked_figure, series)))
    return section


def _attacked_figure(series: Attacks) -> Figure:
    """The truth lies between the two curves. Both are of the attacked objects and σ alone."""
    settings, sigmas = series.settings, series.sigma_names
    which = f", envelope of {len(sigmas)} σ" if sigmas[1:] else f", σ = {sigmas[0]}" if settings.sigmas else ""
    curves = [Curve(f"not changed by the attack{which}", series.radii, look_of(1) | {"linestyle": "--"})]
    if series.certified is not None:
        curves.append(Curve(f"{'certified' if settings.sigmas else 'proved'}{which}", series.certified, look_of(0)))
    return curves_figure(series.title, attack_conditions(settings), series.axes(), curves)


def _every_object(every: Sequence[Series[Any]]) -> Section:
    """The tables of unlabelled objects already name each one."""
    section, labelled = Section("Every object", folded=True), [series for series in every if series.labelled]
    for group in grouped(labelled, lambda series: (series.settings.labels.dataset, series.settings.deformation)):
        rows, header = dict[tuple[int, str, str], dict[int, str]](), list[str]()
        for series in group:
            for heading, cells in series.object_cells().items():
                for key, cell in zip(series.keys, cells):
                    rows.setdefault(key, {})[len(header)] = cell
                header.append(heading)
        lines = [
            [name, *(cells.get(column, "") for column in range(len(header))), label, str(index)]
            for (index, name, label), cells in sorted(rows.items())
        ]
        title = f"{group[0].subject} on {group[0].settings.labels.dataset}"
        note = "Certificates are at each model's best single σ; warpcert export writes them all."
        section.tables.append(Table(title, ["object", *header, "label", "index"], lines, note))
    return section


def _exact_curves(verifications: Sequence[Verification], deformation: str, dataset: str) -> list[Verification]:
    """Each model's widest. With more than one parameter, a box and a ball of one radius are different sets."""
    fitting = [
        series
        for series in verifications
        if (series.settings.deformation, series.settings.labels.dataset) == (deformation, dataset)
        and len(series.settings.ranges) == 1
        and sum(series.settings.ranges[0]) == 0
    ]
    by_model = grouped(fitting, lambda series: (series.settings.model_hash, series.settings.data_hash))
    return [max(same, key=lambda own: (bool(own.settings.tolerance), own.settings.ranges[0][1])) for same in by_model]


def _add_ablation(section: Section, name: str, title: str, variants: dict[str, Sweep]) -> None:
    rows = []
    for label, sweep in variants.items():
        settings = sweep.settings
        interval = interval_text(*sweep.acr_interval, settings.unit)
        rows.append([label, amount(sweep.acr, settings.unit), interval, conditions(settings)])
    section.tables.append(Table(title, ["", "ACR", "95% interval", "conditions"], rows))
    name = f"{name}-{settings.labels.dataset}-{settings.labels.model}-{settings.deformation}"
    section.figures.append(Picture(name, partial(_envelopes_figure, title, list(variants.values()), list(variants))))


def _alpha_ablation(sweeps: Sequence[Sweep], alphas: Sequence[float]) -> Section:
    section = Section("The effect of α")
    for sweep in sweeps:
        levels = sorted({*alphas, *sweep.settings.labels.alphas}, reverse=True)
        if levels:
            _add_ablation(section, "alpha", sweep.title, {f"α = {alpha:g}": sweep.at_alpha(alpha) for alpha in levels})
    return section


def _point_ablation(sweeps: Sequence[Sweep]) -> Section:
    def all_but_points(sweep: Sweep) -> object:
        return replace(sweep.settings, points=0, model_hash="", model_behaviour=(), data_hash="")

    section = Section("The effect of the number of points")
    for own in grouped((sweep for sweep in sweeps if not sweep.asked), all_but_points):
        by_size = {f"{sweep.settings.points} points": sweep for sweep in sorted(own, key=lambda s: s.settings.points)}
        if len(by_size) > 1:
            settings = own[0].settings
            title = f"{settings.deformation}: {settings.labels.model} on {settings.labels.dataset}"
            _add_ablation(section, "points", title, by_size)
    return section


def _details(sweep: Sweep, folded: bool) -> Section:
    section, settings = Section(sweep.title, [sweep.table()], folded=folded), sweep.settings
    name = f"{settings.labels.dataset}-{settings.labels.model}-{settings.points}-{settings.deformation}"
    if not sweep.asked:
        section.figures.append(Picture(f"curves-{name}", sweep.plot))
        for edit in ("added", "deleted") if settings.whole_scan else ():
            section.figures.append(Picture(f"{edit}-{name}", partial(_edits_figure, sweep, edit)))
    if sweep.labelled:
        section.tables.append(_per_class(sweep))
    if sweep.objects[0].blob and sweep.radii.any():
        section.figures.append(Picture(f"weakest-{name}", partial(weakest_figure, sweep), vector=False))
    return section


def _edits_figure(sweep: Sweep, edit: str) -> Figure:
    # A scan that is certified with none to spare still counts at zero.
    counts = np.where(sweep.radii > 0, sweep.most_edits[edit] + 1e-9, 0)
    curves = curves_by_sigma(counts, sweep.sigma_names, int(counts.mean(0).argmax()))
    axes = f"points {edit}, with no deformation", 1.0, sweep.axes()[2]
    return curves_figure(sweep.title, conditions(sweep.settings), axes, curves)


def _per_class(sweep: Sweep) -> Table:
    radii = sweep.radii[:, sweep.best_level]
    by_class = {int(label): radii[sweep.labels == label] for label in np.unique(sweep.labels)}
    rows = [
        [sweep.class_name(label), str(len(own)), f"{(own > 0).mean():.0%}", amount(own.mean(), sweep.settings.unit)]
        for label, own in sorted(by_class.items(), key=lambda item: item[1].mean())
    ]
    title = f"By class at σ = {sweep.sigma_names[sweep.best_level]}, weakest first"
    return Table(title, ["class", "objects", "certified", "mean radius"], rows)


def weakest_figure(sweep: Sweep) -> Figure:
    """The certified objects with the smallest radii, clean and deformed by that much in one direction."""
    settings, radii = sweep.settings, sweep.radii[:, sweep.best_level]
    deformation, clean, deformed = known_deformation(settings.deformation), [], []
    for position in [position for position in np.argsort(radii, kind="stable") if radii[position] > 0][:_WEAKEST]:
        stored = sweep.objects[position]
        clean.append((stored.name, stored.points))
        if deformation:
            moved = deformation(stored.points, radii[position] * _direction(deformation, stored.points))
            deformed.append((f"certified to {amount(radii[position], settings.unit, proved=True)}", moved.numpy()))
    title = f"Smallest radii for {settings.deformation}, {sweep.label}, σ = {sweep.sigma_names[sweep.best_level]}"
    return clouds_figure(title, conditions(settings), [clean, deformed] if deformed else [clean])


def _direction(deformation: Deformation, points: np.ndarray) -> np.ndarray:
    """Parameters of length 1: random ones for each point, or else the one parameter that moves the points most."""
    size = deformation.size(len(points))
    if deformation.per_point:
        direction = np.random.default_rng(0).normal(size=size)
        return direction / np.linalg.norm(direction)
    moved = deformation(points, 0.01 * np.eye(size)).numpy() - points
    return np.eye(size)[np.square(moved).sum((1, 2)).argmax()]
