"""The stored form of each kind of result, and of the objects that results are about."""

import io
import json
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from warpcert import __version__
from warpcert.features import width_of
from warpcert.smoothing.confidence import rival_votes

if TYPE_CHECKING:
    from warpcert.attacks import Attack
    from warpcert.certification.certificate import Certificate
    from warpcert.data.cloud import Cloud
    from warpcert.verification.question import Verdict

#: A run keeps its whole scans, to be audited and attacked by itself, if they come to this many bytes or less.
KEPT_SCANS = 2**26


class CertificateRecord(NamedTuple):
    object: int
    #: The place of its σ in the job's grid.
    level: int
    candidate: int
    votes: int
    rival_votes: int
    samples: int
    evaluations: int
    p_lower: float
    p_rival: float
    radius: float
    clean_prediction: int
    precision: str
    #: JSON: the votes for each class.
    counts: str
    #: The version of warpcert that made it.
    writer: str = __version__

    @classmethod
    def of(cls, certificate: "Certificate", index: int, level: int, clean_prediction: int) -> "CertificateRecord":
        return cls(
            object=index,
            level=level,
            candidate=certificate.candidate,
            votes=certificate.votes.get(certificate.candidate, 0),
            rival_votes=rival_votes(certificate.votes, certificate.candidate),
            samples=certificate.samples,
            evaluations=certificate.evaluations,
            p_lower=certificate.bounds.top,
            p_rival=certificate.bounds.rival,
            radius=certificate.radius,
            clean_prediction=clean_prediction,
            precision=certificate.precision,
            counts=json.dumps(certificate.votes, sort_keys=True, separators=(",", ":")),
        )


class VerdictRecord(NamedTuple):
    object: int
    prediction: int
    status: str
    proved_bound: float
    #: JSON: parameters, or null.
    counterexample: str
    counterexample_class: int | None
    boxes: int
    writer: str = __version__
    #: JSON: under jitter, how the counterexample moves each point; or null.
    counterexample_moves: str = "null"

    @classmethod
    def of(cls, verdict: "Verdict", index: int) -> "VerdictRecord":
        moves = verdict.counterexample_moves
        return cls(
            object=index,
            prediction=verdict.prediction,
            status=verdict.status,
            proved_bound=verdict.proved_bound,
            counterexample=json.dumps(verdict.counterexample),
            counterexample_class=verdict.counterexample_class,
            boxes=verdict.boxes,
            counterexample_moves=json.dumps(None if moves is None else moves.tolist()),
        )


class AttackRecord(NamedTuple):
    object: int
    #: Before the attack; None if the vote was too close to call.
    prediction: int | None
    #: None, like the class, if nothing was found.
    size: float | None
    attacked_class: int | None
    #: JSON, each: the deformation's parameters and its parts' sizes; the `Edit`; the confirming votes and their `Test`.
    parameters: str
    part_sizes: str
    edit: str
    counts: str
    test: str
    evaluations: int
    #: What was proved of the object, in the norm of `size`; and whether the find is inside the proved set.
    certified_radius: float | None
    inside: int
    writer: str = __version__

    @classmethod
    def of(cls, attack: "Attack", index: int, certified_radius: float | None, inside: bool) -> "AttackRecord":
        return cls(
            object=index,
            prediction=attack.clean_prediction,
            size=None if attack.prediction is None else float(attack.size),
            attacked_class=attack.prediction,
            parameters=json.dumps(attack.parameters),
            part_sizes=json.dumps(attack.part_sizes),
            edit=json.dumps(attack.edit._asdict()),
            counts=json.dumps(attack.votes, sort_keys=True),
            test=json.dumps(attack.test and attack.test._asdict()),
            evaluations=attack.evaluations,
            certified_radius=certified_radius,
            inside=int(inside),
        )


Record = CertificateRecord | VerdictRecord | AttackRecord


class StoredObject(NamedTuple):
    name: str
    label: int | None
    #: JSON.
    frame: str | None
    #: Rows of little-endian float32: x, y and z, then the frame's features.
    blob: bytes
    #: A whole scan in NumPy's format, if the run keeps it.
    scan: bytes | None = None

    @classmethod
    def of(cls, cloud: "Cloud", label: int | None) -> "StoredObject":
        name = cloud.name.encode(errors="replace").decode()
        scan = io.BytesIO()
        if cloud.whole is not None and cloud.whole.nbytes <= KEPT_SCANS:
            np.save(scan, cloud.whole)
        points = cloud.points.numpy().astype("<f4").tobytes()
        return cls(name, label, json.dumps(cloud.frame.to_json()), points, scan.getvalue() or None)

    @property
    def whole(self) -> np.ndarray | None:
        return np.load(io.BytesIO(self.scan), allow_pickle=False) if self.scan else None

    @property
    def rows(self) -> np.ndarray:
        features = tuple(json.loads(self.frame or "{}").get("features", ()))
        return np.frombuffer(self.blob, "<f4").reshape(-1, width_of(features)).copy()

    @property
    def points(self) -> np.ndarray:
        return self.rows[:, :3]
