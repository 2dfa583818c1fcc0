"""Exact verdicts as a table."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from warpcert.report.series import Series
from warpcert.report.tables import Table
from warpcert.report.wording import amount
from warpcert.runs.settings import VerifySettings


class Verification(Series[VerifySettings]):
    """Exact verdicts for one range, or exact radii."""

    @cached_property
    def correct(self) -> np.ndarray:
        return self._right(self._column("prediction"))[:, 0]

    @property
    def status(self) -> np.ndarray:
        return self._column("status")[:, 0]

    @cached_property
    def radii(self) -> np.ndarray:
        """(objects, 1): the proved bound, and zero for errors."""
        return self._column("proved_bound") * self.correct[:, None]

    @property
    def range_text(self) -> str:
        jitter = [f"jitter {self.settings.jitter:g}"] if self.settings.jitter else []
        if self.settings.tolerance:
            return ", ".join(["radius", *jitter])
        texts = [
            f"±{amount(high, unit)}" if low == -high else f"{amount(low, unit)} to {amount(high, unit)}"
            for (low, high), unit in zip(self.settings.ranges, self.settings.parameter_units)
        ]
        return ", ".join((texts if len(set(texts)) > 1 else texts[:1]) + jitter)

    def table(self) -> Table:
        header, *rows = self._counts() if self.labelled else self._objects()
        return Table(f"{self.title}, {self.range_text}", header, rows, self.statement())

    def object_cells(self) -> dict[str, list[str]]:
        cells = (
            f"{status} {attack}".strip() if self.settings.tolerance is None else f"{bound} ({status})"
            for _, _, status, bound, attack in self._objects()[1:]
        )
        return {f"{self.label}, exact: {self.range_text}": self._or_wrong(cells, self._column("prediction")[:, 0])}

    def statement(self) -> str:
        settings, covered = self.settings, []
        if settings.ranges:
            covered.append(f"for every {settings.deformation} in the range")
        if settings.jitter:
            then = "then also " if settings.ranges else ""
            covered.append(f"when every point {then}moves by up to {settings.jitter:g} along each axis")
        note = f"Exact: a proved object keeps the network's own class {', '.join(covered)}."
        if settings.jitter:
            note += f" A counterexample moves no point by more than {settings.jitter:g} in length."
        if settings.jitter or "length" in settings.parameter_units:
            note += f" Lengths are in {settings.length_unit}."
        return note

    def _objects(self) -> list[list[str]]:
        lines = [["object", "class", "status", "proved up to", "counterexample"]]
        for stored, row in zip(self.objects, self.jobs[0].results()):
            size = self.settings.jitter if not self.settings.ranges and row.status == "proved" else row.proved_bound
            bound = amount(size, self.settings.unit, proved=True)
            lines.append([stored.name, self.class_name(row.prediction), row.status, bound, self._attack(row)])
        return lines

    def _counts(self) -> list[list[str]]:
        statuses, finds_radii = ("proved", "refuted", "unknown"), self.settings.tolerance is not None
        lines = [["", "objects", *statuses, "mean radius" if finds_radii else "share proved"]]
        for name, among in (("all objects", np.ones_like(self.correct)), ("classified correctly", self.correct)):
            counts, total = [int((self.status[among] == status).sum()) for status in statuses], max(1, among.sum())
            mean = amount(self._column("proved_bound")[among].sum() / total, self.settings.unit)
            lines.append(
                [name, str(among.sum()), *map(str, counts), mean if finds_radii else f"{counts[0] / total:.1%}"]
            )
        return lines

    def _attack(self, row: Any) -> str:
        parameters = json.loads(row.counterexample)
        if parameters is None:
            return ""
        attack = ", ".join(map(amount, parameters, self.settings.parameter_units))
        if self.settings.jitter:
            attack = f"{attack} with jitter" if attack else "jitter"
        return f"{attack} gives {self.class_name(row.counterexample_class)}"
