"""Where randomness comes from, and how draws are shared between two noise levels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Draws(NamedTuple):
    #: (draws, dimensions): the noise that all points share, already scaled by σ.
    values: np.ndarray
    #: (draws,): each draw's key for `point_noise`.
    keys: np.ndarray

    def rows(self, chosen: np.ndarray | slice) -> "Draws":
        return Draws(self.values[chosen], self.keys[chosen])

    @classmethod
    def joined(cls, parts: Sequence["Draws"]) -> "Draws":
        return cls(np.concatenate([part.values for part in parts]), np.concatenate([part.keys for part in parts]))


class Law(ABC):
    """A distribution with independent coordinates, each with its own scale."""

    @abstractmethod
    def sample(self, generator: np.random.Generator, scales: np.ndarray, count: int) -> np.ndarray: ...

    @abstractmethod
    def log_ratio(self, values: np.ndarray, own: np.ndarray, other: np.ndarray) -> np.ndarray:
        """For draws at scales `own`, the logarithm of their density there over their density at scales `other`."""

    @abstractmethod
    def standardised(self, uniform: Tensor, normal: Tensor) -> Tensor:
        """Draws at scale 1, made of numbers from elsewhere: uniform ones on [0, 1), or standard normal ones."""

    def move(self, generator: np.random.Generator, values: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Turn independent draws at scales `old` into independent draws at `new`, in place, by a maximal coupling.

        Returns the rows that had to be redrawn.
        """
        waiting = redrawn = self._in_excess(generator, values, old, new)
        while len(waiting):
            proposals = self.sample(generator, new, max(256, len(values) * 5 // 4))
            accepted = self._in_excess(generator, proposals, new, old)[: len(waiting)]
            values[waiting[: len(accepted)]] = proposals.take(accepted, 0)
            waiting = waiting[len(accepted) :]
        return redrawn

    def _in_excess(
        self, generator: np.random.Generator, values: np.ndarray, own: np.ndarray, other: np.ndarray
    ) -> np.ndarray:
        """Some rows, each with probability 1 − min(1, q_other / q_own)."""
        return (generator.standard_exponential(len(values)) < self.log_ratio(values, own, other)).nonzero()[0]


@dataclass(frozen=True)
class GaussianLaw(Law):
    #: Coordinates that always equal their scale. They carry the σ of noise that lies in `point_noise`.
    fixed: tuple[int, ...] = ()

    def sample(self, generator: np.random.Generator, scales: np.ndarray, count: int) -> np.ndarray:
        standard = generator.standard_normal((count, len(scales) - len(self.fixed)))
        for column in self.fixed:
            standard = np.insert(standard, column, 1.0, 1)
        standard *= scales
        return standard

    def log_ratio(self, values: np.ndarray, own: np.ndarray, other: np.ndarray) -> np.ndarray:
        if any(own[column] != other[column] for column in self.fixed):
            return np.full(len(values), np.inf)
        weights, constant = _gaussian_log_ratio(own.tobytes(), other.tobytes())
        return np.square(values).dot(weights) + constant

    def standardised(self, uniform: Tensor, normal: Tensor) -> Tensor:
        is_fixed = torch.tensor([column in self.fixed for column in range(normal.shape[1])])
        return torch.where(is_fixed, torch.ones_like(normal), normal)


@lru_cache(2**10)
def _gaussian_log_ratio(own: bytes, other: bytes) -> tuple[np.ndarray, float]:
    """The weight of each coordinate's square, and the constant. Every object asks for the same ones."""
    own_scales, other_scales = np.frombuffer(own), np.frombuffer(other)
    return 0.5 / other_scales**2 - 0.5 / own_scales**2, float(np.log(other_scales / own_scales).sum())


class UniformLaw(Law):
    def sample(self, generator: np.random.Generator, scales: np.ndarray, count: int) -> np.ndarray:
        return generator.uniform(-1, 1, (count, len(scales))) * scales

    def log_ratio(self, values: np.ndarray, own: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.where((np.abs(values) > other).any(1), np.inf, np.log(other / own).sum())

    def standardised(self, uniform: Tensor, normal: Tensor) -> Tensor:
        return 2 * uniform - 1


def fresh_keys(generator: np.random.Generator, count: int) -> np.ndarray:
    """Keys 2³² apart, so that no two draws' point noise overlaps."""
    return generator.integers(-(2**62), 2**62) + (np.arange(count) << 32)


def splitmix64(counters: Tensor) -> Tensor:
    """Output number `counter` of the SplitMix64 generator (Steele, Lea and Flood, 2014), as signed integers."""
    bits = counters * (0x9E3779B97F4A7C15 - 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(multiplier)
    return bits


def point_noise(keys: Tensor, size: int) -> Tensor:
    """`size` standard normals for each key. Being a function of the key, they can be made on any device."""
    offsets = torch.arange(size, device=keys.device)
    noise = torch.empty(len(keys), size, dtype=torch.float32, device=keys.device)
    rows = max(1, (2**16 if keys.is_cpu else 2**24) // size)
    for some_keys, some_noise in zip(keys.split(rows), noise.split(rows)):
        bits = splitmix64(some_keys[:, None] + offsets).bitwise_right_shift_(12)
        uniform = bits.double().add_(0.5).mul_(2.0**-51)  # On (−1, 1).
        some_noise.copy_(uniform.erfinv_())
    return noise.mul_(math.sqrt(2))


def row_choices(keys: np.ndarray, count: int) -> np.ndarray:
    """`count` uniform numbers on [0, 1) for each key, from counters that `point_noise` does not reach."""
    bits = splitmix64(torch.from_numpy(keys)[:, None] + (2**31 + torch.arange(count))).numpy()
    return (bits.view(np.uint64) >> np.uint64(11)) * 2.0**-53
