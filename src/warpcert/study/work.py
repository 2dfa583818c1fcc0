"""Doing a piece of a job, wherever that happens, and the rows that come of it."""

import json
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import torch

from warpcert.certification import certify_clouds
from warpcert.certification.polls import rival_votes
from warpcert.data import Dataset
from warpcert.models import Network
from warpcert.models.inference import Classifier
from warpcert.study.jobs import Smoothings
from warpcert.verification import Question, Verifier


class CertificateRow(NamedTuple):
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


class VerdictRow(NamedTuple):
    object: int
    prediction: int
    status: str
    proved_bound: float
    #: JSON: parameters, or null.
    counterexample: str
    counterexample_class: int | None
    boxes: int


Row = CertificateRow | VerdictRow
ROW_TYPES: dict[str, Any] = {"certify": CertificateRow, "verify": VerdictRow}


class Piece(NamedTuple):
    """Some of a job's objects, with all but the network that is needed to do them."""

    job: int
    model_hash: str
    task: Smoothings | Question
    data: Dataset
    precision: str
    batch_size: int | None


Finished = Generator[tuple[Piece, list[Row]], None, None]


class Worker:
    """Does pieces on one device, and keeps the last network's inference plan."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._last: dict[tuple[str, str, int | None], Classifier] = {}

    def __call__(
        self, piece: Piece, network: Network, on_votes: Callable[[int], None] = lambda count: None
    ) -> list[Row]:
        data = piece.data
        if isinstance(piece.task, Question):
            verifier = Verifier(network, piece.task, self.device, piece.batch_size, piece.precision)
            return [
                VerdictRow(
                    index,
                    v.prediction,
                    v.status,
                    v.proved_bound,
                    json.dumps(v.counterexample),
                    v.counterexample_class,
                    v.boxes,
                )
                for index, v in zip(data.indices, verifier.run(cloud.points for cloud in data.clouds))
            ]
        key = (piece.model_hash, piece.precision, piece.batch_size)
        if key not in self._last:
            self._last = {key: Classifier(network, self.device, piece.batch_size, piece.precision)}
        classifier = self._last[key]
        classifier.on_votes = on_votes
        certified = certify_clouds(classifier, piece.task.levels, piece.task.procedure, data.clouds, data.indices)
        return [
            CertificateRow(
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
                clean_prediction=clean,
                precision=classifier.precision,
                counts=json.dumps(certificate.votes, sort_keys=True, separators=(",", ":")),
            )
            for index, clean, certificates in zip(data.indices, classifier(data.points).tolist(), certified)
            for level, certificate in enumerate(certificates)
        ]
