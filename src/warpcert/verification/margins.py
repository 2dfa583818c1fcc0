"""How far the label leads: measured at points of the parameter space, and bounded over boxes of it."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpcert.data.axes import from_z_up
from warpcert.deformations import Deformation
from warpcert.models.folded import FoldedPointNet
from warpcert.ops.fused import fuse
from warpcert.ops.workers import map_batches
from warpcert.verification.boxes import Boxes
from warpcert.verification.derivatives import derivative_bounds
from warpcert.verification.jitter import lead_of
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
        self, pointnet: FoldedPointNet, deformation: Deformation, device: torch.device, batch_size: int | None
    ) -> None:
        self.deformation, self.device, self.batch_size = deformation, device, batch_size
        self.network = pointnet.network(device)
        self.fused = fuse(self.network, torch.float32)
        self.bounders = {
            False: Bounder(pointnet, torch.float32, device),
            True: Bounder(pointnet, torch.float64, device),
        }
        #: (corners, parameters): whether each corner of a box is at the parameter's upper end.
        self.corners = np.array(list(itertools.product((False, True), repeat=len(deformation.parameters))))

    def at(self, objects: Objects, owners: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """The label's lead at these parameters, in float32. It guides the search, and proves nothing."""

        def lead(owners: Tensor, parameters: Tensor) -> Tensor:
            logits = self.fused(self.deformation(objects.clouds[owners], parameters).float())
            return lead_of(objects.labels[owners, None], logits)

        batch = max(1, self._points_at_once // objects.clouds.shape[1])
        return torch.cat(map_batches(lead, batch, *self._on_device(owners, parameters))).double().cpu().numpy()

    def over(
        self, objects: Objects, owners: np.ndarray, boxes: Boxes, jitter: float = 0.0, enough: float = np.inf
    ) -> BoxBounds:
        """With `jitter`, every coordinate may also be off by that much. A bound above `enough` is not improved."""
        found = BoxBounds(np.empty(boxes.rivals.shape), np.empty(boxes.low.shape), np.empty(boxes.low.shape))
        batch = self.batch_size or max(1, self._points_at_once // (objects.clouds.shape[1] * len(self.corners)))
        for exact, bounder in self.bounders.items():
            rows = np.flatnonzero(boxes.exact == exact)
            if len(rows):
                columns = self._on_device(owners[rows], boxes.low[rows], boxes.high[rows], boxes.rivals[rows])
                batches = map_batches(partial(self._bound, bounder, objects, jitter, enough), batch, *columns)
                for result, parts in zip(found, zip(*batches)):
                    result[rows] = torch.cat(parts).cpu().numpy()
        return found

    def proved_at(self, objects: Objects, owners: np.ndarray, parameters: np.ndarray, jitter: float) -> np.ndarray:
        """The lead that the bounds prove under jitter at these very parameters. Cutting a box cannot give more."""
        rivals = np.arange(len(self.bounders[False].head[-1].bias)) != objects.labels.cpu().numpy()[owners, None]
        points, leads = Boxes(parameters, parameters, rivals, np.zeros(len(owners), bool)), np.zeros(len(owners))
        for exact in (False, True):
            rows = np.flatnonzero(~(leads > 0))
            boxes = points.rows(rows)._replace(exact=np.full(len(rows), exact))
            leads[rows] = self.over(objects, owners[rows], boxes, jitter).margins.min(1)
        return np.nan_to_num(leads, nan=-np.inf)

    def _bound(
        self, bounder: Bounder, objects: Objects, jitter: float, enough: float, *boxes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        owners, low, high, rivals = boxes
        clouds, up = objects.clouds[owners], self.network.card.up
        corners = torch.where(torch.as_tensor(self.corners, device=self.device), high[:, None], low[:, None])
        first, second, rounding = derivative_bounds(self.deformation, clouds, torch.maximum(-low, high))
        radius = jitter + rounding + (second * ((high - low) ** 2 / 8)[:, None, None]).sum(-1)
        deformed = self.deformation(clouds[:, None], corners)
        features = bounder.features(from_z_up(deformed, up), from_z_up(radius, up).abs())
        at_corners = torch.full((*rivals.shape, len(self.corners)), torch.inf, dtype=bounder.dtype, device=self.device)
        at_corners[rivals] = bounder.margins(features, objects.labels[owners], rivals.nonzero(), enough)
        worst = corners[torch.arange(len(corners), device=self.device), at_corners.amin(1).argmin(1)]
        return at_corners.amin(2), worst, first.norm(dim=2).mean(1) + 1e-9

    @property
    def _points_at_once(self) -> int:
        return 2**14 if self.device.type == "cpu" else 2**18

    def _on_device(self, *arrays: np.ndarray) -> list[Tensor]:
        return [torch.from_numpy(array).to(self.device) for array in arrays]
