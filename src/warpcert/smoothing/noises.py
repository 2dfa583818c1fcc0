"""The noises. Each deforms a cloud at random, and names the region that its votes certify."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from warpcert.deformations import Deformation
from warpcert.deformations.geometry import taper_slope
from warpcert.errors import WarpcertError
from warpcert.smoothing import regions
from warpcert.smoothing.draws import GaussianLaw, Law, UniformLaw

#: Gives (draws, size) standard normal numbers, for noise on each point.
Normals = Callable[[int], Tensor]


@dataclass(frozen=True)
class Noise:
    """Added to the deformation's parameters, as in 3DeformRS, unless a subclass says otherwise."""

    deformation: Deformation
    sigma: float

    name: ClassVar[str]
    region: ClassVar[type[regions.OnePart]]
    law: ClassVar[Law] = GaussianLaw()
    #: Its region is about the input even where the deformation's parameters do not add.
    made_for_input: ClassVar[bool] = False
    normals_per_point: ClassVar[int] = 0

    @property
    def guarantee(self) -> Literal["input", "parameter"]:
        return "input" if self.made_for_input or self.deformation.additive else "parameter"

    @property
    def scales(self) -> np.ndarray:
        """The scale of each coordinate of a draw."""
        return np.full(len(self.deformation.parameters), self.sigma)

    def perturb(self, clouds: Tensor, values: Tensor, normals: Normals) -> Tensor:
        """σ is already in the `values`, and is not read here: draws are shared between σ."""
        return self.deformation(clouds, values)

    @property
    def norm(self) -> str:
        """What `size` measures."""
        return "abs" if len(self.deformation.parameters) == 1 else "l2"

    @property
    def sums_points(self) -> bool:
        """Its size is a norm over all the points together, so a point that is taken twice counts twice."""
        return self.deformation.per_point and self.norm == "l2"

    def size(self, parameters: np.ndarray) -> float:
        """How large the deformation with these parameters is, as the region measures it."""
        if self.deformation.rotation:
            matrix = self.deformation(np.eye(3), parameters).numpy()
            return math.atan2(np.linalg.norm(matrix - matrix.T) / math.sqrt(2), np.trace(matrix) - 1)
        return float(np.linalg.norm(parameters))


class Gaussian(Noise):
    name = "gaussian"
    region = regions.Ball


class PointGaussian(Noise):
    name = "point-gaussian"
    region: ClassVar[type[regions.OnePart]] = regions.Ball
    law = GaussianLaw(fixed=(0,))
    normals_per_point = 3

    @property
    def scales(self) -> np.ndarray:
        return np.array([self.sigma])

    def perturb(self, clouds: Tensor, values: Tensor, normals: Normals) -> Tensor:
        noise = normals(self.deformation.size(clouds.shape[-2])).to(clouds.dtype)
        return self.deformation(clouds, noise * values)


class Jitter(PointGaussian):
    """The same noise, against every point moving by up to a distance."""

    name = "jitter"
    region = regions.PointBalls

    @property
    def norm(self) -> str:
        return "each"

    def size(self, parameters: np.ndarray) -> float:
        return float(np.linalg.norm(parameters.reshape(-1, 3), axis=1).max())


class Circular(Noise):
    """Uniform on one angle, whose region knows that angles wrap around."""

    name = "circular"
    region: ClassVar[type[regions.OnePart]] = regions.Arc
    law = UniformLaw()

    def __init__(self, deformation: Deformation, sigma: float) -> None:
        if sigma > math.pi:
            raise WarpcertError(f"σ = {sigma:g} is more than π radians; for degrees write {sigma:g}deg")
        super().__init__(deformation, sigma)


class Uniform(Circular):
    """The paper's noise on Euler angles, which takes them for plain numbers."""

    name = "uniform"
    region = regions.Diamond

    @property
    def norm(self) -> str:
        return "abs" if len(self.deformation.parameters) == 1 else "l1"

    def size(self, parameters: np.ndarray) -> float:
        return float(np.abs(parameters).sum())


class AffineGaussian(Noise):
    name = "affine-gaussian"
    region = regions.AffineBall
    made_for_input = True


class Quaternion(Noise):
    """Gaussian noise on the quaternion (1, 0, 0, 0), which a rotation of the input only shifts."""

    name = "quaternion"
    region = regions.Cap
    made_for_input = True

    @property
    def scales(self) -> np.ndarray:
        return np.full(4, self.sigma)

    def perturb(self, clouds: Tensor, values: Tensor, normals: Normals) -> Tensor:
        w = 1 + values[:, 0]
        x, y, z = values[:, 1:].unbind(1)
        columns = [
            [w * w + x * x - y * y - z * z, 2 * (x * y + w * z), 2 * (x * z - w * y)],
            [2 * (x * y - w * z), w * w - x * x + y * y - z * z, 2 * (y * z + w * x)],
            [2 * (x * z + w * y), 2 * (y * z - w * x), w * w - x * x - y * y + z * z],
        ]
        transposed = torch.stack([torch.stack(column, 1) for column in columns], 1)
        return clouds @ (transposed / (w * w + x * x + y * y + z * z)[:, None, None])

    @property
    def norm(self) -> str:
        return "angle"


class LogProfile(Noise):
    """Scales x and y by exp(h(z)) for a random polynomial h. Tapering adds log(1 + cz) to h."""

    name = "log-profile"
    region = regions.Taper
    normals_per_point = 1
    made_for_input = True

    @property
    def scales(self) -> np.ndarray:
        return self.sigma * regions.DECAY ** np.arange(regions.TAYLOR_TERMS)

    def perturb(self, clouds: Tensor, values: Tensor, normals: Normals) -> Tensor:
        x, y, z = clouds.unbind(-1)
        z = z.contiguous()
        coefficients = values / torch.arange(1, regions.TAYLOR_TERMS + 1, device=values.device)
        profile = coefficients[:, -1:]
        for order in reversed(range(regions.TAYLOR_TERMS - 1)):
            profile = torch.addcmul(coefficients[:, order, None], profile, z)
        scale = (profile * z + regions.REMAINDER_NOISE * normals(z.shape[-1])).exp()
        return torch.stack([scale * x, scale * y, z.expand_as(scale)], -1)

    def size(self, parameters: np.ndarray) -> float:
        return abs(float(taper_slope(*parameters)))


_ALL = (Gaussian, PointGaussian, Jitter, Circular, Uniform, AffineGaussian, Quaternion, LogProfile)
NOISES: dict[str, type[Noise]] = {noise.name: noise for noise in _ALL}
