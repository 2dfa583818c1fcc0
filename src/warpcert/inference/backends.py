"""The ways to get a network's logits: one reference, which defines its votes, and shortcuts, which are audited."""

import logging
from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from warpcert import assumptions, ops
from warpcert.inference.batching import Batcher
from warpcert.inference.randomness import Generators
from warpcert.models import Network
from warpcert.ops.fused import fuse

log = logging.getLogger(__name__)


class Backend(ABC):
    #: The least margin that it is trusted with, as a share of the largest logit, however well an object's draws go.
    least_tolerance: ClassVar[float] = 0.0

    def __init__(self, network: Network, batcher: Batcher, dtype: torch.dtype = torch.float32) -> None:
        self.network, self.batcher, self.dtype = network, batcher, dtype
        self._reported = False

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def name(self) -> str:
        return self.precision

    def report_drop(self, reason: str) -> None:
        """Say, once, that this shortcut is not being used."""
        if not self._reported:
            log.warning(f"The {self.name} fast path {reason}; a slower, more exact one does those.")
        self._reported = True

    @abstractmethod
    def logits(self, clouds: Tensor, keys: np.ndarray) -> Tensor:
        """Float32 (clouds, classes). Only a network that is itself random reads the draws' `keys`."""


class Reference(Backend):
    """One of warpcert's networks in float32, layer by layer, on PyTorch's own operations."""

    #: The network has been seen to draw random numbers.
    random = False

    def logits(self, clouds: Tensor, keys: np.ndarray) -> Tensor:
        return self.batcher.map(self.forward, clouds)

    def forward(self, clouds: Tensor) -> Tensor:
        with ops.reference_only():
            return self.network(clouds)


class UsersReference(Reference):
    """A module that warpcert did not build, as it is. Nothing is known of it, so it is watched while it runs."""

    def __init__(self, network: Network, batcher: Batcher) -> None:
        super().__init__(network, batcher)
        self.generators = Generators(batcher.device)
        #: One for the probe clouds, and one for the user's own.
        self._full_checks_left = 2

    def logits(self, clouds: Tensor, keys: np.ndarray) -> Tensor:
        if not self.random:
            before = self.generators.state()
            logits = super().logits(clouds, keys)
            if self.generators.state() == before:
                self._check_batches(clouds, logits)
                return logits
            self.generators.restore(before)
            self.random = True
            log.warning(
                "The model draws random numbers, so it gets one cloud a call, seeded by that draw. This is slower."
            )
            assumptions.check_repeatable(lambda some: self._one_by_one(some, keys), clouds[:4])
        return self._one_by_one(clouds, keys)

    def _check_batches(self, clouds: Tensor, logits: Tensor) -> None:
        """In full at first, and again whenever a call's last cloud gets other logits alone."""
        if len(clouds) == 1 and not self._full_checks_left:
            return
        size = self.batcher.size(clouds.shape[1])
        with self.generators.borrowed():
            if self._full_checks_left or assumptions.logits_differ(self._seeded(clouds[-1:]), logits[-1:]):
                assumptions.check_independent(self._seeded, clouds[-size:])
        self._full_checks_left = max(0, self._full_checks_left - 1)

    def _seeded(self, clouds: Tensor, key: int = 0) -> Tensor:
        self.generators.seed(key)
        return self.forward(clouds).float()

    def _one_by_one(self, clouds: Tensor, keys: np.ndarray) -> Tensor:
        """One random choice for a whole batch would make its votes rise and fall together."""
        with self.generators.borrowed():
            return torch.cat([self._seeded(cloud, key) for cloud, key in zip(clouds.split(1), keys.tolist())])


class Fused(Backend):
    """Batch norm folded in, compiled kernels, and products in `dtype`."""

    @cached_property
    def fused(self) -> torch.nn.Module:
        return self.build()

    def build(self) -> torch.nn.Module:
        return fuse(self.network, self.dtype)

    def logits(self, clouds: Tensor, keys: np.ndarray) -> Tensor:
        return self.batcher.map(self.fused, clouds)


class Autocast(Backend):
    """A user's module with its products in `dtype`."""

    def logits(self, clouds: Tensor, keys: np.ndarray) -> Tensor:
        with torch.autocast(clouds.device.type, self.dtype):
            return self.batcher.map(self.network, clouds)
