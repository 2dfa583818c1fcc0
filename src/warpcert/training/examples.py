"""What a step learns from: points sampled from its objects, augmented, and then under a smoothing's noise."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from warpcert import ops
from warpcert.data.dataset import Dataset
from warpcert.deformations import deformation_for
from warpcert.deformations.normals import carried
from warpcert.ops.tiles import tile_size
from warpcert.smoothing.smoothing import Smoothing
from warpcert.smoothing.source import Source
from warpcert.training.recipe import Recipe

_SHIFT = 0.03
#: Farthest-point sampling chooses among this many times the points wanted.
_CANDIDATES = 4
#: About how many values sampling and the noise build for each point.
_VALUES_A_POINT = 32


class Examples:
    def __init__(
        self, data: Dataset, points: int, smoothing: Smoothing | None, recipe: Recipe, device: torch.device
    ) -> None:
        self.points, self.smoothing, self.recipe, self.device = points, smoothing, recipe, device
        self.clouds, self.labels = data.points.to(device), torch.tensor(data.labels, device=device)
        self.features, self.centred = data.features, data.normalization != "none"
        self.scans = Source(data.clouds, smoothing, device) if smoothing and smoothing.whole_scan else None

    def batches(self, objects: np.ndarray, generator: np.random.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """The clouds and labels for each row of `objects`. A GPU makes many steps' clouds at once, to spare calls."""
        at_once = tile_size(self.device, objects.shape[1] * self.points * _VALUES_A_POINT)
        for start in range(0, len(objects), at_once):
            block = objects[start : start + at_once]
            yield from zip(self._noisy(block, generator).unflatten(0, block.shape), self.labels[block])

    def plain(self, objects: np.ndarray, generator: np.random.Generator) -> dict[str, Tensor]:
        """With no augmentation: as they are, and under the noise."""
        clouds = self._sampled(self.clouds[objects])
        if not self.smoothing:
            return {"validation": clouds}
        draws = self.smoothing.draw(generator, len(clouds))
        noisy = self.scans.noisy(objects, draws) if self.scans else self.smoothing.apply(clouds, draws)
        return {"validation": clouds, "noisy_validation": noisy}

    def _noisy(self, block: np.ndarray, generator: np.random.Generator) -> Tensor:
        if self.scans:  # The very sampler that certifies. A shift in the scan's units would mean nothing.
            draws = self.scans.smoothing.draw(generator, block.size)
            clouds = self._augmented(self.scans.clean(block.ravel(), draws.keys), shift=0.0)
            return self.scans.smoothing.apply(clouds, draws).to(self.device)
        rows = np.stack([generator.permutation(self.clouds.shape[1])[: _CANDIDATES * self.points] for _ in block])
        clouds = self._augmented(self._sampled(self.clouds[block[:, :, None], rows[:, None]].flatten(0, 1)), _SHIFT)
        return self.smoothing.apply(clouds, self.smoothing.draw(generator, len(clouds))) if self.smoothing else clouds

    def _sampled(self, clouds: Tensor) -> Tensor:
        if clouds.shape[1] == self.points:
            return clouds
        return ops.gather(clouds, ops.farthest_points(clouds[..., :3].contiguous(), self.points))

    def _augmented(self, clouds: Tensor, shift: float) -> Tensor:
        """Stretched along the object's own axes, and then mirrored and turned."""
        recipe = self.recipe
        stretches, shifts, signs, turns = 2 * torch.rand(4, len(clouds), 1, 3, device=clouds.device) - 1
        factors = (recipe.stretch * stretches).exp()
        if recipe.mirror:
            factors[..., :2] = factors[..., :2].copysign(signs[..., :2])
        offsets = (shift if recipe.stretch else 0.0) * shifts
        # An object that was not normalised may lie far from the origin, and must stay where it is.
        pivots = 0.0 if self.centred else clouds[..., :3].mean(1, keepdim=True)

        def move(points: Tensor) -> Tensor:
            points = (points - pivots) * factors
            if recipe.turn:
                points = deformation_for("rotation-z")(points, math.pi * turns[:, 0, :1])
            return points + pivots + offsets

        return carried(clouds, self.features, move, affine=True, per_point=False)
