"""Shared layers and a max-pool that skip the products which cannot win it."""

import threading
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from warpcert.ops.fused import FusedMLP, norm_as_affine, own_bias
from warpcert.ops.kernels import numba_or
from warpcert.ops.layers import MLP, Layer, through
from warpcert.ops.pooling import Pooling

#: In radii of the objects that the network knows. A cloud uses the smallest grid that holds it.
REACHES = (1.1, 2.2, 4.4)
#: Voxels along a brick's edge. A brick is filled at once, so that its voxels share their corners.
BRICK = 4
#: The coordinates of objects of radius 1 have a standard deviation between this and its double.
_UNIT_SPREAD = 0.28
_UNIT_HOME: tuple[np.ndarray, float] = np.zeros(3, np.float32), 1.0
#: A cloud that spans less of the finest grid than this lies in too few voxels for any product to be skipped.
_LEAST_SHARE = 1 / 8
_LEAST_CHANNELS = 256

_building = threading.Lock()


def is_prunable(mlps: Sequence[MLP]) -> bool:
    """Whether these MLPs in a row take coordinates alone, and end in a ReLU that is wide enough to repay a table."""
    layers = [layer for mlp in mlps for layer in mlp.layers]
    if len(layers) < 2 or layers[0].linear.in_features != 3 or any(layer.norm_last for layer in layers):
        return False
    return layers[-1].linear.out_features >= _LEAST_CHANNELS and layers[-1].slope == 0


def _home(layer: Layer) -> tuple[np.ndarray, float]:
    """The rough centre and radius of the objects that a first layer was trained on, as its batch norm recalls them."""
    if layer.norm is None or layer.norm.running_var is None:
        return _UNIT_HOME
    weight, mean = layer.linear.weight.detach().double(), norm_as_affine(layer)[0] - own_bias(layer)
    spread = (layer.norm.running_var.sum() / weight.square().sum()).sqrt().nan_to_num(1).clamp(1e-9, 1e9)
    radius = 2 ** (spread / _UNIT_SPREAD).log2().floor()
    centre = (weight.pinverse() @ mean / radius).round() * radius
    return centre.float().numpy(), float(radius)


class PrunedMLP(nn.Module):
    """MLPs in a row, from coordinates to a max-pool, in 16-bit integers on the CPU."""

    def __init__(self, mlps: Sequence[MLP], across: int, dtype: torch.dtype, unit_objects: bool) -> None:
        """Each grid is `across` voxels wide. Clouds that no grid helps with take every product, in `dtype`.

        Unless the clouds are `unit_objects`, the grids go where the first layer's training data were.
        """
        super().__init__()
        *self.before, self.dense = (FusedMLP(mlp, dtype) for mlp in mlps)
        self.across = across
        self.centre, radius = _UNIT_HOME if unit_objects else _home(mlps[0].layers[0])
        self.reaches = [radius * reach for reach in REACHES]
        self._table: Any = None

    def forward(self, clouds: Tensor, pooling: Pooling = "max") -> Tensor:
        densely = partial(self._densely, clouds, pooling)
        if pooling != "max":
            return densely()
        return numba_or(clouds.device, partial(self._pruned, clouds), densely, "cpu_pruning")

    def table(self, cpu: ModuleType) -> Any:
        with _building:
            if self._table is None:
                folded = [layer for mlp in [*self.before, self.dense] for layer in mlp.folded]
                (first, shift, slope), *rest = ((weight.numpy(), bias.numpy(), slope) for weight, bias, slope in folded)
                self._table = cpu.Table([(first, shift + first @ self.centre, slope), *rest], self.across)
        return self._table

    def bytes_held(self) -> int:
        grids = self._table.grids.values() if self._table else ()
        return sum(grid.ceilings[: grid.filled].nbytes for grid in grids)

    def _densely(self, clouds: Tensor, pooling: Pooling) -> Tensor:
        return self.dense(through(self.before, clouds), pooling)

    def _pruned(self, clouds: Tensor, cpu: ModuleType) -> Tensor:
        table, points = self.table(cpu), clouds.numpy()
        if self.centre.any():
            points = points - self.centre
        grids = np.searchsorted([_LEAST_SHARE * self.reaches[0], *self.reaches], np.abs(points).max((1, 2))) - 1
        maxima = np.full((len(points), table.channels), np.nan, np.float32)
        for grid, reach in enumerate(self.reaches):
            if (members := grids == grid).any():
                maxima[members] = table.maxima(points[members], reach)
        # Clouds that suit no grid are left, and those on which the kernel gave up.
        if (left := np.isnan(maxima[:, 0])).any():
            maxima[left] = self._densely(clouds[left], "max").numpy()
        return torch.from_numpy(maxima)
