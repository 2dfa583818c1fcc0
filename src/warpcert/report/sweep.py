"""Certificates over a σ grid: curves, their envelope, the ACR and a table."""

from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from warpcert.errors import WarpcertError
from warpcert.naming import Numbers, numbers
from warpcert.report.records import stored_smoothing
from warpcert.report.series import Series, share_reaching
from warpcert.report.wording import Table, amount, guarantee_sentence, scale_of, sigma_text
from warpcert.smoothing import Extent
from warpcert.study.store import StoredJob

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RESAMPLES = 400


class Sweep(Series):
    """Certificates over a σ grid. Arrays are (objects, σ)."""

    @cached_property
    def sigmas(self) -> list[tuple[float, ...]]:
        return [tuple(sigma) for job in self.jobs for sigma in job.settings["sigmas"]]

    @cached_property
    def radii(self) -> np.ndarray:
        """Zero for errors and abstentions."""
        return self._column("radius") * self._right(self._column("candidate"))

    @property
    def evaluations(self) -> int:
        return int(self._column("evaluations").sum())

    @property
    def clean_correct(self) -> np.ndarray | None:
        """Which objects the unsmoothed network gets right; with weights for each σ, the best σ's network."""
        clean = self._column("clean_prediction")[:, self.best_level]
        return clean == self.labels if self.labelled and not pd.isna(clean).any() else None

    def certified_accuracy(self, radii: Numbers | np.ndarray) -> np.ndarray:
        """(σ, radii): the share of all objects that is classified correctly with at least that radius."""
        return share_reaching(self.radii, np.array(numbers(radii)))

    def envelope(self, radii: Numbers | np.ndarray) -> np.ndarray:
        """The best of the curves at each radius. No single classifier attains all of it."""
        return self.certified_accuracy(radii).max(0)

    @cached_property
    def acr(self) -> float:
        """The area under the envelope: at each rank, the largest radius that any σ has there."""
        return float(np.sort(self.radii, 0).max(1).mean())

    @cached_property
    def acr_interval(self) -> tuple[float, float]:
        """95%, by resampling the objects."""
        count, order = len(self.radii), self.radii.T.argsort(1)
        ranked, generator = np.take_along_axis(self.radii.T, order, 1).ravel(), np.random.default_rng(0)
        areas = []
        for _ in range(_RESAMPLES):
            copies = np.bincount(generator.integers(count, size=count), minlength=count)
            areas.append(ranked.repeat(copies[order].ravel()).reshape(-1, count).max(0).mean())
        low, high = np.quantile(areas, [0.025, 0.975])
        return float(low), float(high)

    @cached_property
    def best_level(self) -> int:
        """Which of `sigmas` certifies most: by mean radius, or by share if a radius was asked."""
        return int((self.radii > 0 if self.settings["asked_radius"] else self.radii).mean(0).argmax())

    @property
    def best_sigma(self) -> tuple[float, ...]:
        return self.sigmas[self.best_level]

    def at_alpha(self, alpha: float) -> "Sweep":
        """The same votes judged at another α, at no evaluation."""
        if not 0 < alpha < 1:
            raise WarpcertError(f"α must be between 0 and 1, not {alpha}")
        if self.settings["stopping_rule"] != "fixed" or self.settings["smoothing"] == "3deformrs":
            raise WarpcertError(
                "only fixed-size runs with stored votes can be re-scored; this one stopped early or has none"
            )
        rescored = Sweep([_rescored(job, alpha if self.labelled else alpha / len(self.sigmas)) for job in self.jobs])
        rescored.label = self.label
        return rescored

    def round_radii(self) -> list[float]:
        """Up to four round radii that span the results."""
        top = float(self.radii.max()) * scale_of(self.settings)
        if top == 0:
            return []
        steps = [digit * 10.0**power for power in range(-12, 9) for digit in (1, 2, 2.5, 5)]
        step = (
            45
            if self.settings["unit"] == "rad" and 150 < top <= 180
            else next(step for step in steps if 5 * step > top)
        )
        return [step * count / scale_of(self.settings) for count in range(1, 5) if step * count <= top]

    def table(self, radii: Numbers | None = None) -> Table:
        note = guarantee_sentence(self.settings)
        if not self.labelled:
            return self._table_of_objects(note)
        if (clean := self.clean_correct) is not None:
            note = f"Clean accuracy {clean.mean():.1%}. {note}"
        if self.settings["asked_radius"]:
            columns = {f"certified at {self.asked}": _percents((self.radii > 0).mean(0))}
            columns["evaluations an object"] = [f"{mean:,.0f}" for mean in self._column("evaluations").mean(0)]
        else:
            at = [0.0, *(self.round_radii() if radii is None else numbers(radii))]
            shares = self.certified_accuracy(at).T
            columns = {
                f"≥ {amount(r, self.settings)}" if r else "certified": _percents(own) for r, own in zip(at, shares)
            }
            columns["abstained"] = _percents((self._column("radius") == 0).mean(0))
            columns["mean radius"] = [amount(mean, self.settings) for mean in self.radii.mean(0)]
        several = len(self.sigmas) > 1
        names = [sigma_text(sigma) + " (best)" * (several and sigma == self.best_sigma) for sigma in self.sigmas]
        rows = [list(row) for row in zip(names, *columns.values())]
        if several and not self.settings["asked_radius"]:
            rows.append(["envelope", *_percents(shares.max(1)), "", amount(self.acr, self.settings)])
        return Table(self.title, ["σ", *columns], rows, note)

    @property
    def asked(self) -> str:
        radius = self.settings["asked_radius"]
        return amount(radius[0], self.settings) if len(radius) == 1 else sigma_text(radius)

    def _table_of_objects(self, note: str) -> Table:
        """Each object at its best σ, which is sound because α was divided among them."""
        best, rows = self.radii.argmax(1), []
        for record in self.records():
            position = int(np.searchsorted(self.indices, record["index"]))
            if numbers(record["sigma"]) == self.sigmas[best[position]]:
                answer = "abstains" if record["prediction"] is None else self.class_name(record["prediction"])
                cells = {
                    "object": record["name"],
                    "class": answer,
                    "radius": amount(record["radius"], self.settings, True),
                }
                if "certified" in record:
                    cells[f"holds at {self.asked}"] = "yes" if record["certified"] else "no"
                if "scan_radius" in record:
                    cells["in the scan's units"] = amount(record["scan_radius"], self.settings, True)
                for part, radius in record.get("part_radii", {}).items():
                    cells[f"{part} alone"] = amount(radius, {"unit": "ratio" if part == "tapering" else "rad"}, True)
                rows.append(cells | {"σ": sigma_text(numbers(record["sigma"]))})
        return Table(self.title, list(rows[0]), [list(row.values()) for row in rows], note)

    def plot(self) -> "Figure":
        from warpcert.report.figures import sweep_figure

        return sweep_figure(self)


def _rescored(job: StoredJob, alpha: float) -> StoredJob:
    levels = [stored_smoothing(job.settings, level) for level in range(len(job.settings["sigmas"]))]
    needs_cloud = "tapering" in job.settings["deformation"] and job.settings["protocol"] != "paper"
    extent_of = cache(lambda index: Extent.of(job.objects[index].points) if needs_cloud else Extent(1, 1.0, 1.0))
    bounds_of = cache(lambda votes, rivals: levels[0].bounds(votes, rivals, job.settings["samples"], alpha))
    radius_of = cache(lambda level, bounds, extent: levels[level].radius(bounds, extent))
    rows = job.rows
    bounds = list(map(bounds_of, rows["votes"].tolist(), rows["rival_votes"].tolist()))
    radii = list(map(radius_of, rows["level"].tolist(), bounds, map(extent_of, rows["object"].tolist())))
    rows = rows.assign(p_lower=[bound.top for bound in bounds], p_rival=[bound.rival for bound in bounds], radius=radii)
    return replace(job, settings=job.settings | {"alpha": alpha}, rows=rows)


def _percents(shares: np.ndarray) -> list[str]:
    return [f"{share:.1%}" for share in shares]
