"""The smoothed classifier: the class that a network gives most often under a smoothing's noise."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from warpcert.certification import polls
from warpcert.certification.certificate import Certificate, Procedure
from warpcert.certification.voting import run_polls
from warpcert.data import Cloud, as_cloud
from warpcert.errors import WarpcertError
from warpcert.models.inference import Classifier
from warpcert.naming import Numbers
from warpcert.smoothing import Extent, Smoothing


class SmoothedClassifier:
    def __init__(
        self,
        model: nn.Module,
        smoothing: Smoothing,
        *,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        precision: str = "auto",
    ) -> None:
        self.classifier, self.smoothing = Classifier(model, device, batch_size, precision), smoothing

    def certify(
        self,
        cloud: Any,
        samples: int = 1000,
        alpha: float = 0.001,
        seed: int = 0,
        *,
        selection_samples: int = 100,
        radius: Numbers | None = None,
        index: int = 0,
    ) -> Certificate:
        """Find how far `cloud` can be deformed without changing the smoothed class. Wrong with probability at most α.

        With `radius`, ask only whether that holds, in as few of the `samples` as it takes.
        `index` gives the noise that the object at that place in a dataset gets.
        """
        asked = None if radius is None else self.smoothing.per_part("radius", radius)
        procedure = Procedure(samples, selection_samples, alpha, seed, asked)
        procedure.check_can_certify(self.smoothing)
        [[certificate]] = certify_clouds(self.classifier, [self.smoothing], procedure, [as_cloud(cloud)], [index])
        return certificate

    def predict(self, cloud: Any, samples: int = 1000, alpha: float = 0.001) -> int | None:
        """The smoothed class, or None if the vote is too close to call. Wrong with probability at most α."""
        return next(self.predict_all([cloud], samples, alpha))

    def predict_all(self, clouds: Iterable[Any], samples: int = 1000, alpha: float = 0.001) -> Iterator[int | None]:
        """`predict` for clouds of one size, in full batches."""
        Procedure(samples, alpha=alpha)
        if samples < (needed := math.ceil(math.log2(2 / alpha))):
            raise WarpcertError(
                f"{samples} samples cannot decide anything at α = {alpha:g}; at least {needed} are needed"
            )
        asked = ((as_cloud(cloud).points, polls.predict(self.smoothing, samples, alpha)) for cloud in clouds)
        return run_polls(self.classifier, self.smoothing, asked)


def certify_clouds(
    classifier: Classifier,
    smoothings: Sequence[Smoothing],
    procedure: Procedure,
    clouds: Sequence[Cloud],
    indices: Sequence[int],
) -> Iterator[list[Certificate]]:
    """For each cloud in turn, a certificate at each σ. The smoothings differ in σ alone."""
    asked = (
        (cloud.points, polls.certify(smoothings, procedure, index, Extent.of(cloud.points.numpy())))
        for cloud, index in zip(clouds, indices)
    )
    for cloud, certificates in zip(clouds, run_polls(classifier, smoothings[0], asked)):
        yield [replace(certificate, frame=cloud.frame) for certificate in certificates]
