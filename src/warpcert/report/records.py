"""Stored rows as the JSON objects of `--json` and `export`."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pandas as pd

from warpcert import __version__
from warpcert.data import Frame
from warpcert.deformations import DEFORMATIONS, Deformation, deformation_for
from warpcert.smoothing import Bounds, Extent, Smoothing, smoothing_for
from warpcert.study.store import FORMAT_VERSION, StoredJob

_COMMON = ("deformation", "unit", "model", "model_hash", "dataset", "data_hash", "points")
_COPIED = {
    "certify": (
        *_COMMON,
        "guarantee",
        "norm",
        "smoothing",
        "protocol",
        "alpha",
        "selection_samples",
        "stopping_rule",
        "seed",
    ),
    "verify": (*_COMMON, "ranges", "tolerance", "budget"),
}


def known_deformation(name: str) -> Deformation | None:
    """Only a built-in one: a name in a stored file must never cause an import."""
    return deformation_for(name) if set(name.split("+")) <= DEFORMATIONS.keys() else None


def stored_smoothing(settings: dict[str, Any], level: int) -> Smoothing:
    """A user's own deformation has Gaussian noise, whose radius is the same as translation's."""
    return smoothing_for(
        known_deformation(settings["deformation"]) or "translation", settings["sigmas"][level], settings["protocol"]
    )


def records(job: StoredJob) -> Iterator[dict[str, Any]]:
    settings, classes = job.settings, job.settings["classes"]
    audit = {name: settings[name] for name in _COPIED[settings["kind"]]}
    audit |= {"format_version": FORMAT_VERSION, "warpcert_version": __version__}
    parse_frame = lru_cache(1)(json.loads)
    for row in job.rows.itertuples(index=False):
        stored = job.objects[row.object]
        frame = parse_frame(stored.frame or "null")
        result = _certificate(row, job, frame) if settings["kind"] == "certify" else _verdict(row)
        name = classes[result["prediction"]] if classes and result["prediction"] is not None else None
        yield {
            "index": row.object,
            "name": stored.name,
            "label": stored.label,
            **result,
            "class_name": name,
            **audit,
            "frame": frame,
        }


def _certificate(row: Any, job: StoredJob, frame: dict[str, Any] | None) -> dict[str, Any]:
    settings, sigma = job.settings, job.settings["sigmas"][row.level]
    record = {
        "prediction": row.candidate if row.radius > 0 else None,
        "radius": row.radius,
        "sigma": sigma[0] if len(sigma) == 1 else sigma,
        **{
            name: None if pd.isna(value := getattr(row, name)) else value
            for name in ("p_lower", "p_rival", "samples", "evaluations", "candidate", "clean_prediction", "precision")
        },
        "votes": json.loads(row.counts),
    }
    if asked := settings["asked_radius"]:
        record |= {
            "certified": row.radius > 0,
            "asked_radius": asked[0] if len(asked) == 1 else asked,
            "max_samples": settings["samples"],
        }
    if settings["unit"] == "length" and frame:
        record["scan_radius"] = Frame.from_json(frame).scan_length(
            row.radius, settings["smoothing"] == "point-gaussian"
        )
    if settings["smoothing"] == "composite":
        bounds, extent = Bounds(row.p_lower, row.p_rival), Extent.of(job.objects[row.object].points)
        record["part_radii"] = stored_smoothing(settings, row.level).part_radii(bounds, extent)
    return record


def _verdict(row: Any) -> dict[str, Any]:
    return {
        "prediction": row.prediction,
        "status": row.status,
        "counterexample": json.loads(row.counterexample),
        "counterexample_class": None if pd.isna(row.counterexample_class) else int(row.counterexample_class),
        "proved_bound": row.proved_bound,
        "boxes": row.boxes,
    }
