"""What sweeps and verifications share: one model's results on one dataset for one deformation."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Generic

import numpy as np
import pandas as pd

from warpcert.report.tables import Table
from warpcert.runs.jobs import SomeSettings, StoredJob


class Series(ABC, Generic[SomeSettings]):
    """Covers the objects that all of its jobs have finished."""

    def __init__(self, jobs: Sequence[StoredJob[SomeSettings]]) -> None:
        self.jobs, self.settings = jobs, jobs[0].settings
        self.label = self.settings.labels.model
        finished = set.intersection(*(set(job.rows["object"].unique().tolist()) for job in jobs))
        self.indices = np.array(sorted(finished), np.int64)
        self.objects = [jobs[0].objects[index] for index in self.indices]
        self.labelled = all(stored.label is not None for stored in self.objects)
        self.labels = np.array([-1 if stored.label is None else stored.label for stored in self.objects], np.int64)

    @abstractmethod
    def table(self) -> Table:
        """What the command line prints."""

    @abstractmethod
    def object_cells(self) -> dict[str, list[str]]:
        """Under each heading, a few words on every object."""

    def records(self) -> Iterator[dict[str, Any]]:
        """The objects that `--json` prints."""
        for job in self.jobs:
            yield from job.records()

    def to_dataframe(self) -> pd.DataFrame:
        """`records`, with a column for each field."""
        return pd.DataFrame(self.records())

    def class_name(self, number: int | None) -> str:
        if number is None:
            return "abstains"
        return self.settings.classes[number] if self.settings.classes else str(number)

    @cached_property
    def keys(self) -> list[tuple[int, str, str]]:
        """What each object is known by in another series, where it may have other points and class numbers."""
        labels = ("" if stored.label is None else self.class_name(stored.label) for stored in self.objects)
        return list(zip(self.indices.tolist(), (stored.name for stored in self.objects), labels))

    @property
    def subject(self) -> str:
        return self.settings.deformation

    @property
    def title(self) -> str:
        settings, labels = self.settings, self.settings.labels
        size = f" at {settings.points} points" if settings.points else ""
        count = "1 object" if len(self.objects) == 1 else f"{len(self.objects):,} objects"
        return f"{self.subject}: {labels.model} on {labels.dataset}, {count}{size}"

    def _or_wrong(self, cells: Iterable[str], predictions: np.ndarray) -> list[str]:
        """Each cell, unless that object's class is not its label."""
        return [
            cell
            if prediction == label
            else self.class_name(None)
            if pd.isna(prediction)
            else f"wrong: {self.class_name(int(prediction))}"
            for cell, prediction, label in zip(cells, predictions.tolist(), self.labels.tolist())
        ]

    def _column(self, name: str) -> np.ndarray:
        """(objects, levels), with the jobs' levels side by side."""
        blocks = []
        for job in self.jobs:
            finished = job.rows[name].to_numpy()[job.rows["object"].isin(self.indices)]
            blocks.append(finished.reshape(len(self.indices), job.settings.levels))
        return np.hstack(blocks)

    def _right(self, predictions: np.ndarray) -> np.ndarray:
        """Without labels, any class counts as right."""
        return (predictions == self.labels[:, None]) | (not self.labelled)


def share_reaching(radii: np.ndarray, at: np.ndarray) -> np.ndarray:
    """(levels, len(at)): for each column of `radii`, the share that is positive and at least r."""
    limits = np.maximum(at, np.finfo(float).tiny)
    # A count over a count is the float that a user types: 93 of 100 is 0.93, which 1 − 0.07 is not.
    return np.array([(len(column) - np.searchsorted(column, limits)) / len(column) for column in np.sort(radii, 0).T])
