"""3DeformRS's result files: a row of settings, then `idx,label,predict,radius,correct,time`."""

import csv
import hashlib
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from warpcert.data.files import blame
from warpcert.deformations import DEFORMATIONS, PAPER_NAMES
from warpcert.errors import WarpcertError
from warpcert.report.wording import spreadsheet_safe
from warpcert.study.store import StoredJob, StoredObject
from warpcert.study.work import CertificateRow

_HEADER = ["idx", "label", "predict", "radius", "correct", "time"]
_OUR_NAMES = {theirs: ours for ours, theirs in PAPER_NAMES.items()}


def read_legacy(path: Path) -> StoredJob:
    """Such a file has no votes to audit, so it is given the parameter guarantee only."""
    with blame(path), path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        lines = [[cell.strip() for cell in line] for line in csv.reader(file) if any(line)]
        if len(lines) < 2 or [cell.lower() for cell in lines[1][:4]] != _HEADER[:4]:
            raise WarpcertError(
                f"it is neither a warpcert run nor a 3DeformRS result: a settings row, then {','.join(_HEADER)}"
            )
        given = dict(cell.partition(": ")[::2] for cell in lines[0])
        name = _OUR_NAMES.get(given["certify_method"], given["certify_method"])
        objects = {int(line[0]): StoredObject(line[0], int(line[1]), None, b"") for line in lines[2:]}
        blank = dict.fromkeys(CertificateRow._fields) | {"level": 0, "counts": "null", "evaluations": 0}
        rows = [
            # With uniform noise, an abstention's radius is written as a negative number.
            blank
            | {
                "object": int(index),
                "candidate": int(predicted),
                "radius": max(0.0, float(radius)) * (int(predicted) >= 0),
            }
            for index, _, predicted, radius, *_ in lines[2:]
        ]
        uniform = given.get("uniform") == "True"
        settings = {
            "kind": "certify",
            "deformation": name,
            "smoothing": "3deformrs",
            "protocol": "paper",
            "guarantee": "parameter",
            "norm": "abs"
            if name in DEFORMATIONS and len(DEFORMATIONS[name].parameters) == 1
            else "l1"
            if uniform
            else "l2",
            "unit": DEFORMATIONS[name].unit if name in DEFORMATIONS else "ratio",
            "sigmas": [[float(part) for part in given["sigma"].split("+")]],  # Already multiplied by π for rotations.
            "stopping_rule": "fixed",
            "asked_radius": None,
            "seed": None,
            "objects": None,
            "classes": None,
            "samples": int(given.get("N", 1000)),
            "selection_samples": int(given.get("N0", 100)),
            "alpha": float(given.get("alpha", 0.001)),
            "model": given.get("model", "model"),
            "model_hash": hashlib.sha256(given.get("base_classifier_path", "").encode()).hexdigest(),
            "dataset": given.get("dataset", "data"),
            "data_hash": given.get("dataset", "data"),
            "points": int(given.get("num_points", 0)),
        }
        return StoredJob(settings, objects, pd.DataFrame(rows, columns=CertificateRow._fields))


def legacy_files(job: StoredJob) -> Iterator[tuple[str, list[list[object]]]]:
    """A name and the lines of one file for each σ. Times are not kept, so that column is zero."""
    settings = job.settings
    method = PAPER_NAMES.get(settings["deformation"], settings["deformation"])
    for level, rows in job.rows.groupby("level"):
        sigma = "+".join(map(str, settings["sigmas"][level]))
        given = {
            "dataset": settings["dataset"],
            "model": settings["model"],
            "num_points": settings["points"],
            "base_classifier_path": settings["model_hash"],
            "certify_method": method,
            "sigma": sigma,
            "N0": settings["selection_samples"],
            "N": settings["samples"],
            "alpha": settings["alpha"],
            "uniform": settings["smoothing"] in ("uniform", "circular"),
            "guarantee": settings["guarantee"],
        }
        lines: list[list[object]] = [
            [spreadsheet_safe(f"{key}: {value}") for key, value in given.items()],
            list(_HEADER),
        ]
        for row in rows.itertuples():
            label, predicted = job.objects[row.object].label, row.candidate if row.radius > 0 else -1
            lines.append(
                [row.object, -1 if label is None else label, predicted, row.radius, int(predicted == label), "0:00:00"]
            )
        yield f"{settings['dataset']}-{settings['model']}-{settings['points']}-{method}-{sigma}", lines
