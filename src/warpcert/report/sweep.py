"""Certificates over a σ grid: curves, their envelope, the ACR and a table."""

import json
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from warpcert.certification.procedure import checked_alpha
from warpcert.errors import WarpcertError
from warpcert.report.series import Series, share_reaching
from warpcert.report.tables import Table
from warpcert.report.wording import (
    CEILING,
    amount,
    asked_text,
    axis_label,
    conditions,
    edits_text,
    guarantee_sentence,
    radius_unit,
    scale_of,
    sigma_text,
    unit_text,
)
from warpcert.runs.jobs import StoredJob
from warpcert.runs.scoring import Scorer
from warpcert.runs.settings import CertifySettings
from warpcert.smoothing.confidence import Bounds
from warpcert.smoothing.edits import MostEdits, most_edits
from warpcert.smoothing.regions import Free
from warpcert.units import Numbers, numbers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RESAMPLES = 400


class Difference(NamedTuple):
    value: float
    #: A paired 95% interval.
    low: float
    high: float
    objects: int


class Sweep(Series[CertifySettings]):
    """Certificates over a σ grid. Arrays are (objects, σ)."""

    @cached_property
    def sigmas(self) -> list[tuple[float, ...]]:
        return [sigma for job in self.jobs for sigma in job.settings.sigmas]

    @cached_property
    def sigma_names(self) -> list[str]:
        return [sigma_text(sigma, self.settings) for sigma in self.sigmas]

    @cached_property
    def radii(self) -> np.ndarray:
        """Zero for errors and abstentions."""
        return self._column("radius") * self._right(self._column("candidate"))

    @property
    def asked(self) -> bool:
        """Only one radius was asked about, so there is no curve."""
        return self.settings.procedure.radius is not None

    @property
    def evaluations(self) -> int:
        return int(self._column("evaluations").sum())

    @property
    def clean_correct(self) -> np.ndarray | None:
        """Which objects the unsmoothed network gets right; with weights for each σ, the best σ's network."""
        clean = self._column("clean_prediction")[:, self.best_level]
        return clean == self.labels if self.labelled and not pd.isna(clean).any() else None

    def certified_accuracy(self, radii: Numbers | np.ndarray) -> np.ndarray:
        """(σ, radii): the share of all objects that is classified correctly with at least that radius.

        Args:
            radii: One or several. An angle may be written as `10deg`.
        """
        return share_reaching(self.radii, np.array(self._read(radii)))

    def _read(self, radii: Numbers | np.ndarray) -> tuple[float, ...]:
        sampler = self.settings.whole_scan
        return numbers(radii, self.settings.unit, sampler.units if sampler else None)

    @cached_property
    def most_edits(self) -> dict[str, np.ndarray]:
        """For whole scans, the points that may be `added`, `deleted` or `moved`, each by itself. Zero for errors."""
        if not self.settings.whole_scan:
            return {}
        extents = map(self.settings.extent, self.objects)
        rows = zip(extents, self._column("p_lower").tolist(), self._column("p_rival").tolist())
        counts = np.array([[most_edits(Bounds(*pair), extent) for pair in zip(*bounds)] for extent, *bounds in rows])
        return {name: counts[..., place] * (self.radii > 0) for place, name in enumerate(MostEdits._fields)}

    def envelope(self, radii: Numbers | np.ndarray) -> np.ndarray:
        """The best of the curves at each radius. No single classifier attains all of it.

        Args:
            radii: As for `certified_accuracy`.
        """
        return self.certified_accuracy(radii).max(0)

    @cached_property
    def acr(self) -> float:
        """The area under the envelope."""
        return _area(self.radii)

    @cached_property
    def acr_interval(self) -> tuple[float, float]:
        """95%, by resampling the objects."""
        return _interval(self._resampled)

    @cached_property
    def _resampled(self) -> np.ndarray:
        return _resampled_areas(self.radii)

    def acr_minus(self, other: "Sweep") -> Difference | None:
        """This ACR minus another's, on the objects that both have; None if there are none.

        Args:
            other: Its objects are resampled together with these, so that their own spread cancels.
        """
        if self.keys == other.keys:
            return Difference(self.acr - other.acr, *_interval(self._resampled - other._resampled), len(self.keys))
        common = set(self.keys) & set(other.keys)
        if not common:
            return None
        ours, theirs = (sweep.radii[[key in common for key in sweep.keys]] for sweep in (self, other))
        spread = _interval(_resampled_areas(ours) - _resampled_areas(theirs))
        return Difference(_area(ours) - _area(theirs), *spread, len(common))

    @cached_property
    def at_ceiling(self) -> np.ndarray:
        """For each σ: its curve ends at a unanimous vote, so more samples would take it farther."""
        if self.asked or not self.settings.has_evidence:
            return np.zeros(len(self.sigmas), bool)
        ends, unanimous = self.radii.max(0), self._column("votes") == self._column("samples")
        return (unanimous & (self.radii == ends)).any(0) & (ends > 0) & (ends != np.pi)  # π is every rotation.

    @property
    def envelope_at_ceiling(self) -> bool:
        return bool(self.at_ceiling[self.radii.max(0).argmax()])

    @cached_property
    def best_level(self) -> int:
        """Which of `sigmas` certifies most: by mean radius, or by share if a radius was asked."""
        return int((self.radii > 0 if self.asked else self.radii).mean(0).argmax())

    @property
    def best_sigma(self) -> tuple[float, ...]:
        return self.sigmas[self.best_level]

    def at_alpha(self, alpha: float) -> "Sweep":
        """The same votes judged at another α, at no evaluation.

        Args:
            alpha: For unlabelled objects it is divided among the σ, as it was at first.
        """
        if self.asked or not self.settings.noises:
            raise WarpcertError(
                "only fixed-size runs with stored votes can be re-scored; this one stopped early or has none"
            )
        rescored = Sweep([_rescored(job, checked_alpha(alpha) / job.settings.alpha_split) for job in self.jobs])
        rescored.label = self.label
        return rescored

    def round_radii(self) -> list[float]:
        """Up to four round radii that span the results."""
        scale = scale_of(self.settings.unit)
        top = float(self.radii.max()) * scale
        if top == 0:
            return []
        steps = (digit * 10.0**power for power in range(-12, 9) for digit in (1, 2, 2.5, 5))
        half_turn = self.settings.unit == "rad" and 150 < top <= 180
        step = 45 if half_turn else next(step for step in steps if 5 * step > top)
        return [step * count / scale for count in range(1, 5) if step * count <= top]

    def table(self, radii: Numbers | None = None) -> Table:
        """Certified accuracy at each σ, or for unlabelled objects each one's best certificate.

        Args:
            radii: The columns to show. Default: round ones that span the results.
        """
        note = guarantee_sentence(self.settings)
        if not self.labelled:
            return self._table_of_objects(note)
        if self.clean_correct is not None:
            note = f"Clean accuracy {self.clean_correct.mean():.1%}. {note}"
        columns = self._answers() if self.asked else self._curves(radii)
        for name, counts in self.most_edits.items():
            medians = [np.median(own[right]) if right.any() else 0 for own, right in zip(counts.T, self.radii.T > 0)]
            columns[name] = [*(f"{int(median):,}" for median in medians), ""]
        names = [f"{name} ‡" if is_capped else name for name, is_capped in zip(self.sigma_names, self.at_ceiling)]
        if self.at_ceiling.any():
            note += f" ‡ {CEILING}"
        if len(names) > 1:
            names[self.best_level] += " (best)"
            names.append("envelope")  # Only curves have a cell for it.
        rows = [list(row) for row in zip(names, *columns.values())]
        return Table(
            self.title, ["σ", *columns], rows, note + self._scan_units() + self._edits_note("The median certified scan")
        )

    def object_cells(self) -> dict[str, list[str]]:
        level, unit = self.best_level, self.settings.unit
        radii = self._column("radius")[:, level]
        cells = ("yes" if self.asked else amount(radius, unit, proved=True) for radius in radii.tolist())
        heading = (
            f"{self.label}, σ = {self.sigma_names[level]}: {asked_text(self.settings) if self.asked else 'radius'}"
        )
        described = self._or_wrong(cells, self._column("candidate")[:, level])
        return {
            heading: [cell if radius else "no" if self.asked else "abstains" for cell, radius in zip(described, radii)]
        }

    def _answers(self) -> dict[str, list[str]]:
        return {
            f"certified at {asked_text(self.settings)}{edits_text(self.settings)}": _percents((self.radii > 0).mean(0)),
            "evaluations an object": [f"{mean:,.0f}" for mean in self._column("evaluations").mean(0)],
        }

    def _curves(self, radii: Numbers | None) -> dict[str, list[str]]:
        """A cell for each σ, then one for their envelope."""
        unit, columns = self.settings.unit, {}
        if self.settings.any_size_holds:
            return {"certified": _percents((self.radii > 0).mean(0))}
        at = [0.0, *(self.round_radii() if radii is None else self._read(radii))]
        for radius, shares in zip(at, self.certified_accuracy(at).T):
            columns[f"≥ {amount(radius, unit)}" if radius else "certified"] = _percents(np.append(shares, shares.max()))
        columns["abstained"] = [*_percents((self._column("radius") == 0).mean(0)), ""]
        columns["mean radius"] = [amount(mean, unit) for mean in [*self.radii.mean(0), self.acr]]
        return columns

    def _scan_units(self) -> str:
        """A normalised length is another real length for each object."""
        settings, sentences = self.settings, ""
        sizes = settings.procedure.radius or [1.0] * len(settings.parts)
        for place, (part, size) in enumerate(zip(settings.parts, sizes)):
            if part.unit != "length" or not self.objects[0].frame:
                continue
            lengths = [settings.scan_length(place, size, json.loads(stored.frame or "")) for stored in self.objects]
            if set(lengths) != {size}:
                ends = dict.fromkeys(amount(end, "length", proved=True) for end in (min(lengths), max(lengths)))
                sentences += f" In the scans' own units, a {part.name} of {size:g} is {' to '.join(ends)}."
        return sentences

    def _edits_note(self, subject: str) -> str:
        if not self.settings.whole_scan:
            return ""
        return f" {subject} stands that many points added, or deleted, or moved, if it is not also deformed."

    def _table_of_objects(self, note: str) -> Table:
        """Each object at its best σ, which is sound because α was divided among them."""
        best = {index: self.sigmas[level] for index, level in zip(self.indices.tolist(), self.radii.argmax(1))}
        rows = [self._cells(record) for record in self.records() if numbers(record["sigma"]) == best[record["index"]]]
        return Table.of(self.title, rows, note + self._edits_note("Each scan"))

    def _cells(self, record: dict[str, Any]) -> dict[str, str]:
        settings = self.settings
        cells = {
            "object": record["name"],
            "class": self.class_name(record["prediction"]),
        }
        if not settings.any_size_holds:
            unit = radius_unit(settings) if settings.whole_scan else ""
            cells["radius"] = amount(record["radius"], settings.unit, proved=True) + unit
        if self.asked:
            cells[f"holds at {asked_text(settings)}"] = "yes" if record["certified"] else "no"
        if "scan_radius" in record and not settings.whole_scan:
            cells["in the scan's units"] = amount(record["scan_radius"], "length", proved=True)
        for part, noise, radius in zip(settings.parts, settings.noises, record.get("part_radii", {}).values()):
            size = amount(radius, part.unit, proved=True) + unit_text(part, settings)
            cells[f"{part.name} alone"] = "any" if noise.region == Free.name and radius else size
        if settings.whole_scan:
            cells |= {name: f"{record[f'most_{name}']:,}" for name in MostEdits._fields}
        return cells | {"σ": sigma_text(numbers(record["sigma"]), settings)}

    def plot(self) -> "Figure":
        """Each σ's curve, dashed, under their envelope."""
        from warpcert.report import figures  # Matplotlib is slow to import.

        curves = figures.curves_by_sigma(self.radii, self.sigma_names, self.best_level, self.envelope_at_ceiling)
        return figures.curves_figure(self.title, conditions(self.settings), self.axes(), curves)

    def axes(self) -> tuple[str, float, str]:
        """For a figure: the radius's label, what a radius is multiplied by, and the share's label."""
        share = "certified accuracy, %" if self.labelled else "objects certified, %"
        return axis_label(self.settings), scale_of(self.settings.unit), share


def _area(radii: np.ndarray) -> float:
    """At each rank, the envelope has the largest radius that any σ has there."""
    return float(np.sort(radii, 0).max(1).mean())


def _resampled_areas(radii: np.ndarray) -> np.ndarray:
    """The resamples depend on the number of objects alone, so those of two sweeps are paired."""
    count, order = len(radii), radii.T.argsort(1)
    ranked, generator = np.take_along_axis(radii.T, order, 1).ravel(), np.random.default_rng(0)
    areas = []
    for _ in range(_RESAMPLES):
        copies = np.bincount(generator.integers(count, size=count), minlength=count)
        areas.append(ranked.repeat(copies[order].ravel()).reshape(-1, count).max(0).mean())
    return np.array(areas)


def _interval(resampled: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(resampled, [0.025, 0.975])
    return float(low), float(high)


def _rescored(job: StoredJob[CertifySettings], alpha: float) -> StoredJob[CertifySettings]:
    settings, columns = job.settings, ("object", "level", "votes", "rival_votes", "samples")
    scores = map(Scorer(job, alpha).score, *(job.rows[name].tolist() for name in columns))
    rows = job.rows.assign(**dict(zip(("p_lower", "p_rival", "radius"), zip(*scores))))
    return replace(job, settings=replace(settings, procedure=replace(settings.procedure, alpha=alpha)), rows=rows)


def _percents(shares: np.ndarray) -> list[str]:
    return [f"{share:.1%}" for share in shares]
