"""3DeformRS's result files: a row of settings, then `idx,label,predict,radius,correct,time`."""

import csv
import hashlib
from collections.abc import Iterator
from pathlib import Path

from warpcert.certification.procedure import Procedure
from warpcert.deformations import DEFORMATIONS, PAPER_NAMES
from warpcert.errors import WarpcertError, blame
from warpcert.runs.jobs import StoredJob
from warpcert.runs.records import CertificateRecord, StoredObject
from warpcert.runs.settings import CertifySettings, Labels, Part

_HEADER = ["idx", "label", "predict", "radius", "correct", "time"]
_OUR_NAMES = {theirs: ours for ours, theirs in PAPER_NAMES.items()}


def read_legacy(path: Path) -> StoredJob[CertifySettings]:
    """Such a file has no votes to audit, so it is given the parameter guarantee only."""
    with blame(path), path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        lines = [[cell.strip() for cell in line] for line in csv.reader(file) if any(line)]
        if len(lines) < 2 or [cell.lower() for cell in lines[1][:4]] != _HEADER[:4]:
            raise WarpcertError(
                f"it is neither a warpcert run nor a 3DeformRS result: a settings row, then {','.join(_HEADER)}"
            )
        objects, records = {}, []
        blank = dict.fromkeys(CertificateRecord._fields) | {"level": 0, "counts": "null", "evaluations": 0}
        for index, label, predicted, radius, *_ in lines[2:]:
            objects[int(index)] = StoredObject(index, int(label), None, b"")
            # With uniform noise, an abstention's radius is written as a negative number.
            earned = max(0.0, float(radius)) if int(predicted) >= 0 else 0.0
            records.append(blank | {"object": int(index), "candidate": int(predicted), "radius": earned})
        return StoredJob.of(_settings(dict(cell.partition(": ")[::2] for cell in lines[0])), objects, records)


def _settings(given: dict[str, str]) -> CertifySettings:
    name = _OUR_NAMES.get(given["certify_method"], given["certify_method"])
    known, dataset = DEFORMATIONS.get(name), given.get("dataset", "data")
    norm = "l1" if given.get("uniform") == "True" else "l2"
    return CertifySettings(
        labels=Labels(given.get("model", "model"), dataset),
        model_hash=hashlib.sha256(given.get("base_classifier_path", "").encode()).hexdigest(),
        data_hash=dataset,
        objects=None,
        points=int(given.get("num_points", 0)),
        parts=Part.each_of(known) if known else (Part(name, "ratio"),),
        smoothing="3deformrs",
        protocol="paper",
        guarantee="parameter",
        norm="abs" if known and len(known.parameters) == 1 else norm,
        noises=(),
        sigmas=(tuple(map(float, given["sigma"].split("+"))),),  # Already multiplied by π for rotations.
        procedure=Procedure(int(given.get("N", 1000)), int(given.get("N0", 100)), float(given.get("alpha", 0.001))),
    )


def legacy_files(job: StoredJob[CertifySettings]) -> Iterator[tuple[str, list[list[object]]]]:
    """A name and the lines of one file for each σ. Times are not kept, so that column is zero."""
    settings, labels = job.settings, job.settings.labels
    method = PAPER_NAMES.get(settings.deformation, settings.deformation)
    for level, rows in job.rows.groupby("level"):
        sigma = "+".join(map(str, settings.sigmas[level]))
        given = {
            "dataset": labels.dataset,
            "model": labels.model,
            "num_points": settings.points,
            "base_classifier_path": settings.model_hash,
            "certify_method": method,
            "sigma": sigma,
            "N0": settings.procedure.selection_samples,
            "N": settings.procedure.samples,
            "alpha": settings.procedure.alpha,
            "uniform": settings.smoothing in ("uniform", "circular"),
            "guarantee": settings.guarantee,
        }
        lines: list[list[object]] = [[f"{key}: {value}" for key, value in given.items()], list(_HEADER)]
        for row in rows.itertuples():
            label = job.objects[row.object].label
            predicted = row.candidate if row.radius > 0 else -1
            correct = int(predicted == label)
            lines.append([row.object, -1 if label is None else label, predicted, row.radius, correct, "0:00:00"])
        yield f"{labels.dataset}-{labels.model}-{settings.points}-{method}-{sigma}", lines
