"""Shared layers and a max-pool that skip the products which cannot win it."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warpcert.ops.fused import FusedMLP, frozen
from warpcert.ops.kernels import numba_or
from warpcert.ops.layers import MLP, through
from warpcert.ops.linear import FrozenLinear
from warpcert.ops.pooling import Pooling
from warpcert.ops.voxels import Table

#: Each cloud uses the smallest grid that holds it. One of these holds a normalised cloud under mild noise.
_REACHES = 1.25 * 2.0 ** np.arange(-8, 17)
#: The kernel takes the widest layer's outputs and inputs in whole multiples of these.
_OUTPUT_STEP, _INPUT_STEP = 64, 128
_LEAST_POINTS, _LEAST_CHANNELS = 32, 256
_POINTS_AT_ONCE = 1024


def is_prunable(mlp: MLP) -> bool:
    """Whether its last layer is wide enough to repay a table, and gives nothing below zero, where ceilings start."""
    *narrow, last = mlp.layers
    return bool(narrow) and last.linear.out_features >= _LEAST_CHANNELS and last.slope == 0 and not last.norm_last


def _padded(layer: FrozenLinear, outputs: int, inputs: int, slope: float, dtype: torch.dtype) -> FrozenLinear:
    """With zeros, up to multiples of these sizes."""
    rows, columns = -layer.weight.shape[0] % outputs, -layer.weight.shape[1] % inputs
    weight, bias = F.pad(layer.weight, (0, columns, 0, rows)), F.pad(layer.bias, (0, rows))
    return frozen(weight, bias, slope, dtype, weight.device)


class PrunedMLP(nn.Module):
    """MLPs in a row, from coordinates to a max-pool, on the CPU. `dtype` is float32 or int16."""

    def __init__(self, mlps: Sequence[MLP], dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        *self.before, self.dense = (FusedMLP(mlp, dtype) for mlp in mlps)
        *narrow, last_narrow, widest = self.dense.layers
        self.narrow = [*self.before, *narrow, _padded(last_narrow, _INPUT_STEP, 1, last_narrow.slope, dtype)]
        self.widest, self.channels = _padded(widest, _OUTPUT_STEP, _INPUT_STEP, 1.0, dtype), len(widest.bias)
        self.table = Table(partial(through, [*self.narrow, self.widest]))

    def forward(self, clouds: Tensor, pooling: Pooling = "max") -> Tensor:
        densely = partial(self._densely, clouds, pooling)
        if pooling != "max" or clouds.shape[1] < _LEAST_POINTS:
            return densely()
        return numba_or(clouds.device, partial(self._pruned, clouds), densely, module="cpu_pruning")

    def _densely(self, clouds: Tensor, pooling: Pooling) -> Tensor:
        return self.dense(through(self.before, clouds), pooling)

    def _pruned(self, clouds: Tensor, kernels: ModuleType) -> Tensor:
        points = clouds.contiguous().numpy()
        sizes = np.searchsorted(_REACHES, np.abs(points).max((1, 2)))
        maxima = np.full((len(points), self.channels), np.nan, np.float32)
        for size in np.unique(sizes[sizes < len(_REACHES)]):
            members = np.flatnonzero(sizes == size)
            maxima[members] = self._in_grid(kernels, points[members], float(_REACHES[size]))[:, : self.channels]
        # Clouds beyond every grid are left, and those on which the kernel gave up.
        if (left := np.isnan(maxima[:, 0])).any():
            maxima[left] = self._densely(torch.from_numpy(points[left]), "max").numpy()
        return torch.from_numpy(maxima)

    def _in_grid(self, kernels: ModuleType, points: np.ndarray, reach: float) -> np.ndarray:
        grid, rows = self.table.look_up(points, reach)
        constants = self.widest.weight.numpy(), self.widest.bias.numpy(), grid.ceilings, grid.steps.numpy()
        size, maxima = max(1, _POINTS_AT_ONCE // points.shape[1]), []
        for start in range(0, len(points), size):
            hidden = through(self.narrow, torch.from_numpy(points[start : start + size]))
            maxima.append(kernels.pruned_max(hidden.contiguous().numpy(), *constants, rows[start : start + size]))
        return np.concatenate(maxima)
