"""A smoothing is a noise together with the radius that it earns. docs/derivations.md proves each radius."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from warpcert.deformations import Deformation
from warpcert.errors import WarpcertError
from warpcert.naming import Numbers, numbers
from warpcert.smoothing.confidence import Bounds, boundary, bounds_from_votes
from warpcert.smoothing.noise import Draws, GaussianLaw, Law, fresh_keys

Guarantee = Literal["input", "parameter"]
TAYLOR_TERMS = 24


class Extent(NamedTuple):
    """All that a radius depends on in a cloud."""

    points: int
    #: The largest |z|.
    height: float
    #: The sum of (|z| / height) ^ (2K + 2): about how many points are near that height.
    near_top: float

    @classmethod
    def of(cls, points: np.ndarray) -> "Extent":
        heights = np.abs(points[:, 2], dtype=np.float64)
        top = float(heights.max())
        return cls(len(points), top, float(((heights / (top or 1)) ** (2 * TAYLOR_TERMS + 2)).sum()))


@dataclass(frozen=True)
class Smoothing(ABC):
    deformation: Deformation
    #: One value, or one for each part of a composition.
    sigmas: tuple[float, ...]
    protocol: str = "default"

    name: ClassVar[str]
    law: ClassVar[Law] = GaussianLaw()

    def __post_init__(self) -> None:
        object.__setattr__(self, "sigmas", self.per_part("σ", self.sigmas))

    def per_part(self, what: str, given: Numbers) -> tuple[float, ...]:
        values, parts = numbers(given), len(self.deformation.parts) or 1
        if len(values) != parts:
            wanted = f"one {what} for each of its {parts} parts, joined by +" if parts > 1 else f"one {what}"
            raise WarpcertError(f"{self.deformation.name} takes {wanted}, not {len(values)}")
        if not all(1e-9 <= value <= 1e6 for value in values):
            raise WarpcertError(f"{what} must be positive (from 1e-9 to 1e6), not {'+'.join(map(str, values))}")
        return values

    @property
    def sigma(self) -> float:
        return self.sigmas[0]

    def with_sigma(self, sigma: Numbers) -> Self:
        return replace(self, sigmas=numbers(sigma))

    @property
    def guarantee(self) -> Guarantee:
        return "input"

    @property
    def norm(self) -> str:
        return "abs" if len(self.deformation.parameters) == 1 else "l2"

    @property
    def scales(self) -> np.ndarray:
        """The scale of each coordinate of the noise."""
        return np.full(len(self.deformation.parameters), self.sigma)

    def draw(self, generator: np.random.Generator, count: int) -> Draws:
        return Draws(self.law.sample(generator, self.scales, count), fresh_keys(generator, count))

    def apply(self, clouds: Tensor, draws: Draws) -> Tensor:
        """The noisy copies (draws, N, 3) of one cloud, or of one cloud to a draw. σ is in the draws, not read here."""
        values = torch.as_tensor(draws.values).to(clouds.dtype).to(clouds.device)
        return self.perturb(clouds, values, torch.as_tensor(draws.keys, device=clouds.device))

    def perturb(self, clouds: Tensor, values: Tensor, keys: Tensor) -> Tensor:
        return self.deformation(clouds, values)

    def bounds(self, votes: int, rival_votes: int, samples: int, alpha: float) -> Bounds:
        return bounds_from_votes(votes, rival_votes, samples, alpha, two_class=self.protocol != "paper")

    def radius(self, bounds: Bounds, extent: Extent) -> float:
        """Every deformation smaller than this is certified. Zero means abstain."""
        return self.earned(bounds, extent) if bounds.top > bounds.rival else 0.0

    @abstractmethod
    def earned(self, bounds: Bounds, extent: Extent) -> float:
        """The radius, given that the top class leads."""

    def part_radii(self, bounds: Bounds, extent: Extent) -> dict[str, float]:
        return {self.deformation.name: self.radius(bounds, extent)}

    def parameter_counts(self, extent: Extent) -> set[int]:
        return {self.deformation.size(extent.points)}

    def sizes(self, parameters: np.ndarray) -> tuple[float, ...]:
        """How large each part of a deformation is, in the radius's norm."""
        return (float(np.linalg.norm(parameters, 1 if self.norm == "l1" else 2)),)

    def reaches(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> bool:
        """Are all deformations up to these sizes certified?"""
        return sizes[0] < self.radius(bounds, extent)

    def covers(self, parameters: object, bounds: Bounds, extent: Extent) -> bool:
        values = np.asarray(parameters.detach().cpu() if isinstance(parameters, Tensor) else parameters)
        values = np.array(numbers(values.ravel()))
        if len(values) not in self.parameter_counts(extent):
            count = self.deformation.size(extent.points)
            raise WarpcertError(f"{self.deformation.name} takes {count} parameters, not {len(values)}")
        return self.reaches(self.sizes(values), bounds, extent)

    def needed_probability(self, sizes: Sequence[float], extent: Extent) -> float:
        """The least top-class probability that certifies these sizes; 1 if none does."""
        return boundary(lambda top: top < 1 and self.reaches(sizes, Bounds.from_top(top), extent), 1.0, 0.5)


def gaussian_budget(bounds: Bounds) -> float:
    """How far, in standard deviations, Gaussian noise can be shifted before a rival may tie."""
    return float(ndtri(bounds.top) - ndtri(bounds.rival)) / 2


def wrapped(angle: float) -> float:
    """The size of a rotation by `angle`, in [0, π]."""
    return abs(math.remainder(angle, 2 * math.pi))
