"""Noise added to the deformation's parameters: the smoothings of 3DeformRS."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from warpcert.errors import WarpcertError
from warpcert.smoothing.confidence import Bounds
from warpcert.smoothing.noise import ConstantLaw, UniformLaw, point_noise
from warpcert.smoothing.smoothing import Extent, Guarantee, Smoothing, gaussian_budget, wrapped


class ParameterNoise(Smoothing):
    """Its proof is about the input only where parameters add."""

    @property
    def guarantee(self) -> Guarantee:
        return "input" if self.deformation.additive else "parameter"


class Gaussian(ParameterNoise):
    name = "gaussian"

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        return self.sigma * gaussian_budget(bounds)

    def shift(self, size: float, extent: Extent) -> float:
        """How many standard deviations a deformation of this size moves the noise by."""
        return size / self.sigma


class PointGaussian(Gaussian):
    name = "point-gaussian"
    law = ConstantLaw()

    def perturb(self, clouds: Tensor, values: Tensor, keys: Tensor) -> Tensor:
        noise = point_noise(keys, self.deformation.size(clouds.shape[-2])).to(clouds.dtype)
        return self.deformation(clouds, noise.mul_(values[:, :1]))


class Uniform(ParameterNoise):
    name = "uniform"
    law = UniformLaw()

    @property
    def norm(self) -> str:
        return "abs" if len(self.deformation.parameters) == 1 else "l1"

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        return self.sigma * (bounds.top - bounds.rival)


class Circular(Uniform):
    """Uniform noise on one angle. Wide noise overlaps itself around the circle, and can then certify every angle."""

    name = "circular"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sigma > math.pi:
            raise WarpcertError(f"σ = {self.sigma:g} is more than π radians; for degrees write {self.sigma:g}deg")

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        radius = super().earned(bounds, extent)
        return math.pi if radius > 2 * (math.pi - self.sigma) else radius

    def sizes(self, parameters: np.ndarray) -> tuple[float, ...]:
        return (wrapped(parameters[0]),)

    def reaches(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> bool:
        radius = self.radius(bounds, extent)
        return sizes[0] < radius or radius == math.pi
