"""Brings a run of an earlier format up to date, one format at a time."""

import json
import sqlite3
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from warpcert.deformations import PAPER_NAMES, known_deformation
from warpcert.runs.seals import add_seals, sealed
from warpcert.runs.settings import AttackSettings, Part

#: Format 1 had one writer.
_FIRST_RELEASE = "0.1.0"
FIRST_VERSIONS = f"warpcert {_FIRST_RELEASE}"
_REGIONS = {
    "gaussian": "ball",
    "point-gaussian": "ball",
    "uniform": "diamond",
    "circular": "arc",
    "quaternion": "cap",
    "log-profile": "taper",
    "affine-gaussian": "affine-ball",
}


def _from_1(database: sqlite3.Connection) -> None:
    for table in ("certificates", "verdicts"):
        database.execute(f"ALTER TABLE {table} ADD COLUMN writer TEXT DEFAULT '{_FIRST_RELEASE}'")
    database.execute("ALTER TABLE verdicts ADD COLUMN counterexample_moves TEXT DEFAULT 'null'")
    unlabelled = {name for (name,) in database.execute("SELECT DISTINCT data_hash FROM objects WHERE label IS NULL")}
    for number, text in database.execute("SELECT id, settings FROM jobs").fetchall():
        old = json.loads(text)
        new = _shared_from_1(old) | (_certify_from_1(old, unlabelled) if old["kind"] == "certify" else {})
        database.execute("UPDATE jobs SET settings = ? WHERE id = ?", (json.dumps(old | new), number))
    database.execute("ALTER TABLE objects ADD COLUMN scan BLOB")
    for table in ("run", "jobs", "objects", "certificates", "verdicts"):
        add_seals(database, table)
    database.execute(AttackSettings.table_definition())
    database.execute("CREATE TABLE origins (command TEXT, versions TEXT, seal TEXT PRIMARY KEY)")
    database.execute("INSERT INTO origins VALUES (?, ?, ?)", sealed("", FIRST_VERSIONS))


def _shared_from_1(old: dict[str, Any]) -> dict[str, Any]:
    parts, names = [], old["deformation"].split("+")
    for name in names if known_deformation(old["deformation"], PAPER_NAMES) else [old["deformation"]]:
        known = known_deformation(name, PAPER_NAMES)  # No other was built in then.
        # Of a user's own deformation, format 1 kept the unit, and for verify a range for each parameter.
        part = Part.each_of(known)[0] if known else Part(name, old["unit"], len(old.get("ranges", [0])))
        parts.append(asdict(part))
    return {
        "labels": {"model": old["model"], "dataset": old["dataset"], "alphas": old.get("alphas", [])},
        "parts": parts,
        "geometry": [float(old["geometry"])] if "geometry" in old else [],
        "precision": old["requested_precision"],
    }


def _certify_from_1(old: dict[str, Any], unlabelled: set[str]) -> dict[str, Any]:
    if old["smoothing"] == "composite":
        noises = [("taper", "l2") if name == "tapering" else ("ball", "abs") for name in old["deformation"].split("+")]
    else:
        noises = [(_REGIONS[old["smoothing"]], old["norm"])]
    procedure = {name: old[name] for name in ("samples", "selection_samples", "alpha", "seed", "share")}
    return {
        "noises": [{"region": region, "norm": norm} for region, norm in noises],
        "procedure": procedure | {"radius": old["asked_radius"]},
        "alpha_split": len(old["sigmas"]) if old["data_hash"] in unlabelled else 1,
    }


#: By the format that each starts from.
MIGRATIONS: dict[int, Callable[[sqlite3.Connection], None]] = {1: _from_1}
