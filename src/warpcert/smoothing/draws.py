"""Where randomness comes from, and how draws are shared between two noise levels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: From (draws, dimensions) to (draws,).
LogRatio = Callable[[np.ndarray], np.ndarray]


class Draws(NamedTuple):
    #: (draws, dimensions): the noise that all points share, already scaled by σ.
    values: np.ndarray
    #: (draws,): each draw's key for `point_noise`.
    keys: np.ndarray

    def rows(self, chosen: np.ndarray | slice) -> "Draws":
        values = self.values[chosen] if isinstance(chosen, slice) else self.values.take(chosen, 0)
        return Draws(values, self.keys[chosen])

    @classmethod
    def joined(cls, parts: Sequence["Draws"]) -> "Draws":
        return cls(np.concatenate([part.values for part in parts]), np.concatenate([part.keys for part in parts]))


class Law(ABC):
    """A distribution with independent coordinates, each with its own scale."""

    @abstractmethod
    def standard(self, generator: np.random.Generator, count: int, dimensions: int) -> np.ndarray:
        """Draws at scale 1."""

    def sample(self, generator: np.random.Generator, scales: np.ndarray, count: int) -> np.ndarray:
        return self.standard(generator, count, len(scales)) * scales

    @abstractmethod
    def log_ratio(self, own: np.ndarray, other: np.ndarray) -> LogRatio:
        """For draws at scales `own`, the logarithm of their density there over their density at scales `other`."""

    @abstractmethod
    def standardised(self, uniform: Tensor, normal: Tensor) -> Tensor:
        """Draws at scale 1, made of numbers from elsewhere: uniform ones on [0, 1), or standard normal ones."""

    def move(self, generator: np.random.Generator, values: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Turn independent draws at scales `old` into independent draws at `new`, in place, by a maximal coupling.

        Returns the rows that had to be redrawn.
        """
        leaving, entering = _log_ratios(self, old.tobytes(), new.tobytes())
        waiting = redrawn = _in_excess(generator, leaving(values))
        while len(waiting):
            proposals = self.standard(generator, max(256, len(values) * 5 // 4), len(new))
            accepted = _in_excess(generator, entering(proposals))[: len(waiting)]
            values[waiting[: len(accepted)]] = proposals.take(accepted, 0) * new
            waiting = waiting[len(accepted) :]
        return redrawn


@lru_cache(2**10)
def _log_ratios(law: Law, old: bytes, new: bytes) -> tuple[LogRatio, LogRatio]:
    """Old over new; and new over old, for draws that are yet to be scaled. Every object asks for the same ones."""
    before, after = np.frombuffer(old), np.frombuffer(new)
    return law.log_ratio(before, after), law.log_ratio(np.ones_like(after), before / after)


def _in_excess(generator: np.random.Generator, log_ratios: np.ndarray) -> np.ndarray:
    """Some rows, each with probability 1 − min(1, 1 / ratio)."""
    return (generator.standard_exponential(len(log_ratios)) < log_ratios).nonzero()[0]


@dataclass(frozen=True)
class GaussianLaw(Law):
    #: Coordinates that always equal their scale. They carry the σ of noise that lies in `point_noise`.
    fixed: tuple[int, ...] = ()

    def standard(self, generator: np.random.Generator, count: int, dimensions: int) -> np.ndarray:
        standard = generator.standard_normal((count, dimensions - len(self.fixed)))
        for column in self.fixed:
            standard = np.insert(standard, column, 1.0, 1)
        return standard

    def log_ratio(self, own: np.ndarray, other: np.ndarray) -> LogRatio:
        if any(own[column] != other[column] for column in self.fixed):
            return lambda values: np.full(len(values), np.inf)
        weights, constant = 0.5 / other**2 - 0.5 / own**2, np.log(other / own).sum()
        return lambda values: np.square(values).dot(weights) + constant

    def standardised(self, uniform: Tensor, normal: Tensor) -> Tensor:
        is_fixed = torch.tensor([column in self.fixed for column in range(normal.shape[1])])
        return torch.where(is_fixed, torch.ones_like(normal), normal)


@dataclass(frozen=True)
class UniformLaw(Law):
    def standard(self, generator: np.random.Generator, count: int, dimensions: int) -> np.ndarray:
        return generator.uniform(-1, 1, (count, dimensions))

    def log_ratio(self, own: np.ndarray, other: np.ndarray) -> LogRatio:
        inside = np.log(other / own).sum()
        return lambda values: np.where((np.abs(values) > other).any(1), np.inf, inside)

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
