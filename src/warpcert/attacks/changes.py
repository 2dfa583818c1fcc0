"""What an attack does to an object: it edits the points, and then deforms them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpcert.data.cloud import Cloud
from warpcert.deformations import Deformation


class Edit(NamedTuple):
    """Points added at one place, and those nearest to another deleted."""

    added: int = 0
    at: tuple[float, ...] = ()
    deleted: int = 0
    near: tuple[float, ...] = ()

    def __call__(self, points: Tensor) -> Tensor:
        if self.deleted:
            points = points[~_nearest(points, self.near, self.deleted)]
        if self.added:
            new = points[:1].repeat(self.added, 1)  # Any channels after x, y and z are a real point's.
            new[:, :3] = points.new_tensor(self.at)
            points = torch.cat([points, new])
        return points


def _nearest(points: Tensor, place: tuple[float, ...], count: int) -> np.ndarray:
    """A mask. Among equals the first rows are taken, so that an audit deletes the same."""
    distances = np.square(points[:, :3].numpy() - place).sum(1)
    edge = np.partition(distances, count - 1)[count - 1]
    chosen = distances < edge
    chosen[np.flatnonzero(distances == edge)[: count - chosen.sum()]] = True
    return chosen


class Subject(NamedTuple):
    """An object, in the coordinates that its deformations act in."""

    cloud: Cloud
    whole_scan: bool = False
    #: A whole scan is deformed about its frame's centre, and in its frame's unit.
    framed: bool = False

    def points(self) -> Tensor:
        if not self.whole_scan:
            return self.cloud.points.double()
        points = torch.tensor(self.cloud.whole, dtype=torch.float64)
        if self.framed:
            points[:, :3] = (points[:, :3] - self._centre) / self.cloud.frame.scale
        return points

    @property
    def _centre(self) -> Tensor:
        return torch.tensor(self.cloud.frame.z_up_centre, dtype=torch.float64)

    def changed(self, edit: Edit, deformation: Deformation, parameters: list[float]) -> Cloud:
        """With no `parameters`, it is only edited."""
        points = edit(self.points())
        if parameters:
            points = deformation(points, parameters, self.cloud.frame.features)
        if not self.whole_scan:
            return replace(self.cloud, points=points.float())
        if self.framed:
            points[:, :3] = points[:, :3] * self.cloud.frame.scale + self._centre
        return replace(self.cloud, whole=points.numpy())

    def points_of(self, changed: Cloud) -> Tensor:
        """What the classifier is handed: z up, and for a whole scan in its own units."""
        return torch.from_numpy(changed.whole) if self.whole_scan else changed.points
