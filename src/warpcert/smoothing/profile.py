"""Tapering, and its compositions with twisting and z-rotation: Gaussian noise on a profile along z."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from warpcert.deformations.geometry import taper_slope
from warpcert.errors import WarpcertError
from warpcert.smoothing.additive import Gaussian
from warpcert.smoothing.confidence import Bounds, boundary
from warpcert.smoothing.noise import point_noise
from warpcert.smoothing.smoothing import TAYLOR_TERMS, Extent, Smoothing, gaussian_budget, wrapped

DECAY = 0.8
JITTER = 0.001
_ORDERS = np.arange(1, TAYLOR_TERMS + 1)


class LogProfile(Smoothing):
    """Scales x and y by exp(h(z)) for a random polynomial h. Tapering adds log(1 + cz) to h."""

    name = "log-profile"

    @property
    def scales(self) -> np.ndarray:
        return self.sigma * DECAY ** (_ORDERS - 1)

    def perturb(self, clouds: Tensor, values: Tensor, keys: Tensor) -> Tensor:
        x, y, z = clouds.unbind(-1)
        z, profile = z.contiguous(), torch.zeros(len(values), z.shape[-1], dtype=z.dtype, device=z.device)
        for order in range(TAYLOR_TERMS, 0, -1):
            torch.addcmul(values[:, order - 1, None] / order, profile, z, out=profile)
        scale = profile.mul_(z).add_(point_noise(keys, z.shape[-1]), alpha=JITTER).exp_()
        return torch.stack([scale * x, scale * y, z.expand_as(scale)], -1)

    def shift(self, slope: float, extent: Extent) -> float:
        """A bound on how many standard deviations a taper of this slope moves the noise by."""
        tip = slope * extent.height
        if max(slope, tip) >= 1:
            return math.inf
        series = sum((slope / DECAY) ** (2 * order) for order in range(1, TAYLOR_TERMS + 1)) * (DECAY / self.sigma) ** 2
        remainder = tip ** (TAYLOR_TERMS + 1) / ((TAYLOR_TERMS + 1) * (1 - tip) * JITTER)
        return math.sqrt(series + extent.near_top * remainder**2)

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        budget = gaussian_budget(bounds)
        return boundary(lambda slope: self.shift(slope, extent) < budget, 0.0, 1.0)

    def parameter_counts(self, extent: Extent) -> set[int]:
        return {1, 2}

    def sizes(self, parameters: np.ndarray) -> tuple[float, ...]:
        """From the paper's (a, b), or from the slope itself."""
        return (abs(float(taper_slope(*parameters) if len(parameters) == 2 else parameters[0])),)

    def reaches(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> bool:
        return self.shift(sizes[0], extent) < gaussian_budget(bounds)


class Composite(Smoothing):
    """Independent noise for each part. The parts commute, so their shifts add in squares."""

    name = "composite"

    def __post_init__(self) -> None:
        if not {part.name for part in self.deformation.parts} <= {"twisting", "tapering", "rotation-z"}:
            raise WarpcertError(
                f"cannot smooth {self.deformation.name}: only twisting, tapering and rotation-z commute"
            )
        super().__post_init__()

    @cached_property
    def parts(self) -> list[Gaussian | LogProfile]:
        return [
            LogProfile(part, (sigma,)) if part.name == "tapering" else Gaussian(part, (sigma,))
            for part, sigma in zip(self.deformation.parts, self.sigmas)
        ]

    @property
    def scales(self) -> np.ndarray:
        return np.concatenate([part.scales for part in self.parts])

    def perturb(self, clouds: Tensor, values: Tensor, keys: Tensor) -> Tensor:
        for part, own in zip(self.parts, values.split([len(part.scales) for part in self.parts], 1)):
            clouds = part.perturb(clouds, own, keys)
        return clouds

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        """The largest ℓ2 ball in the certified set, which touches it on one part's axis."""
        return min(self.part_radii(bounds, extent).values())

    def part_radii(self, bounds: Bounds, extent: Extent) -> dict[str, float]:
        return {part.deformation.name: part.radius(bounds, extent) for part in self.parts}

    def parameter_counts(self, extent: Extent) -> set[int]:
        return {len(self.parts), len(self.deformation.parameters)}

    def sizes(self, parameters: np.ndarray) -> tuple[float, ...]:
        """From all the parameters, or from one for each part."""
        counts = [1 if len(parameters) == len(self.parts) else len(part.parameters) for part in self.deformation.parts]
        return tuple(
            wrapped(own[0]) if part.deformation.name == "rotation-z" else part.sizes(own)[0]
            for part, own in zip(self.parts, np.split(parameters, np.cumsum(counts)))
        )

    def reaches(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> bool:
        return math.hypot(*(part.shift(size, extent) for part, size in zip(self.parts, sizes))) < gaussian_budget(
            bounds
        )
