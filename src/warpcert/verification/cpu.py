"""The shared layers' bounds as Numba kernels. `propagation.py` has the reference for each, and the argument.

A point's `rows` are its corners, then its symbols, then its radius. A NaN is never passed over.
"""

import numpy as np
from numba import njit

from warpcert.ops.cpu import Array, kernel

#: The allowance for rounding holds for a sum in any order, so these may be taken in vectors.
_in_any_order = njit(fastmath={"reassoc", "contract"})


@_in_any_order
def _add_product(row: Array, weights: Array, total: Array, used: Array) -> None:
    """Behind a ReLU most of a row is zero. The rest goes four at a time, to spare stores."""
    count = 0
    for i in range(len(row)):
        used[count] = i
        count += row[i] != 0
    for start in range(0, count - 3, 4):
        i, j, k, m = used[start], used[start + 1], used[start + 2], used[start + 3]
        a, b, c, d = row[i], row[j], row[k], row[m]
        for out in range(len(total)):
            total[out] += a * weights[i, out] + b * weights[j, out] + c * weights[k, out] + d * weights[m, out]
    for place in range(count - count % 4, count):
        i = used[place]
        a = row[i]
        for out in range(len(total)):
            total[out] += a * weights[i, out]


@kernel
def _slack(rows: Array, corners: int, slack: Array) -> None:
    for i in range(len(slack)):
        slack[i] = 0
    for row in range(corners, len(rows)):
        for i in range(len(slack)):
            slack[i] += abs(rows[row, i])


@kernel
def _relu(rows: Array, corners: int, new_symbols: int, slope: float, scratch: Array) -> None:
    """In place. The rows of the new symbols come last but one, and are zero."""
    slack, total, widest = scratch[0], scratch[1], scratch[2]
    _slack(rows, corners, slack)
    for i in range(len(slack)):
        total[i], widest[i] = 0, 0
    for corner in range(corners):
        for i in range(len(slack)):
            total[i] += rows[corner, i]
    for corner in range(corners):
        for i in range(len(slack)):
            value = rows[corner, i]
            half_gap = np.maximum(slack[i] - value if total[i] > 0 else slack[i] + value, 0) * ((1 - slope) / 2)
            rows[corner, i] = half_gap + value * (1 if total[i] > 0 else slope)
            widest[i] = np.maximum(widest[i], half_gap)
    for row in range(corners, len(rows)):
        for i in range(len(slack)):
            rows[row, i] *= 1 if total[i] > 0 else slope
    for row in range(len(rows) - 1 - new_symbols, len(rows) - 1):
        largest = widest.argmax()
        rows[row, largest], widest[largest] = widest[largest], 0
    for i in range(len(slack)):
        rows[-1, i] += widest[i]


@kernel
def _widen(rows: Array, corners: int, rounding: float, scratch: Array) -> None:
    """In place: the radius grows to cover the rounding of the next layer's products."""
    slack, largest = scratch[0], scratch[1]
    _slack(rows, corners, slack)
    for i in range(len(slack)):
        largest[i] = 0
    for corner in range(corners):
        for i in range(len(slack)):
            largest[i] = np.maximum(largest[i], abs(rows[corner, i]))
    for i in range(len(slack)):
        rows[-1, i] += rounding * (largest[i] + 2 * slack[i])


@kernel
def narrow_layer(
    points: Array, corners: int, layer: tuple[Array, Array, Array, Array], rounding: float, slope: float, found: Array
) -> None:
    """A linear layer and its ReLU on (points, rows, inputs), which it overwrites. `found` has rows for new symbols."""
    transposed, size, bias, allowance = layer
    before, after = np.empty((2, points.shape[2])), np.empty((3, len(bias)))
    used = np.empty(points.shape[2], np.uint64)
    for point in range(len(points)):
        rows, own = points[point], found[point]
        _widen(rows, corners, rounding, before)
        for row in range(len(own) - 1):
            for out in range(len(bias)):
                own[row, out] = bias[out] if row < corners else 0
            if row < len(rows) - 1:
                _add_product(rows[row], transposed, own[row], used)
        for out in range(len(bias)):
            own[-1, out] = allowance[out]
        _add_product(rows[-1], size, own[-1], used)
        _relu(own, corners, len(own) - len(rows), slope, after)


@kernel
def hulls(points: Array, corners: int, found: Array) -> None:
    """For each point, a centre and a radius that enclose its neurons over the whole box."""
    slack = np.empty(points.shape[2], points.dtype)
    for point in range(len(points)):
        rows, centre, radius = points[point], found[0, point], found[1, point]
        _slack(rows, corners, slack)
        for i in range(len(slack)):
            centre[i], radius[i] = 0, 0
        for corner in range(corners):
            for i in range(len(slack)):
                centre[i] += rows[corner, i] / corners
        for corner in range(corners):
            for i in range(len(slack)):
                radius[i] = np.maximum(radius[i], abs(rows[corner, i] - centre[i]) + slack[i])


@_in_any_order
def _neuron(rows: Array, weight: Array, bias: float, allowance: float, values: Array) -> float:
    """Fills in its value at each corner, and returns its radius, symbols included."""
    radius, zero = allowance, weight.dtype.type(0)
    for row in range(len(rows) - 1):
        total = zero
        for i in range(len(weight)):
            total += rows[row, i] * weight[i]
        if row < len(values):
            values[row] = total + bias
        else:
            radius += abs(total)
    total = zero
    for i in range(len(weight)):
        total += rows[-1, i] * abs(weight[i])
    return radius + total


@kernel
def contenders(
    boxes: Array, layer: tuple[Array, Array, Array], rounding: float, best: Array, ceiling: Array, found: Array
) -> None:
    """The widest layer on (boxes, points, rows, inputs), which it overwrites, for the points that can win a channel.

    `found` gets three (boxes, channels, corners): the values at the `best` point, their radius, and the highest upper
    bound. No neuron exceeds its `ceiling` anywhere in the box, so one under the best point's bound is left out.
    """
    weight, bias, allowance = layer
    values, floor = np.empty(found.shape[3], weight.dtype), np.empty_like(bias)
    scratch = np.empty((2, weight.shape[1]), weight.dtype)
    for box in range(len(boxes)):
        points, at_best, radius, upper = boxes[box], found[0, box], found[1, box], found[2, box]
        for point in range(len(points)):
            _widen(points[point], len(values), rounding, scratch)
        for channel in range(len(weight)):
            slack = _neuron(points[best[box, channel]], weight[channel], bias[channel], allowance[channel], values)
            floor[channel] = np.inf
            for corner in range(len(values)):
                at_best[channel, corner], radius[channel, corner] = values[corner], slack
                upper[channel, corner] = values[corner] + slack
                floor[channel] = np.minimum(floor[channel], upper[channel, corner])
        for point in range(len(points)):
            for channel in range(len(weight)):
                if not ceiling[box, point, channel] <= floor[channel] and point != best[box, channel]:
                    slack = _neuron(points[point], weight[channel], bias[channel], allowance[channel], values)
                    for corner in range(len(values)):
                        upper[channel, corner] = np.maximum(upper[channel, corner], values[corner] + slack)
