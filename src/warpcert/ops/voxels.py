"""Ceilings of a fixed function of position: for each voxel, a byte for each channel that it should not exceed there.

A ceiling is the largest value at the voxel's corners, padded. That is no proof, so only an audited path may use it.
"""

import itertools
import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

#: From (points, 3) to (points, channels).
Field = Callable[[Tensor], Tensor]

#: For all the tables of a process together.
MOST_BYTES = 240 * 2**20
#: A byte counts steps above zero. This one stands for any value too large to count.
SATURATED = 255
_MOST_BRICKS_ACROSS = 10
#: Voxels along a brick's edge. A brick is filled at once, so that its voxels share their corners.
_BRICK = 4
#: Between its corners a function rises above them only as far as it bends. This share of the bend is added.
_PADDING = 0.25
_PROBES_ACROSS = 11
_HEADROOM = 0.5

_filling = threading.Lock()
_tables: "weakref.WeakSet[Table]" = weakref.WeakSet()


def _lattice(count: int) -> Tensor:
    return torch.cartesian_prod(*[torch.arange(count, dtype=torch.float32, device="cpu")] * 3)


class Grid:
    """The cube within `reach` of the origin on each axis."""

    def __init__(self, field: Field, reach: float) -> None:
        self.field, self.reach = field, reach
        probes = field((_lattice(_PROBES_ACROSS) * (2 / (_PROBES_ACROSS - 1)) - 1) * reach)
        # Peaks lie between the probes, and a saturated channel prunes nothing.
        highest = probes.amax(0).clamp(min=0) + _HEADROOM * probes.std(0)
        #: Steps in one unit of each channel.
        self.steps = (SATURATED - 1) / highest.clamp(min=1e-12)
        # The wider the network, the coarser the grid: a few must fit at once.
        affordable = int((MOST_BYTES / 3 / len(highest)) ** (1 / 3)) // _BRICK
        self.across = _BRICK * max(1, min(_MOST_BRICKS_ACROSS, affordable))
        self.side = 2 * reach / self.across
        #: In the order of filling, so that the system lends memory for the filled rows alone.
        self.ceilings = np.empty((self.across**3, len(highest)), np.uint8)
        self.filled = 0
        self._rows = np.full((self.across,) * 3, -1, np.int32)
        self._corners = _lattice(_BRICK + 1)
        #: A corner on a brick's face has no second difference of its own.
        self._nearest_inner = torch.arange(-1, _BRICK, device="cpu").clamp(0, _BRICK - 2)

    def voxels(self, points: np.ndarray) -> np.ndarray:
        cells = ((points + self.reach) * (1 / self.side)).astype(np.int32).clip(0, self.across - 1)
        return (cells[..., 0] * self.across + cells[..., 1]) * self.across + cells[..., 2]

    def rows(self, voxels: np.ndarray) -> np.ndarray:
        """In `ceilings`, or −1 for a voxel that is not filled."""
        return self._rows.take(voxels)

    def missing_bricks(self, voxels: np.ndarray) -> np.ndarray:
        """(bricks, 3): the first voxel of each."""
        wanted = np.zeros(self._rows.shape, bool)
        wanted.put(voxels[self.rows(voxels) < 0], True)
        return _BRICK * np.argwhere(wanted.reshape((self.across // _BRICK, _BRICK) * 3).any((1, 3, 5)))

    def fill(self, brick: np.ndarray) -> None:
        """A call of its own for each brick, since a product's rounding may depend on what shares it."""
        corners = (self._corners + torch.from_numpy(brick)) * self.side - self.reach
        values = self.field(corners).unflatten(0, (_BRICK + 1,) * 3)
        highest = values.clone()
        for axis in range(3):
            highest.sub_(values.diff(2, axis).clamp_(max=0).index_select(axis, self._nearest_inner), alpha=_PADDING)
        for axis in range(3):
            highest = torch.maximum(highest.narrow(axis, 0, _BRICK), highest.narrow(axis, 1, _BRICK))
        steps = highest.mul_(self.steps).ceil_().nan_to_num_(SATURATED).clamp_(0, SATURATED)
        first, self.filled = self.filled, self.filled + _BRICK**3
        self.ceilings[first : self.filled] = steps.flatten(0, 2).numpy()
        # Last, because other threads read without the lock.
        place = tuple(slice(start, start + _BRICK) for start in brick)
        self._rows[place] = np.arange(first, self.filled).reshape((_BRICK,) * 3)


class Table:
    """Grids of any reach, filled on demand. What a voxel holds never depends on when it was filled, or refilled."""

    def __init__(self, field: Field) -> None:
        self.field = field
        self.grids: dict[float, Grid] = {}

    def look_up(self, points: np.ndarray, reach: float) -> tuple[Grid, np.ndarray]:
        """The grid of this reach, and each point's row in it."""
        grid = self.grids.get(reach)
        if grid is not None and (rows := grid.rows(grid.voxels(points))).min() >= 0:
            return grid, rows
        with _filling:
            _tables.add(self)
            grid = self.grids[reach] = self.grids.get(reach) or Grid(self.field, reach)
            voxels = grid.voxels(points)
            bricks = grid.missing_bricks(voxels)
            _make_room(len(bricks) * _BRICK**3 * grid.ceilings.shape[1], grid)
            for brick in bricks:
                grid.fill(brick)
        return grid, grid.rows(voxels)


def bytes_held() -> int:
    grids = itertools.chain.from_iterable(table.grids.values() for table in _tables)
    return sum(grid.ceilings[: grid.filled].nbytes for grid in grids)


def _make_room(wanted: int, kept: Grid) -> None:
    if bytes_held() + wanted > MOST_BYTES:
        for table in _tables:
            table.grids = {reach: grid for reach, grid in table.grids.items() if grid is kept}
