"""Attacks as tables and curves, beside what was proved of the same objects."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from warpcert.report.series import Series
from warpcert.report.tables import Table
from warpcert.report.wording import amount, attack_sentence, axis_label, scale_of, sigma_text
from warpcert.runs.jobs import StoredJob
from warpcert.runs.reading import grouped
from warpcert.runs.records import AttackRecord
from warpcert.runs.settings import AttackSettings
from warpcert.units import Unit


class Attacks(Series[AttackSettings]):
    """Arrays are (objects, σ), with one column for the plain network."""

    @property
    def subject(self) -> str:
        return f"attack by {self.settings.change}"

    @property
    def unit(self) -> Unit:
        return "ratio" if self.settings.edit else self.settings.unit

    @cached_property
    def sigma_names(self) -> list[str]:
        return [
            sigma_text(job.settings.sigmas[0], self.settings) if job.settings.sigmas else "none" for job in self.jobs
        ]

    @cached_property
    def sizes(self) -> np.ndarray:
        """Infinite where nothing was found."""
        return np.nan_to_num(self._column("size").astype(float), nan=np.inf)

    @property
    def inside(self) -> np.ndarray:
        return self._column("inside").astype(bool)

    @cached_property
    def correct(self) -> np.ndarray:
        predictions = self._column("prediction").astype(float)
        return self._right(predictions) & ~np.isnan(predictions)

    @cached_property
    def radii(self) -> np.ndarray:
        """No radius can be larger. Zero for errors and abstentions."""
        return np.where(self.correct, self.sizes, 0)

    @cached_property
    def certified(self) -> np.ndarray | None:
        """The proved radii, in the same way; None if there are none in the attack's norm."""
        radii = self._column("certified_radius").astype(float)
        return None if np.isnan(radii).any() else radii * self.correct

    def tightness(self, level: int = 0) -> float | None:
        """The median of certified over attacked radius at one σ, among the correct objects that have both."""
        if self.certified is None:
            return None
        proved, found = self.certified[:, level], self.sizes[:, level]
        both = (proved > 0) & (found > 0) & np.isfinite(found)
        return float(np.median(proved[both] / found[both])) if both.any() else None

    def axes(self) -> tuple[str, float, str]:
        """As for a `Sweep`."""
        label = self.settings.change if self.settings.edit else axis_label(self.settings)
        return label, scale_of(self.unit), "accuracy, %" if self.labelled else "objects, %"

    def table(self) -> Table:
        """A row for each σ, or for unlabelled objects, for each object and σ."""
        rows = list(map(self._summary, range(len(self.jobs)))) if self.labelled else list(self._object_rows())
        if not self.settings.sigmas:
            rows = [{name: cell for name, cell in row.items() if name != "σ"} for row in rows]
        note, inside = attack_sentence(self.settings), int(self.inside.sum())
        if inside and self.settings.guarantee == "input":
            note = f"BROKEN: {inside:,} of the finds lie inside the set that was proved. {note}"
        elif inside:
            note += (
                f" {inside:,} of the finds lie inside their radius, which the parameter guarantee does not rule out."
            )
        return Table.of(self.title, rows, note)

    def object_cells(self) -> dict[str, list[str]]:
        columns = {}
        for level, sigma in enumerate(self.sigma_names):
            sizes = ["none found" if size == np.inf else amount(size, self.unit) for size in self.sizes[:, level]]
            marked = [f"{size} INSIDE" if inside else size for size, inside in zip(sizes, self.inside[:, level])]
            heading = f"{self.label}, {f'σ = {sigma}' if self.settings.sigmas else 'plain'}: {self.subject}"
            columns[heading] = self._or_wrong(marked, self._column("prediction")[:, level])
        return columns

    def _summary(self, level: int) -> dict[str, str]:
        sizes = self.sizes[self.correct[:, level], level]
        found, tightness = sizes[np.isfinite(sizes)], self.tightness(level)
        cells = {
            "σ": self.sigma_names[level],
            "correct": f"{len(sizes):,}",
            "changed": f"{len(found):,}",
            "smallest": amount(found.min(), self.unit) if len(found) else "",
            "median": amount(float(np.median(found)), self.unit) if len(found) else "",
        }
        if self.settings.against:
            cells["certified ÷ attacked"] = "" if tightness is None else f"{tightness:.2f}"
            cells["inside"] = f"{self.inside[:, level].sum():,}"
        return cells | {"evaluations an object": f"{self._column('evaluations')[:, level].mean():,.0f}"}

    def _object_rows(self) -> Iterable[dict[str, str]]:
        for job, sigma in zip(self.jobs, self.sigma_names):
            for record in job.results():
                yield {"object": job.objects[record.object].name, "σ": sigma} | self._cells(record)

    def _cells(self, record: AttackRecord) -> dict[str, str]:
        cells = {"class": self.class_name(record.prediction)}
        if self.certified is not None:
            cells["certified"] = amount(record.certified_radius or 0, self.unit, proved=True)
        nothing = "" if record.prediction is None else "none found"
        cells["changes at"] = nothing if record.size is None else amount(record.size, self.unit)
        cells["to"] = "" if record.size is None else self.class_name(record.attacked_class)
        if len(self.settings.parts) > 1 and not self.settings.edit:
            sizes = zip(json.loads(record.part_sizes), self.settings.parts)
            cells["by part"] = " + ".join(amount(size, part.unit) for size, part in sizes)
        if self.settings.against:
            cells["inside"] = "YES" if record.inside else "no"
        return cells


def attacks_of(jobs: Iterable[StoredJob[AttackSettings]]) -> list[Attacks]:
    """Jobs that differ only in σ are one series."""
    groups = grouped(jobs, lambda job: replace(job.settings, sigmas=()))
    every = (Attacks(sorted(own, key=lambda job: job.settings.sigmas)) for own in groups)
    return [series for series in every if series.objects]
