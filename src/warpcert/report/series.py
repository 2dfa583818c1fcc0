"""What sweeps and verifications share: one model's results on one dataset for one deformation."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from warpcert.report.records import records
from warpcert.study.store import StoredJob


class Series:
    """Covers the objects that all of its jobs have finished."""

    def __init__(self, jobs: Sequence[StoredJob]) -> None:
        self.jobs, self.settings = jobs, jobs[0].settings
        self.label: str = self.settings["model"]
        self.indices = np.array(
            sorted(set.intersection(*(set(job.rows["object"].unique().tolist()) for job in jobs))), np.int64
        )
        self.objects = [jobs[0].objects[index] for index in self.indices]
        self.labelled = all(stored.label is not None for stored in self.objects)
        self.labels = np.array([-1 if stored.label is None else stored.label for stored in self.objects], np.int64)

    def records(self) -> Iterator[dict[str, Any]]:
        """The objects that `--json` prints."""
        for job in self.jobs:
            yield from records(job)

    def to_dataframe(self) -> pd.DataFrame:
        return pd.DataFrame(self.records())

    def class_name(self, number: int) -> str:
        return self.settings["classes"][number] if self.settings["classes"] else str(number)

    @property
    def title(self) -> str:
        size = f" at {self.settings['points']} points" if self.settings["points"] else ""
        count = f"{len(self.objects):,} object{'s' * (len(self.objects) != 1)}"
        return f"{self.settings['deformation']}: {self.settings['model']} on {self.settings['dataset']}, {count}{size}"

    def _column(self, name: str) -> np.ndarray:
        """(objects, levels), with the jobs' levels side by side."""
        blocks = [job.rows[name].to_numpy()[job.rows["object"].isin(self.indices)] for job in self.jobs]
        return np.hstack(
            [
                block.reshape(len(self.indices), len(job.settings.get("sigmas", [0])))
                for job, block in zip(self.jobs, blocks)
            ]
        )

    def _right(self, predictions: np.ndarray) -> np.ndarray:
        """Without labels, any class counts as right."""
        return (predictions == self.labels[:, None]) | (not self.labelled)


def share_reaching(radii: np.ndarray, at: np.ndarray) -> np.ndarray:
    """(levels, len(at)): for each column of `radii`, the share that is positive and at least r."""
    limits = np.maximum(at, np.finfo(float).tiny)
    return np.array([1 - np.searchsorted(column, limits) / len(column) for column in np.sort(radii, 0).T])
