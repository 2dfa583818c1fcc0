"""A job is one task, for one model on one dataset."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from warpcert.data.dataset import Dataset
from warpcert.errors import WarpcertError
from warpcert.inference import Classifier
from warpcert.models import Network
from warpcert.runs.settings import Labels, Part, Settings
from warpcert.tasks import Task

#: With fewer objects than this, low accuracy may be bad luck.
_ENOUGH_TO_JUDGE = 8
_JUDGED = 256
_LENGTH_UNITS = {"sphere": "object radii", "cube": "object half-widths", "none": "units of the model's input"}


@dataclass(frozen=True, eq=False)
class Job:
    labels: Labels
    network: Network
    #: As the network expects it.
    data: Dataset
    task: Task
    batch_size: int | None = None
    weights_per_sigma: bool = False

    @classmethod
    def of(cls, model_name: str, network: Network, data: Dataset, task: Task, batch_size: int | None = None) -> Self:
        return cls(Labels(model_name, data.name), network, data, task.suited_to(data), batch_size)

    @property
    def cost(self) -> float:
        """Roughly what one object takes, in points through a PointNet."""
        return self.data.size * self.task.cost(self.network)

    def settings(self, classifier: Classifier) -> Settings:
        identity, deformation = classifier.identity(self.data.size), self.task.deformation
        return self.task.settings(
            labels=self.labels,
            model_hash=identity.hash,
            model_behaviour=identity.behaviour,
            weights_per_sigma=self.weights_per_sigma,
            data_hash=self.data.fingerprint,
            objects=len(self.data),
            points=self.data.size,
            features=self.data.features,
            classes=self.data.classes,
            length_unit=_LENGTH_UNITS[self.data.normalization],
            parts=Part.each_of(deformation),
            geometry=deformation.behaviour(),
        )

    def check_fit(self, classifier: Classifier, allow_low_accuracy: bool) -> None:
        """Stop a run whose model and data plainly do not belong together, before it spends hours on them."""
        data, model, classes = self.data, self.labels.model, classifier.classes(self.data.size)
        if not data.labelled:
            return
        lowest, highest = min(np.array(data.labels)), max(np.array(data.labels))
        counting = " Its labels seem to count from 1, and must count from 0." if lowest >= 1 else ""
        if highest >= classes:
            hint = counting if highest == classes else ""
            raise WarpcertError(f"{data.name} has a label {highest}, but {model} has only {classes} classes.{hint}")
        sample = data.subset(range(0, len(data), -(-len(data) // _JUDGED)))
        if allow_low_accuracy or len(sample) < _ENOUGH_TO_JUDGE:
            return
        answers, labels = classifier(sample.points), np.array(sample.labels)
        accuracy, least = float(np.mean(answers == labels)), 1 / classes + 0.25 * (1 - 1 / classes)
        if accuracy < least:
            hint = counting if np.mean(answers == labels - 1) >= least else ""
            raise WarpcertError(
                f"{model} gets only {accuracy:.0%} of {data.name} right, near chance ({1 / classes:.0%}).{hint} "
                "Likely causes: the up axis (--up, --model-up), the class order (--classes), the normalisation "
                "(--no-normalize) or --points. See `warpcert inspect`; --allow-low-accuracy goes on anyway"
            )
