"""Ceilings of a fixed function of position: for each voxel, a byte for each channel that it should not exceed there.

A ceiling is the largest value at the voxel's corners, padded. That is no proof, so only an audited path may use it.
"""

import threading
from collections.abc import Callable

import numpy as np

from warpcert.ops.cpu import Array, kernel
from warpcert.ops.pruned import BRICK

#: A byte counts steps above zero. This one stands for any value too large to count.
SATURATED = 255
#: Between its corners a function rises above them only as far as it bends. This share of the bend is added:
#: half covers a lone kink wherever it lies, and the rest is for kinks that lie close together.
_PADDING = np.float32(0.75)
_PROBES_ACROSS = 7
_HEADROOM = 0.5


def _lattice(count: int) -> Array:
    return np.indices((count,) * 3, np.float32).reshape(3, -1).T


class Grid:
    """The cube within `reach` of the origin, filled on demand. What a voxel holds never depends on when that was."""

    def __init__(self, field: Callable[[Array], Array], reach: float, across: int) -> None:
        """`field` takes (points, 3) to (points, channels). `across` is a multiple of `BRICK`."""
        self.field, self.reach, self.side = field, reach, 2 * reach / across
        probes = field((_lattice(_PROBES_ACROSS) * (2 / (_PROBES_ACROSS - 1)) - 1) * reach)
        # Peaks lie between the probes, and a saturated channel prunes nothing.
        highest = probes.max(0).clip(min=0) + _HEADROOM * probes.std(0)
        #: Steps in one unit of each channel.
        self.steps = (SATURATED - 1) / highest.clip(min=1e-12)
        #: In the order of filling, so that the system lends memory for the filled rows alone.
        self.ceilings = np.empty((across**3, len(highest)), np.uint8)
        self.filled = 0
        self._rows = np.full((across,) * 3, -1, np.int32)
        self._corners, self._filling = _lattice(BRICK + 1), threading.Lock()

    def rows(self, points: Array) -> Array:
        """Each point's place in `ceilings`."""
        across = len(self._rows)
        cells = ((points + self.reach) * (1 / self.side)).astype(np.int32).clip(0, across - 1)
        voxels = (cells[..., 0] * across + cells[..., 1]) * across + cells[..., 2]
        if (rows := self._rows.take(voxels)).min() >= 0:
            return rows
        with self._filling:
            wanted = np.zeros((across // BRICK,) * 3, bool)
            wanted[tuple(cells[self._rows.take(voxels) < 0].T // BRICK)] = True
            for brick in np.argwhere(wanted):
                self._fill(BRICK * brick)
        return self._rows.take(voxels)

    def _fill(self, corner: Array) -> None:
        values = self.field((self._corners + corner.astype(np.float32)) * self.side - self.reach)
        rows = slice(self.filled, self.filled + BRICK**3)
        _brick_ceilings(values, self.steps, self.ceilings[rows])
        self.filled = rows.stop
        # Last, because other threads read without the lock.
        place = tuple(slice(start, start + BRICK) for start in corner)
        self._rows[place] = np.arange(rows.start, rows.stop).reshape((BRICK,) * 3)


@kernel
def _brick_ceilings(values: Array, steps: Array, ceilings: Array) -> None:
    """From the values at a brick's corners, in the order of `_lattice`."""
    edge, channels = BRICK + 1, len(steps)
    padded, heights = np.empty(channels, np.float32), np.empty(values.shape, np.uint8)
    for corner in range(len(values)):
        for channel in range(channels):
            padded[channel] = values[corner, channel]
        for stride in (1, edge, edge * edge):
            # A corner on a brick's face takes the second difference of its neighbour within.
            along = corner // stride % edge
            middle = corner + stride * ((along == 0) - (along == BRICK))
            before, at, after = values[middle - stride], values[middle], values[middle + stride]
            for channel in range(channels):
                bend = at[channel] + at[channel] - before[channel] - after[channel]
                padded[channel] += _PADDING * max(bend, np.float32(0))
        for channel in range(channels):
            height = np.ceil(padded[channel] * steps[channel])
            heights[corner, channel] = np.int32(
                max(height, np.float32(0)) if height < SATURATED else np.float32(SATURATED)
            )
    for voxel in range(len(ceilings)):
        first = (voxel // BRICK**2 * edge + voxel // BRICK % BRICK) * edge + voxel % BRICK
        ceiling = ceilings[voxel]
        ceiling[:] = 0
        for offset in (0, edge, edge * edge, edge * edge + edge):
            near, far = heights[first + offset], heights[first + offset + 1]
            for channel in range(channels):
                ceiling[channel] = max(ceiling[channel], near[channel], far[channel])
