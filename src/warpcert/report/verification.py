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
        if self.settings.tolerance:
            return "radius"
        texts = [
            f"±{amount(high, unit)}" if low == -high else f"{amount(low, unit)} to {amount(high, unit)}"
            for (low, high), unit in zip(self.settings.ranges, self.settings.parameter_units)
        ]
        return ", ".join(texts if len(set(texts)) > 1 else texts[:1])

    def table(self) -> Table:
        settings = self.settings
        note = f"Exact: a proved object keeps the network's own class for every {settings.deformation} in the range."
        if "length" in settings.parameter_units:
            note += f" Lengths are in {settings.length_unit}."
        header, *rows = self._counts() if self.labelled else self._objects()
        return Table(f"{self.title}, {self.range_text}", header, rows, note)

    def _objects(self) -> list[list[str]]:
        lines = [["object", "class", "status", "proved up to", "counterexample"]]
        for stored, row in zip(self.objects, self.jobs[0].rows.itertuples()):
            bound = amount(row.proved_bound, self.settings.unit, proved=True)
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
        return f"{attack} gives {self.class_name(int(row.counterexample_class))}"
