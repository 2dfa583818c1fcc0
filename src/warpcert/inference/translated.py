"""The reference for a user's network that was read as a PointNet."""

import logging

import numpy as np
from torch import Tensor

from warpcert import assumptions
from warpcert.checkpoints.graph import Unreadable
from warpcert.inference.backends import Reference
from warpcert.inference.batching import Batcher
from warpcert.models import Network
from warpcert.models.folded import FoldedPointNet

log = logging.getLogger(__name__)

#: One cloud in so many also goes through the user's network, which is several times slower.
_COMPARED = 16


class Translated(Reference):
    """The PointNet's plain layers, for as long as they agree with the `real` network. From then on, that itself."""

    def __init__(self, twin: Network, batcher: Batcher, pointnet: FoldedPointNet, real: Reference) -> None:
        super().__init__(twin, batcher)
        self.pointnet, self.real, self.agrees = pointnet, real, True

    def logits(self, clouds: Tensor, keys: np.ndarray) -> Tensor:
        if self.agrees:
            logits, some = super().logits(clouds, keys), slice(None, None, _COMPARED)
            try:
                assumptions.check_translation(logits[some].cpu().numpy(), self._real(clouds[some], keys[some]).numpy())
                return logits
            except Unreadable:
                log.warning("The model differs from the PointNet that was read from it, so it is run as it is.")
                self.agrees = False
        return self._real(clouds, keys)

    def _real(self, clouds: Tensor, keys: np.ndarray) -> Tensor:
        return self.pointnet.as_logits(self.real.logits(clouds, keys).cpu(), clouds).float()
