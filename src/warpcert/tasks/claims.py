"""The attacks that put a stored job's certificates or verdicts to the test."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warpcert.attacks import Attack, Attacker, Claim
from warpcert.attacks.spaces import Measure, Shape
from warpcert.certification.procedure import Procedure
from warpcert.data.dataset import Dataset
from warpcert.deformations import DEFORMATIONS, Deformation
from warpcert.deformations.deformation import compose
from warpcert.errors import WarpcertError, whole_number
from warpcert.features import Features
from warpcert.inference import Classifier
from warpcert.runs.jobs import StoredJob
from warpcert.runs.reading import read_runs
from warpcert.runs.records import CertificateRecord, VerdictRecord
from warpcert.runs.settings import CertifySettings, Labels, VerifySettings
from warpcert.smoothing.confidence import Bounds
from warpcert.smoothing.edits import MostEdits, most_edits
from warpcert.smoothing.smoothing import Smoothing
from warpcert.tasks.attack import FindAttacks, Proved
from warpcert.tasks.restoring import Given, certify_task, jobs_about
from warpcert.units import pieces


class Planned(NamedTuple):
    labels: Labels
    data: Dataset
    task: FindAttacks


@dataclass(frozen=True)
class RunAttack:
    """Whatever is named narrows what is attacked. The rest is as for `Attacker`."""

    given: Given
    procedure: Procedure
    sigma: str | None = None
    edit: str | None = None
    limit: int | None = None
    max_size: str | None = None

    def plan(self, run: Path, classifier: Classifier) -> list[Planned]:
        limit = self.limit if self.limit is None else whole_number("limit", self.limit, 1, 10**9)
        planned = []
        for job in jobs_about(classifier, self._named(run)):
            deformation, data = (
                self.given.required_deformation(job.settings),
                self.given.objects_of(job, classifier.card),
            )
            data = data.subset(range(len(data))[:limit])
            part = replace(job, rows=job.rows[job.rows["object"].isin(data.indices)])
            is_certified = isinstance(job.settings, CertifySettings)
            tasks = (
                self._on_certificates(part, deformation, data.features)
                if is_certified
                else self._on_verdicts(part, deformation)
            )
            planned += [Planned(job.settings.labels, data, task) for task in tasks]
        if not planned:
            raise WarpcertError(f"{run} has no certificate of this model with that --sigma or --edit")
        among = sum(len(own.data) for own in planned)
        return [own._replace(task=replace(own.task, among=among)) for own in planned]

    def _named(self, run: Path) -> list[StoredJob[Any]]:
        named = self.given.deformation.name if self.given.deformation else None
        jobs = [
            job
            for job in read_runs([run]).jobs
            if isinstance(job.settings, CertifySettings | VerifySettings)
            and job.settings.has_evidence
            and named in (None, job.settings.deformation)
            and len(job.rows)
        ]
        if not jobs:
            raise WarpcertError(
                f"{run} has no certificates or verdicts of warpcert's{f' for {named}' if named else ''}"
            )
        return jobs

    def _on_certificates(
        self, job: StoredJob[CertifySettings], deformation: Deformation, features: Features
    ) -> Iterator[FindAttacks]:
        settings, records = job.settings, list(job.results())
        edits = [own for own in (None, *(MostEdits._fields if settings.whole_scan else ())) if self.edit in (None, own)]
        for edit in edits:
            for level, smoothing in enumerate(certify_task(settings, deformation, features).levels):
                if self._has_sigma(smoothing):
                    allowed = (0, 0) if edit else settings.procedure.edits
                    largest = self.max_size if edit == self.edit else None
                    attacker = Attacker.of(smoothing, self.procedure, edit, *allowed, largest)
                    proved = {own.object: _certified(job, own, attacker) for own in records if own.level == level}
                    yield FindAttacks(attacker, settings.precision, settings, proved)

    def _has_sigma(self, smoothing: Smoothing) -> bool:
        """To the three digits that tables show."""
        if self.sigma is None:
            return True
        fitting = [text for text in self.sigma.split(",") if len(pieces(text)) == len(smoothing.sigmas)]
        return any(np.allclose(smoothing.per_part("σ", text), smoothing.sigmas, rtol=5e-3, atol=0) for text in fitting)

    def _on_verdicts(self, job: StoredJob[VerifySettings], deformation: Deformation) -> Iterator[FindAttacks]:
        settings = job.settings
        if self.sigma or self.edit:
            return
        parts = [
            *(deformation.components if settings.ranges else ()),
            *([DEFORMATIONS["jitter"]] if settings.jitter else ()),
        ]
        attacker = Attacker.of(compose(parts) if parts[1:] else parts[0], self.procedure, max_size=self.max_size)
        proved = {record.object: _verified(settings, record, parts) for record in job.results()}
        yield FindAttacks(attacker, "float32", settings, proved)


def _certified(job: StoredJob[CertifySettings], record: CertificateRecord, attacker: Attacker) -> Proved:
    if record.radius == 0:
        return Proved(0.0)
    bounds, extent = Bounds(record.p_lower, record.p_rival), job.settings.extent(job.objects[record.object])
    if attacker.edit:
        most = getattr(most_edits(bounds, extent), attacker.edit)
        return Proved(float(most), Claim(record.candidate, lambda found: found.size <= most))
    region, shape = job.settings.region(record.level), None
    if attacker.deformation.parts:
        radii = region.part_radii(bounds, extent)
        shape = Shape([measure._replace(reach=radius) for measure, radius in zip(attacker.shape.measures, radii)])
    return Proved(
        record.radius, Claim(record.candidate, lambda found: region.reaches(found.part_sizes, bounds, extent), shape)
    )


def _verified(settings: VerifySettings, record: VerdictRecord, parts: Sequence[Deformation]) -> Proved:
    is_proved, ranges = record.status == "proved", settings.ranges
    reaches = [settings.jitter if part.per_point else record.proved_bound for part in parts]
    is_ball = not ranges or (len(ranges) == 1 and sum(ranges[0]) == 0 and not settings.jitter)
    if not (is_proved or record.proved_bound) or not all(reaches):
        return Proved(0.0 if is_ball else None)
    measures = [Measure("box", (True,) * len(part.parameters), reach) for part, reach in zip(parts, reaches)]
    covers = partial(_is_verified, settings, math.inf if is_proved else record.proved_bound)
    return Proved(reaches[0] if is_ball else None, Claim(record.prediction, covers, Shape(measures, False, ranges)))


def _is_verified(settings: VerifySettings, bound: float, found: Attack) -> bool:
    """The proof of jitter is for a cube around each point."""
    parameters, moves = np.split(np.array(found.parameters), [len(settings.ranges)])
    in_range = all(
        low <= value <= high and abs(value) < bound for value, (low, high) in zip(parameters, settings.ranges)
    )
    return in_range and bool((np.abs(moves) <= settings.jitter).all())
