"""How far the label leads: measured at points of the parameter space, and bounded over boxes of it."""

import copy
import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpcert import assumptions, ops
from warpcert.data.axes import from_z_up
from warpcert.deformations import Deformation
from warpcert.models.pointnet import PointNet
from warpcert.ops.fused import fuse
from warpcert.ops.workers import map_batches
from warpcert.verification.boxes import Boxes
from warpcert.verification.derivatives import derivative_bounds
from warpcert.verification.propagation import Bounder


class Objects(NamedTuple):
    #: (objects, points, 3), in float64.
    clouds: Tensor
    labels: Tensor


class BoxBounds(NamedTuple):
    #: (boxes, classes): a lower bound on the lead over each rival that was still open, and infinity for the others.
    margins: np.ndarray
    worst_corner: np.ndarray
    #: How fast each parameter moves the points.
    sensitivity: np.ndarray


class Margins:
    def __init__(
        self, network: PointNet, deformation: Deformation, device: torch.device, batch_size: int | None
    ) -> None:
        self.deformation, self.device, self.batch_size = deformation, device, batch_size
        self.network = copy.deepcopy(network).to(device).float().eval().requires_grad_(False)
        self.fused = fuse(self.network, torch.float32)
        self.bounders = {False: Bounder(self.network, torch.float32), True: Bounder(self.network, torch.float64)}
        #: (corners, parameters): whether each corner of a box is at the parameter's upper end.
        self.corners = np.array(list(itertools.product((False, True), repeat=len(deformation.parameters))))

    def logits(self, cloud: Tensor, parameters: np.ndarray | None = None) -> Tensor:
        """Of the real network, in float32: on the cloud itself, or deformed by each row of `parameters`."""
        clouds = cloud[None] if parameters is None else self.deformation(cloud, parameters)
        with ops.reference_only():
            logits = self.network(clouds.float())
        assumptions.check_logits(logits)
        return logits

    def at(self, objects: Objects, owners: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """The label's lead at these parameters, in float32. It guides the search, and proves nothing."""

        def lead(owners: Tensor, parameters: Tensor) -> Tensor:
            logits = self.fused(self.deformation(objects.clouds[owners], parameters).float())
            labels = objects.labels[owners, None]
            return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).amax(1)

        batch = max(1, self._points_at_once // objects.clouds.shape[1])
        return torch.cat(map_batches(lead, batch, *self._on_device(owners, parameters))).double().cpu().numpy()

    def over(self, objects: Objects, owners: np.ndarray, boxes: Boxes) -> BoxBounds:
        found = BoxBounds(np.empty(boxes.rivals.shape), np.empty(boxes.low.shape), np.empty(boxes.low.shape))
        batch = self.batch_size or max(1, self._points_at_once // (objects.clouds.shape[1] * len(self.corners)))
        for exact, bounder in self.bounders.items():
            rows = np.flatnonzero(boxes.exact == exact)
            if len(rows):
                columns = self._on_device(owners[rows], boxes.low[rows], boxes.high[rows], boxes.rivals[rows])
                batches = map_batches(partial(self._bound, bounder, objects), batch, *columns)
                for result, parts in zip(found, zip(*batches)):
                    result[rows] = torch.cat(parts).cpu().numpy()
        return found

    def _bound(
        self, bounder: Bounder, objects: Objects, owners: Tensor, low: Tensor, high: Tensor, rivals: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        clouds, up = objects.clouds[owners], self.network.card.up
        corners = torch.where(torch.as_tensor(self.corners, device=self.device), high[:, None], low[:, None])
        first, second, rounding = derivative_bounds(self.deformation, clouds, torch.maximum(-low, high))
        radius = rounding + (second * ((high - low) ** 2 / 8)[:, None, None]).sum(-1)
        deformed = self.deformation(clouds[:, None], corners)
        features = bounder.features(from_z_up(deformed, up), from_z_up(radius, up).abs())
        at_corners = torch.full((*rivals.shape, len(self.corners)), torch.inf, dtype=bounder.dtype, device=self.device)
        at_corners[rivals] = bounder.margins(features, objects.labels[owners], rivals.nonzero())
        worst = corners[torch.arange(len(corners), device=self.device), at_corners.amin(1).argmin(1)]
        return at_corners.amin(2), worst, first.norm(dim=2).mean(1) + 1e-9

    @property
    def _points_at_once(self) -> int:
        return 2**14 if self.device.type == "cpu" else 2**18

    def _on_device(self, *arrays: np.ndarray) -> list[Tensor]:
        return [torch.from_numpy(array).to(self.device) for array in arrays]
