"""Rotation about any axis: Gaussian noise on the quaternion, which a rotation of the input only shifts."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from warpcert.smoothing.confidence import Bounds
from warpcert.smoothing.smoothing import Extent, Smoothing, gaussian_budget


class Quaternion(Smoothing):
    name = "quaternion"

    @property
    def norm(self) -> str:
        return "angle"

    @property
    def scales(self) -> np.ndarray:
        return np.full(4, self.sigma)

    def perturb(self, clouds: Tensor, values: Tensor, keys: Tensor) -> Tensor:
        w, (x, y, z) = 1 + values[:, 0], values[:, 1:].unbind(1)
        transposed = [
            *(w * w + x * x - y * y - z * z, 2 * (x * y + w * z), 2 * (x * z - w * y)),
            *(2 * (x * y - w * z), w * w - x * x + y * y - z * z, 2 * (y * z + w * x)),
            *(2 * (x * z + w * y), 2 * (y * z - w * x), w * w - x * x - y * y + z * z),
        ]
        return clouds @ (torch.stack(transposed, 1) / (w * w + x * x + y * y + z * z)[:, None]).view(-1, 3, 3)

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        shift = self.sigma * gaussian_budget(bounds)
        return math.pi if shift > math.sqrt(2) else min(4 * math.asin(shift / 2), math.nextafter(math.pi, 0))

    def sizes(self, parameters: np.ndarray) -> tuple[float, ...]:
        matrix = self.deformation(np.eye(3), parameters).numpy()
        return (math.atan2(np.linalg.norm(matrix - matrix.T) / math.sqrt(2), np.trace(matrix) - 1),)

    def reaches(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> bool:
        radius = self.radius(bounds, extent)
        return sizes[0] < radius or radius == math.pi
