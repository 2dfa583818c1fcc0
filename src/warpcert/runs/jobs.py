"""A job's settings with its results, and those results as the JSON objects of `--json` and `export`."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar

import pandas as pd

from warpcert.runs.origin import Origin
from warpcert.runs.records import StoredObject
from warpcert.runs.settings import Settings

FORMAT_VERSION = 2
SomeSettings = TypeVar("SomeSettings", bound=Settings, covariant=True)


@dataclass(frozen=True, eq=False)
class StoredJob(Generic[SomeSettings]):
    settings: SomeSettings
    objects: dict[int, StoredObject]
    #: A column for each field of the settings' record type.
    rows: pd.DataFrame
    origins: tuple[Origin, ...] = ()

    @classmethod
    def of(cls, settings: Any, objects: dict[int, StoredObject], records: Iterable[Any]) -> "StoredJob[Any]":
        return cls(settings, objects, pd.DataFrame(records, columns=settings.record._fields))

    @property
    def shortfall(self) -> str | None:
        settings, done = self.settings, self.rows["object"].nunique()
        if not settings.objects or done >= settings.objects:
            return None
        return f"{settings.title}: {settings.objects - done:,} of {settings.objects:,} objects are missing"

    def results(self) -> Iterator[Any]:
        """The rows in the settings' record type, with Python's own numbers, and None where nothing is stored."""
        return map(self.settings.record._make, zip(*(self._values(name) for name in self.rows)))

    def _values(self, name: str) -> list[Any]:
        """pandas keeps whole numbers with gaps among them as floats."""
        column = self.rows[name]
        if not column.hasnans:
            return column.tolist()
        is_whole = self.settings.record.__annotations__[name] == int | None and column.dtype.kind == "f"
        return [None if pd.isna(value) else int(value) if is_whole else value for value in column.tolist()]

    def name_of(self, record: Any) -> str:
        level = f", level {record.level}" if self.settings.levels > 1 else ""
        return f"{self.settings.title}, object {record.object} ({self.objects[record.object].name}){level}"

    def records(self) -> Iterator[dict[str, Any]]:
        settings, parse_frame = self.settings, lru_cache(1)(json.loads)
        shared = {
            "deformation": settings.deformation,
            "geometry": list(settings.geometry),
            "unit": settings.unit,
            "model": settings.labels.model,
            "model_hash": settings.model_hash,
            "model_behaviour": list(settings.model_behaviour),
            "dataset": settings.labels.dataset,
            "data_hash": settings.data_hash,
            "points": settings.points,
            **settings.described(),
            "format_version": FORMAT_VERSION,
        }
        for record in self.results():
            stored = self.objects[record.object]
            frame = parse_frame(stored.frame or "null")
            result = settings.describe(record, stored, frame)
            answer = result["prediction"]
            yield {
                "index": record.object,
                "name": stored.name,
                "label": stored.label,
                **result,
                "class_name": settings.classes[answer] if settings.classes and answer is not None else None,
                **shared,
                "warpcert_version": record.writer,
                "frame": frame,
            }
