"""Doing a piece of a job on a device, wherever that is."""

from collections.abc import Callable, Generator
from typing import NamedTuple

import torch

from warpcert.data.dataset import Dataset
from warpcert.inference import Classifier
from warpcert.models import Network
from warpcert.runs.records import Record
from warpcert.tasks import Task


class Piece(NamedTuple):
    """Some of a job's objects, with all but the network that is needed to do them."""

    job: int
    task: Task
    data: Dataset
    batch_size: int | None


Finished = Generator[tuple[Piece, list[Record]], None, None]


class Worker:
    """Keeps the last network ready. It knows a network as the very object, never by a hash."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._ready: dict[tuple[Network, str, int | None], Classifier] = {}

    def classifier(self, network: Network, task: Task, batch_size: int | None) -> Classifier:
        wanted = network, task.vote_precision, batch_size
        if wanted not in self._ready:
            self._ready = {wanted: Classifier(network, self.device, batch_size, task.vote_precision)}
        return self._ready[wanted]

    def do(self, piece: Piece, network: Network, on_votes: Callable[[int], None] = lambda count: None) -> list[Record]:
        classifier = self.classifier(network, piece.task, piece.batch_size)
        classifier.on_votes = on_votes
        return piece.task.run(classifier, piece.data)
