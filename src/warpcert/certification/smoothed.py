"""The smoothed classifier: the class that a network gives most often under a smoothing's noise."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from warpcert import assumptions
from warpcert.certification.algorithms import prediction_looks
from warpcert.certification.certificate import Certificate, Prediction, check_can_certify
from warpcert.certification.groups import certify_clouds, predict_clouds
from warpcert.certification.procedure import Procedure
from warpcert.data.cloud import DEFAULT_POINTS, Cloud, as_cloud
from warpcert.data.scan import Scan, as_scan
from warpcert.errors import WarpcertError, whole_number
from warpcert.inference import Classifier
from warpcert.smoothing.smoothing import Smoothing
from warpcert.smoothing.source import check_proportion, extent_of
from warpcert.units import Numbers

_AT_ONCE = 256


class SmoothedClassifier(nn.Module):
    """The classifier that certificates are about. Calling it predicts.

    Args:
        model: From `load_model`, or any module. One of warpcert's own is copied; yours is run in place, in eval mode.
        smoothing: From `smoothing_for`.
        device: Where the network runs. Default: a GPU, if there is one.
        batch_size: Clouds evaluated at once. It changes no result.
        precision: `auto`, `bfloat16` or `float16` for a fast path under audit, or `float32` for none.
    """

    def __init__(
        self,
        model: nn.Module,
        smoothing: Smoothing,
        *,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        precision: str = "auto",
    ) -> None:
        if not isinstance(smoothing, Smoothing):
            raise WarpcertError(f"a smoothing comes from smoothing_for, and is not a {type(smoothing).__name__}")
        super().__init__()
        self._options = {"batch_size": batch_size, "precision": precision}
        self._classifier: Classifier | None = Classifier(model, device, batch_size, precision)
        self.model, card = self._classifier.network, self._classifier.card
        self.smoothing = smoothing.fitted(card.points or DEFAULT_POINTS, card.normalization, card.features)
        # It follows `to`, even where the model has no weights.
        self.register_buffer("_place", torch.empty(0, device=self._classifier.device), persistent=False)
        self.register_load_state_dict_post_hook(_forget_classifier)
        self.training = False

    @property
    def classifier(self) -> Classifier:
        """Made again once the module has been moved, copied or given other weights."""
        device = self.get_buffer("_place").device
        if self._classifier is None or self._classifier.device != device:
            self._classifier = Classifier(self.model, device, **self._options)  # type: ignore[arg-type]
        return self._classifier

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_classifier": None}

    def forward(self, clouds: Any, samples: int = 1000, alpha: float = 0.001) -> Tensor:
        """`predict` as a tensor of classes, with −1 where it abstains.

        Args:
            clouds: One cloud or scan, or a batch or list of them.
            samples: As for `predict`.
            alpha: As for `predict`.
        """
        single = isinstance(clouds, Cloud | Scan) or getattr(clouds, "ndim", None) == 2
        answers = self.predict_all([clouds] if single else clouds, samples, alpha)
        classes = torch.tensor([-1 if answer is None else answer for answer in answers], device=self.classifier.device)
        return classes[0] if single else classes

    def certify(
        self,
        cloud: Any,
        samples: int = 1000,
        alpha: float = 0.001,
        seed: int = 0,
        *,
        selection_samples: int = 100,
        radius: Numbers | None = None,
        added: int = 0,
        deleted: int = 0,
        index: int = 0,
    ) -> Certificate:
        """Find how far a cloud can be deformed without changing the smoothed class.

        Args:
            cloud: A `Cloud`, or for a whole-scan smoothing a `Scan`; or a tensor or array (points, 3), taken as it is.
            samples: Noisy copies that vote.
            alpha: The chance, at most, that the certificate is wrong.
            seed: Decides the noise.
            selection_samples: Noisy copies that choose the class first.
            radius: Ask only whether this holds, in as few of the samples as it takes. One size for each part.
            added: For a whole scan, all that is certified must hold with this many points added anywhere.
            deleted: And with this many deleted.
            index: Use the noise that the object at this place in a dataset gets.
        """
        asked = None if radius is None else self.smoothing.asked_sizes(radius)
        edits, taken = self.smoothing.checked_edits(added, deleted), self.taken(cloud)
        procedure = Procedure(samples, selection_samples, alpha, seed, asked, edits=edits)
        check_can_certify(self.smoothing, procedure, extent_of(taken, self.smoothing))
        indices = [whole_number("index", index, 0, 2**63)]
        [[certificate]] = certify_clouds(self.classifier, [self.smoothing], procedure, [taken], indices)
        return certificate

    def predict(self, cloud: Any, samples: int = 1000, alpha: float = 0.001) -> int | None:
        """The smoothed class, or None if the vote is too close to call. The noise is fresh.

        Args:
            cloud: As for `certify`.
            samples: The most noisy copies to use. A clear case takes 16.
            alpha: The chance, at most, that the answer is another class than the smoothed classifier's.
        """
        return next(self.predict_all([cloud], samples, alpha))

    def predict_all(self, clouds: Iterable[Any], samples: int = 1000, alpha: float = 0.001) -> Iterator[int | None]:
        """`predict` for many clouds, in full batches.

        Args:
            clouds: Each as for `certify`. They may differ in size.
            samples: As for `predict`.
            alpha: As for `predict`.
        """
        return (answer.prediction for answer in self.poll_all(clouds, samples, alpha))

    def poll_all(self, clouds: Iterable[Any], samples: int = 1000, alpha: float = 0.001) -> Iterator[Prediction]:
        """`predict_all` with the evidence: each answer has its `prediction`, and its `votes` by class.

        Args:
            clouds: As for `predict_all`.
            samples: As for `predict`.
            alpha: As for `predict`.
        """
        procedure, inputs = Procedure(samples, alpha=alpha), map(self.taken, clouds)
        prediction_looks(procedure)  # Refuses too few samples now, not at the first answer.
        batches = iter(lambda: list(islice(inputs, _AT_ONCE)), [])
        return (
            answer for some in batches for answer in predict_clouds(self.classifier, self.smoothing, procedure, some)
        )

    def taken(self, given: Any) -> Cloud:
        """An object as this classifier reads it, after its checks.

        Args:
            given: As `cloud` is for `certify`.
        """
        if self.smoothing.whole_scan:
            cloud = as_scan(given, features=self.smoothing.features).as_cloud(1, "sphere")
            check_proportion(self.smoothing, cloud)
            return cloud
        if isinstance(given, Scan):
            raise WarpcertError("a Scan needs a smoothing made with whole_scan=True; for this one, use load_cloud")
        cloud = as_cloud(given, self.smoothing.features)
        assumptions.check_scale(cloud.points, self.classifier.card, on_purpose=isinstance(given, Cloud))
        return cloud


def _forget_classifier(smoothed: SmoothedClassifier, _: object) -> None:
    smoothed._classifier = None
