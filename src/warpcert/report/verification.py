"""Exact verdicts as a table."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from warpcert.report.series import Series
from warpcert.report.wording import Table, amount, guarantee_sentence


class Verification(Series):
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
        if self.settings["tolerance"]:
            return "radius"
        texts = [
            f"±{amount(high, self.settings)}"
            if low == -high
            else f"{amount(low, self.settings)} to {amount(high, self.settings)}"
            for low, high in self.settings["ranges"]
        ]
        return ", ".join(texts if len(set(texts)) > 1 else texts[:1])

    def table(self) -> Table:
        title, note = f"{self.title}, {self.range_text}", guarantee_sentence(self.settings)
        if not self.labelled:
            rows = [
                [
                    stored.name,
                    self.class_name(row.prediction),
                    row.status,
                    amount(row.proved_bound, self.settings, True),
                    self._attack(row),
                ]
                for stored, row in zip(self.objects, self.jobs[0].rows.itertuples())
            ]
            return Table(title, ["object", "class", "status", "proved up to", "counterexample"], rows, note)
        rows = []
        for name, among in (("all objects", np.ones_like(self.correct)), ("classified correctly", self.correct)):
            counts = [int((self.status[among] == status).sum()) for status in ("proved", "refuted", "unknown")]
            bounds = self._column("proved_bound")[among]
            last = (
                amount(float(bounds.sum() / max(1, len(bounds))), self.settings)
                if self.settings["tolerance"]
                else f"{counts[0] / max(1, among.sum()):.1%}"
            )
            rows.append([name, *map(str, (among.sum(), *counts)), last])
        summary = "mean radius" if self.settings["tolerance"] else "share proved"
        return Table(title, ["", "objects", "proved", "refuted", "unknown", summary], rows, note)

    def _attack(self, row: Any) -> str:
        parameters = json.loads(row.counterexample)
        if parameters is None:
            return ""
        attack = ", ".join(amount(value, self.settings) for value in parameters)
        return f"{attack} gives {self.class_name(int(row.counterexample_class))}"
