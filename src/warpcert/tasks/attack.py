"""Attack each object, and where something was proved of it, hold the find against that."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from warpcert.attacks import Attacker, Claim
from warpcert.attacks.changes import Edit
from warpcert.data.axes import from_z_up
from warpcert.data.cloud import Cloud
from warpcert.data.dataset import Dataset
from warpcert.deformations import Deformation
from warpcert.inference import Classifier
from warpcert.models import Network
from warpcert.runs.records import AttackRecord, Record
from warpcert.runs.settings import AttackSettings, NoiseSettings, Settings
from warpcert.smoothing.whole_scan import WholeScan
from warpcert.tasks.certify import Certify
from warpcert.tasks.task import Task


class Proved(NamedTuple):
    #: In the attack's norm; None where the proved set is no ball in that.
    radius: float | None
    claim: Claim | None = None


@dataclass(frozen=True)
class FindAttacks(Task):
    attacker: Attacker
    precision: str = "auto"
    #: The job whose results are attacked, what it proved of each object, and how many results are attacked in all.
    against: Settings | None = None
    proved: Mapping[int, Proved] = field(default_factory=dict)
    among: int = 1

    title = "Attacking"

    @property
    def deformation(self) -> Deformation:
        return self.attacker.deformation

    @property
    def vote_precision(self) -> str:
        return self.precision

    @property
    def whole_scan(self) -> WholeScan | None:
        return self.attacker.smoothing.whole_scan if self.attacker.smoothing else None

    def check(self, classifier: Classifier, data: Dataset) -> None:
        for cloud in data.clouds:
            self.attacker.check(classifier, cloud, self.among)

    def settings(self, **shared: Any) -> AttackSettings:
        attacker = self.attacker
        if self.against:
            shared["length_unit"] = self.against.length_unit
        if attacker.smoothing:
            smoothed = Certify((attacker.smoothing,), attacker.procedure, self.precision).settings(**shared)
            shared = {own.name: getattr(smoothed, own.name) for own in fields(NoiseSettings)}
        else:
            shared |= {"smoothing": "none", "protocol": "default", "guarantee": "input", "noises": (), "sigmas": ()}
        shared |= {"norm": attacker.norm, "procedure": attacker.procedure}
        return AttackSettings(
            **shared,
            edit=attacker.edit,
            max_size=attacker.max_size,
            against=self.against.digest if self.against else None,
            among=self.among,
        )

    def cost(self, network: Network) -> float:
        return network.relative_cost * (3 * self.attacker.procedure.samples if self.attacker.smoothing else 1000)

    def run(self, classifier: Classifier, data: Dataset) -> list[Record]:
        records: list[Record] = []
        for index, cloud in zip(data.indices, data.clouds):
            radius, claim = self.proved.get(index, Proved(None))
            found = self.attacker.run(classifier, cloud, index, claim and replace(claim, among=self.among))
            inside = claim is not None and found.prediction is not None and claim.covers(found)
            records.append(AttackRecord.of(found, index, radius, inside))
        return records

    def changed_points(self, cloud: Cloud, record: AttackRecord) -> np.ndarray:
        """A cloud as the network got it; a whole scan in its file's own units and axes, ready for `predict --run`."""
        subject, (edit, parameters) = self.attacker.subject(cloud), change_of(record)
        points = subject.points_of(subject.changed(edit, self.deformation, parameters)).numpy()
        return from_z_up(points, cloud.frame.up, cloud.frame.features) if subject.whole_scan else points


def change_of(record: AttackRecord) -> tuple[Edit, list[float]]:
    return Edit(**json.loads(record.edit)), json.loads(record.parameters)
