"""The CPU kernel of `pruned.py`."""

import numpy as np
from numba import njit

from warpcert.ops.cpu import Array, kernel
from warpcert.ops.intrinsics import LINE, SPAN, dot, greater_bytes, lowest_bit, prefetch
from warpcert.ops.voxels import SATURATED

#: A product on its own costs about as much as this many in a whole matrix.
_LONE_PRODUCT_COST = 5
#: How many points ahead a row of ceilings is asked for.
_LOOK_AHEAD = 4
_POINTS_AT_ONCE = 16


@njit(inline="always")
def _list_passing(ceilings: Array, rows: Array, first: int, last: int, floors: Array, lines: Array, pairs: Array) -> int:
    """Puts each (point, channel) whose ceiling is above the channel's floor in `pairs`, and counts them."""
    channels, count, passed = len(floors), 0, 0
    for point in range(first, last):
        row, ahead = rows[point] * channels, rows[min(point + _LOOK_AHEAD, len(rows) - 1)] * channels
        for start in range(0, channels, LINE):
            prefetch(ceilings, ahead + start)
            mask = greater_bytes(ceilings, row + start, floors, start)
            lines[0, np.uint64(count)], lines[1, np.uint64(count)] = mask, (point << 32) | start
            count += mask != 0
    # Each round takes one channel from every line that has any left, so that no branch depends on a mask.
    while count:
        left = 0
        for line in range(count):
            mask, place = lines[0, line], lines[1, line]
            pairs[np.uint64(passed + line)] = place + lowest_bit(mask)
            mask &= mask - 1
            lines[0, np.uint64(left)], lines[1, np.uint64(left)] = mask, place
            left += mask != 0
        passed, count = passed + count, left
    return passed


@kernel
def _pruned_max(
    hidden: Array, layer: tuple[Array, Array], table: tuple[Array, Array], rows: Array, maxima: Array, work: tuple
) -> None:
    (weight, bias), (ceilings, steps), (floors, lines, pairs, products) = layer, table, work
    size, (channels, width) = rows.shape[1], weight.shape
    for cloud in range(len(rows)):
        best = maxima[cloud]
        for channel in range(channels):
            best[channel] = floors[channel] = 0
        # The first few points win most channels, whatever the cloud.
        allowance, first = (size // _LONE_PRODUCT_COST + 4) * channels, 0
        while first < size and allowance >= 0:
            # Maxima soon settle, so ever more points can be compared with the same ones.
            last = min(size, first + min(first // 4 + 1, _POINTS_AT_ONCE))
            passed = _list_passing(ceilings, rows[cloud], first, last, floors, lines, pairs)
            for pair in range(passed):
                point, channel, total = cloud * size + (pairs[pair] >> 32), pairs[pair] & 0xFFFFFFFF, np.float32(0)
                for start in range(0, width, SPAN):
                    total += dot(weight, channel * width + start, hidden, point * width + start)
                products[pair] = total
            for pair in range(passed):
                at = np.uint32(pairs[pair])
                best[at] = value = max(best[at], products[pair] + bias[at])
                floors[at] = np.int32(min(value * steps[at], np.float32(SATURATED - 1)))
            allowance, first = allowance - passed, last
        if first < size:
            best[0] = np.nan


def pruned_max(hidden: Array, weight: Array, bias: Array, ceilings: Array, steps: Array, rows: Array) -> Array:
    """`relu(hidden @ weight.T + bias).max(1)`, from the products whose ceiling is above the maximum so far.

    `rows` are the points' places in `ceilings`. A cloud in which too many products pass gets NaN in channel 0.
    """
    channels, width = weight.shape
    if channels % LINE or width % SPAN or hidden.shape != (*rows.shape, width) or not hidden.flags.c_contiguous:
        raise ValueError("the kernel reads whole lines and spans")
    maxima, most = np.empty((len(rows), channels), np.float32), _POINTS_AT_ONCE * channels
    work = np.empty(channels, np.uint8), np.empty((2, most // LINE), np.int64), np.empty(most, np.int64)
    _pruned_max(hidden, (weight, bias), (ceilings, steps), rows, maxima, (*work, np.empty(most, np.float32)))
    return maxima
