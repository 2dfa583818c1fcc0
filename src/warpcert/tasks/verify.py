"""Prove or refute, for each object, that the network itself keeps its class."""

from dataclasses import dataclass
from typing import Any

from warpcert.data.dataset import Dataset
from warpcert.deformations import Deformation
from warpcert.inference import Classifier
from warpcert.models import Network
from warpcert.runs.records import Record, VerdictRecord
from warpcert.runs.settings import VerifySettings
from warpcert.tasks.task import Task
from warpcert.verification import Question, Verifier


@dataclass(frozen=True)
class Verify(Task):
    question: Question
    precision: str = "auto"

    title = "Verifying"

    @property
    def deformation(self) -> Deformation:
        return self.question.deformation

    def check(self, classifier: Classifier, data: Dataset) -> None:
        self._verifier(classifier).prepare(data.size)

    def settings(self, **shared: Any) -> VerifySettings:
        question = self.question
        return VerifySettings(
            **shared,
            precision=self.precision,
            ranges=question.ranges,
            tolerance=question.tolerance,
            budget=question.budget,
            jitter=question.jitter,
        )

    def cost(self, network: Network) -> float:
        return 500 * 4 ** len(self.question.ranges)

    def run(self, classifier: Classifier, data: Dataset) -> list[Record]:
        verdicts = self._verifier(classifier).run(cloud.points for cloud in data.clouds)
        return [VerdictRecord.of(verdict, index) for index, verdict in zip(data.indices, verdicts)]

    def _verifier(self, classifier: Classifier) -> Verifier:
        return Verifier(classifier, self.question, batch_size=classifier.batcher.batch_size, precision=self.precision)
