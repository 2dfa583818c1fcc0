"""A job's settings with its results, and those results as the JSON objects of `--json` and `export`."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar

import pandas as pd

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

    @classmethod
    def of(cls, settings: Any, objects: dict[int, StoredObject], records: Iterable[Any]) -> "StoredJob[Any]":
        return cls(settings, objects, pd.DataFrame(records, columns=settings.record._fields))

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
        for record in self.rows.itertuples(index=False):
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
