"""The CPU kernel of `pruned.py`."""

from collections.abc import Sequence

import numpy as np
from numba import njit

from warpcert.ops.cpu import Array, kernel, list_bits
from warpcert.ops.cpu_int16 import ROWS_AT_ONCE, Packed, Rounded, apply, linear, round_rows
from warpcert.ops.cpu_voxels import SATURATED, Grid
from warpcert.ops.intrinsics import LINE, SPAN, dot, greater_bytes, prefetch

#: A product on its own costs about as much as this many in a whole matrix.
_LONE_PRODUCT_COST = 5
#: Points that are compared with the same floors.
_STRIDE = ROWS_AT_ONCE // 2
#: How many points ahead a row of ceilings is asked for.
_LOOK_AHEAD = 4


class Table:
    """Layers from coordinates to a ReLU, and a grid of their ceilings for each reach that is asked for."""

    def __init__(self, layers: Sequence[tuple[Array, Array, float]], across: int) -> None:
        *narrow, (weight, bias, _) = layers
        self.channels, self.across = len(bias), across
        # The kernel reads whole lines of ceilings, and whole spans of weights.
        spare = -len(bias) % LINE
        weight, self.bias = np.pad(weight, ((0, spare), (0, 0))), np.pad(bias, (0, spare)).astype(np.float32)
        self.weight = Rounded.of(weight, len(weight), -(-weight.shape[1] // SPAN) * SPAN)
        self.layers = tuple(Packed.of(*layer) for layer in [*narrow, (weight, self.bias, 1.0)])
        self.grids: dict[float, Grid] = {}

    def values(self, points: Array) -> Array:
        """Before the last ReLU, which would hide a peak that rises above zero only between a voxel's corners."""
        for layer in self.layers:
            points = linear(layer, points)
        return points

    def maxima(self, clouds: Array, reach: float) -> Array:
        """Over each cloud, after the ReLU. One in which too many products pass the ceilings gets NaN in channel 0."""
        grid = self.grids.get(reach) or self.grids.setdefault(reach, Grid(self.values, reach, self.across))
        narrow, (channels, width) = self.layers[:-1], self.weight.whole.shape
        rooms, hidden = tuple(layer.room(ROWS_AT_ONCE) for layer in narrow), Rounded.zeros(ROWS_AT_ONCE, width)
        maxima, table = np.empty((len(clouds), channels), np.float32), (grid.ceilings, grid.steps, grid.rows(clouds))
        _pruned_max(np.ascontiguousarray(clouds), narrow, rooms, hidden, (self.weight, self.bias), table, maxima)
        return maxima[:, : self.channels]


@njit(inline="always")
def _list_passing(ceilings: Array, rows: Array, points: range, floors: Array, room: tuple) -> int:
    """Puts each (point, channel) whose ceiling is above the channel's floor in the last of `room`, and counts them."""
    (masks, places, pairs), channels, count = room, len(floors), 0
    for point in points:
        row, ahead = rows[point] * channels, rows[min(point + _LOOK_AHEAD, len(rows) - 1)] * channels
        for start in range(0, channels, LINE):
            prefetch(ceilings, ahead + start)
            mask = greater_bytes(ceilings, row + start, floors, start)
            masks[np.uint64(count)], places[np.uint64(count)] = mask, (point % ROWS_AT_ONCE << 32) | start
            count += mask != 0
    return list_bits(masks, places, count, pairs)


@njit(inline="always")
def _list_likeliest(ceilings: Array, rows: Array, keys: Array, pairs: Array) -> int:
    """Pairs each channel with the point that has its highest ceiling, which sets a high floor at once."""
    keys[:] = 0
    for point in range(len(rows)):
        row = ceilings[rows[point]]
        for channel in range(len(keys)):
            keys[channel] = max(keys[channel], np.uint16(row[channel] << 8 | point))
    for channel in range(len(keys)):
        pairs[channel] = np.int64(keys[channel] & 0xFF) << 32 | channel
    return len(keys)


@kernel
def _pruned_max(
    clouds: Array, narrow: tuple, rooms: tuple, hidden: Rounded, widest: tuple, table: tuple, maxima: Array
) -> None:
    ((weight, units), bias), (ceilings, steps, rows) = widest, table
    size, (channels, width) = rows.shape[1], weight.shape
    #: Each channel's largest product so far, and what it comes to in whole steps.
    best, floors = np.empty(channels, np.float32), np.empty(channels, np.uint8)
    keys, pairs = np.empty(channels, np.uint16), np.empty(_STRIDE * channels, np.int64)
    listing = np.empty(len(pairs) // LINE, np.int64), np.empty(len(pairs) // LINE, np.int64), pairs
    for cloud in range(len(clouds)):
        best[:], result, allowance = -np.inf, maxima[cloud], (size // _LONE_PRODUCT_COST + 4) * channels
        # The round before the first point takes the likeliest winners among the first rows.
        for first in range(-_STRIDE, size, _STRIDE):
            if first < 0 or (first and first % ROWS_AT_ONCE == 0):
                values = clouds[cloud, max(first, 0) :][:ROWS_AT_ONCE]
                for layer in range(len(narrow)):
                    apply(narrow[layer], values, rooms[layer])
                    values = rooms[layer][-1][: len(values)]
                round_rows(values, hidden)
            if first < 0:
                passed = _list_likeliest(ceilings, rows[cloud, :ROWS_AT_ONCE], keys, pairs)
            else:
                passed = _list_passing(ceilings, rows[cloud], range(first, min(size, first + _STRIDE)), floors, listing)
            for pair in range(passed):
                point, channel = np.uint32(pairs[pair] >> 32), np.uint32(pairs[pair])
                total = dot(weight, channel * width, hidden.whole, point * width)
                for start in range(SPAN, width, SPAN):
                    total += dot(weight, channel * width + start, hidden.whole, point * width + start)
                best[channel] = max(best[channel], np.float32(total) * hidden.units[point])
            for at in range(channels):
                value = best[at] * units[at] + bias[at]
                result[at] = value = value if value > 0 else np.float32(0)
                floors[at] = np.int32(min(value * steps[at], np.float32(SATURATED - 1)))
            allowance -= passed
            if allowance < 0 and first + _STRIDE < size:
                result[0] = np.nan
                break
