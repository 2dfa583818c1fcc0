"""The report: which tables and figures it has, as one offline page and as files for papers."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure

from warpcert import __version__
from warpcert.errors import WarpcertError
from warpcert.progress import Progress
from warpcert.report.figures import clouds_figure, envelopes_figure, rendered, sweep_figure
from warpcert.report.records import known_deformation
from warpcert.report.results import Results, grouped, identity, setting_of
from warpcert.report.sweep import Sweep
from warpcert.report.wording import Table, amount, conditions, file_name, sigma_text
from warpcert.storage import write_atomically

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


def sections(results: Results, alphas: Sequence[float] = ()) -> list[Section]:
    found = [
        Section("Average certified radius", results.acr_tables()),
        _comparisons(results),
        _alpha_ablation(results, alphas),
        _point_ablation(results),
        Section("Exact verification", [series.table() for series in results.verifications]),
        *(_details(sweep, folded=len(results.sweeps) > 2) for sweep in results.sweeps),
    ]
    taken: set[str] = set()
    for picture in (picture for section in found for picture in section.figures):
        picture.name = file_name(picture.name, taken)
    return [section for section in found if section.tables or section.figures]


def _comparisons(results: Results) -> Section:
    section = Section("Models compared")
    for sweeps in results.comparable():
        for rivals in grouped(sweeps, lambda sweep: setting_of(sweep, "deformation", "guarantee")):
            deformation, dataset = place = setting_of(rivals[0], "deformation", "dataset")
            # With more parameters, a box and a ball of one radius are different sets.
            exact = [
                max(same, key=lambda series: (bool(series.settings["tolerance"]), series.settings["ranges"][0][1]))
                for same in grouped(
                    results.verifications, lambda series: setting_of(series, "model_hash", "data_hash", "deformation")
                )
                if setting_of(same[0], "deformation", "dataset") == place and len(same[0].settings["ranges"]) == 1
            ]
            exact = [series for series in exact if sum(series.settings["ranges"][0]) == 0]
            if len(results.sweeps) > 1 or exact:
                draw = partial(
                    envelopes_figure, f"{deformation} on {dataset}", rivals, [sweep.label for sweep in rivals], exact
                )
                section.figures.append(Picture(f"envelopes-{dataset}-{deformation}", draw))
    return section


def _ablation(section: Section, name: str, title: str, variants: Sequence[Sweep], labels: Sequence[str]) -> None:
    settings = variants[0].settings
    rows = [
        [
            label,
            amount(sweep.acr, settings),
            " – ".join(amount(end, settings) for end in sweep.acr_interval),
            conditions(sweep.settings),
        ]
        for label, sweep in zip(labels, variants)
    ]
    section.tables.append(Table(title, ["", "ACR", "95% interval", "conditions"], rows))
    name = "-".join([name, *setting_of(variants[0], "dataset", "model", "deformation")])
    section.figures.append(Picture(name, partial(envelopes_figure, title, variants, labels)))


def _alpha_ablation(results: Results, alphas: Sequence[float]) -> Section:
    section = Section("The effect of α")
    for sweep in results.sweeps:
        if levels := sorted({*alphas, *sweep.settings.get("alphas", [])}, reverse=True):
            _ablation(
                section,
                "alpha",
                sweep.title,
                [sweep.at_alpha(alpha) for alpha in levels],
                [f"α = {alpha:g}" for alpha in levels],
            )
    return section


def _point_ablation(results: Results) -> Section:
    section = Section("The effect of the number of points")
    curves = [sweep for sweep in results.sweeps if not sweep.settings["asked_radius"]]
    for sweeps in grouped(curves, lambda sweep: identity(sweep.settings, "points", "model_hash", "data_hash")):
        if len({sweep.settings["points"] for sweep in sweeps}) > 1:
            sweeps.sort(key=lambda sweep: sweep.settings["points"])
            title = "{}: {} on {}".format(*setting_of(sweeps[0], "deformation", "model", "dataset"))
            _ablation(section, "points", title, sweeps, [f"{sweep.settings['points']} points" for sweep in sweeps])
    return section


def _details(sweep: Sweep, folded: bool) -> Section:
    section = Section(sweep.title, [sweep.table()], folded=folded)
    name = "-".join(setting_of(sweep, "dataset", "model", "points", "deformation"))
    if not sweep.settings["asked_radius"]:
        section.figures.append(Picture(f"curves-{name}", partial(sweep_figure, sweep)))
    if sweep.labelled:
        section.tables.append(_per_class(sweep))
    if sweep.objects[0].blob and sweep.radii.any():
        section.figures.append(Picture(f"weakest-{name}", partial(weakest_figure, sweep), vector=False))
    return section


def _per_class(sweep: Sweep) -> Table:
    radii = sweep.radii[:, sweep.best_level]
    by_class = sorted(
        ((radii[sweep.labels == label], int(label)) for label in np.unique(sweep.labels)),
        key=lambda pair: pair[0].mean(),
    )
    rows = [
        [sweep.class_name(label), str(len(own)), f"{(own > 0).mean():.0%}", amount(own.mean(), sweep.settings)]
        for own, label in by_class
    ]
    return Table(
        f"By class at σ = {sigma_text(sweep.best_sigma)}, weakest first",
        ["class", "objects", "certified", "mean radius"],
        rows,
    )


def weakest_figure(sweep: Sweep) -> Figure:
    """The certified objects with the smallest radii, clean and deformed by that much in one direction."""
    radii, deformation = sweep.radii[:, sweep.best_level], known_deformation(sweep.settings["deformation"])
    clean, deformed = [], []
    for position in [position for position in np.argsort(radii, kind="stable") if radii[position] > 0][:_WEAKEST]:
        stored = sweep.objects[position]
        clean.append((stored.name, stored.points))
        if deformation:
            direction = np.zeros(deformation.size(len(stored.points)))
            direction[int(deformation.name.startswith("tapering"))] = 1  # A taper's slope is its second parameter.
            if deformation.per_point:
                direction = np.random.default_rng(0).normal(size=len(direction))
            moved = deformation(stored.points, radii[position] * direction / np.linalg.norm(direction)).numpy()
            deformed.append((f"certified to {amount(radii[position], sweep.settings, True)}", moved))
    title = f"Smallest radii for {sweep.settings['deformation']}, {sweep.label}, σ = {sigma_text(sweep.best_sigma)}"
    return clouds_figure(title, conditions(sweep.settings), [clean, deformed] if deformed else [clean])


def write_report(results: Results, path: Path, folder: Path | None, alphas: Sequence[float]) -> None:
    if not results.sweeps and not results.verifications:
        raise WarpcertError("there are no finished objects to report yet")
    parts, images = sections(results, alphas), {}
    pictures = [picture for section in parts for picture in section.figures]
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        tables = results.acr_tables()
        (folder / "acr.md").write_text("\n".join(table.markdown() for table in tables), encoding="utf-8")
        (folder / "acr.tex").write_text("\n".join(table.latex() for table in tables), encoding="utf-8")
    with Progress("Drawing", len(pictures)) as progress:
        for picture in pictures:
            figure, (kind, media) = picture.draw(), ("svg", "svg+xml") if picture.vector else ("png", "png")
            files = {
                own: rendered(figure, own) for own in (("pdf", "svg", "png") if folder and picture.vector else (kind,))
            }
            images[picture.name] = f"data:image/{media};base64,{base64.b64encode(files[kind]).decode()}"
            for suffix, content in files.items():
                if folder:
                    (folder / f"{picture.name}.{suffix}").write_bytes(content)
            progress.advance()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("warpcert.report", "."), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.html").render(
        sections=parts, images=images, missing=results.missing, version=__version__, acr=results.acr_tables()
    )
    with write_atomically(path) as file:
        file.write(page.encode())
