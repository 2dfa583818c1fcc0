"""From a stored job back to the objects and the task that made it."""

import json
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from warpcert.attacks.attacker import NO_DEFORMATION, Attacker
from warpcert.data.cloud import Cloud
from warpcert.data.dataset import Dataset
from warpcert.data.frame import Frame
from warpcert.deformations import DEFORMATIONS, PAPER_NAMES, Deformation, deformation_for
from warpcert.deformations.deformation import compose
from warpcert.errors import WarpcertError, blame
from warpcert.features import Features
from warpcert.inference import Classifier
from warpcert.models import Card
from warpcert.runs.jobs import StoredJob
from warpcert.runs.records import StoredObject
from warpcert.runs.settings import (
    AttackSettings,
    CertifySettings,
    NoiseSettings,
    Part,
    Settings,
    VerifySettings,
    geometries_agree,
    models_agree,
)
from warpcert.smoothing.smoothing import Smoothing
from warpcert.specs import DataSpec
from warpcert.tasks.certify import Certify
from warpcert.tasks.task import Task
from warpcert.tasks.verify import Verify
from warpcert.verification.question import STILL, Question


@dataclass(frozen=True)
class Given:
    """What a run may lack: scans that are too large to keep, and a user's code, which no file may name."""

    data: DataSpec | None = None
    deformation: Deformation | None = None

    @classmethod
    def of(cls, data: DataSpec | None, deformation: str | Deformation | None) -> "Given":
        return cls(data, None if deformation is None else deformation_for(deformation))

    def deformation_of(self, settings: Settings) -> Deformation | None:
        if isinstance(settings, VerifySettings) and not settings.ranges:
            return STILL
        given = (NO_DEFORMATION, *(self.deformation.components if self.deformation else ()))
        # Format 1 kept one digest at most, and had only the paper's deformations built in: any other name is a user's.
        built_in = DEFORMATIONS if settings.geometry[1:] else {name: DEFORMATIONS[name] for name in PAPER_NAMES}
        known = built_in | {part.name: part for part in given}
        parts = [known[part.name] for part in settings.parts if part.name in known]
        if len(parts) < len(settings.parts):
            return None
        return compose(parts) if len(parts) > 1 else parts[0]

    def required_deformation(self, settings: Settings) -> Deformation:
        deformation = self.deformation_of(settings)
        if deformation is None:
            raise WarpcertError(f"say where {settings.deformation} is defined, with --deformation package.module:name")
        if not geometries_agree(deformation.behaviour(), settings.geometry):
            raise WarpcertError(f"{deformation.name} has changed since the run was made")
        return deformation

    def objects_of(self, job: StoredJob[Any], card: Card, source: Settings | None = None) -> Dataset:
        """Those that the job has results for. If it took them from another job, that is their `source`."""
        data, settings = stored_data(job), source or job.settings
        if data is None:
            assert isinstance(settings, NoiseSettings)
            if self.data is None:
                raise WarpcertError(
                    f"the scans of {settings.labels.dataset} are too large for a run to keep; give them as INPUT, "
                    "with the data options that they were certified with"
                )
            reading = replace(self.data, limit=settings.objects, seed=settings.procedure.seed)
            data = reading.load_for(card, settings.whole_scan)
            if data.fingerprint != settings.data_hash:
                raise WarpcertError(f"these are not the scans of {settings.title}, or were read with other options")
        done = set(job.rows["object"].tolist())
        return data.subset(place for place in np.argsort(data.indices).tolist() if data.indices[place] in done)


def stored_data(job: StoredJob[Any]) -> Dataset | None:
    """None if the run did not keep its scans."""
    settings, objects = job.settings, job.objects
    with blame(settings.title):
        clouds = list(map(_cloud, objects.values()))
    if any(cloud.frame.scan and cloud.whole is None for cloud in clouds):
        return None
    labels = [stored.label for stored in objects.values()]
    return Dataset(clouds, labels, list(objects), settings.classes, name=settings.labels.dataset)


def _cloud(stored: StoredObject) -> Cloud:
    frame = Frame.from_json(json.loads(stored.frame or ""))
    return Cloud(torch.from_numpy(stored.rows), frame, stored.name, stored.whole)


def is_about(classifier: Classifier, settings: Settings) -> bool:
    try:
        identity = classifier.identity(settings.points)
    except WarpcertError:  # It does not even run on clouds of that size.
        return False
    return identity.hash == settings.model_hash and models_agree(identity.behaviour, settings.model_behaviour)


def jobs_about(classifier: Classifier, jobs: list[StoredJob[Any]]) -> list[StoredJob[Any]]:
    classifier.probe_logits(classifier.card.points or jobs[0].settings.points)  # A faulty model gets its own error.
    own = [job for job in jobs if is_about(classifier, job.settings)]
    if not own:
        raise WarpcertError("the run is about other weights or code, and says nothing about this model")
    return own


def _smoothings(settings: NoiseSettings, deformation: Deformation, features: Features) -> tuple[Smoothing, ...]:
    shared = settings.protocol, settings.whole_scan, features
    return tuple(Smoothing(deformation, sigma, *shared) for sigma in settings.sigmas)


def certify_task(settings: CertifySettings, deformation: Deformation, features: Features) -> Certify:
    levels = _smoothings(settings, deformation, features)
    return Certify(levels, settings.procedure, settings.precision, settings.alpha_split)


def attacker_of(settings: AttackSettings, deformation: Deformation, features: Features) -> Attacker:
    smoothing = next(iter(_smoothings(settings, deformation, features)), None)
    return Attacker(deformation, smoothing, settings.procedure, settings.edit, settings.max_size)


def verify_task(settings: VerifySettings, deformation: Deformation) -> Verify:
    question = Question(deformation, settings.ranges, settings.tolerance, settings.budget, settings.jitter)
    return Verify(question, settings.precision)


def settings_of(task: Task, stored: Settings) -> Settings:
    """What this task would record, for the stored job's model and data."""
    shared = {own.name: getattr(stored, own.name) for own in fields(Settings) if own.name != "precision"}
    return task.settings(**shared | {"parts": Part.each_of(task.deformation), "geometry": task.deformation.behaviour()})
