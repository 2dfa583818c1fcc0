"""CPU kernels, compiled by Numba on first use and cached on disk where that is possible.

Each runs on one thread and releases the GIL: the inference plan gives every core its own clouds.
NumPy has no bfloat16, so such tensors arrive as their 16 bits. None stands for input that a kernel does not take.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numba import njit, types
from numba.extending import overload
from torch import Tensor

from warpcert.ops.intrinsics import MASK, below, count_bits, lowest_bit

Array = np.ndarray
#: As the bits of a float32.
_INFINITY = np.int32(0x7F800000)
_LANES = 64
READABLE = (torch.float32, torch.bfloat16)
#: oneDNN compiles a product for each row count, so counts are rounded up to a multiple of this.
_ROW_STEP = 256


def kernel(function: Callable[..., None], **options: Any) -> Any:
    jit = partial(njit, nogil=True, error_model="numpy", **options)
    try:
        return jit(cache=True)(function)
    except RuntimeError:  # Neither the package's folder nor the user's home can be written to.
        return jit()(function)


#: For a kernel whose sums may be taken in any order, and so in vectors.
summing_kernel = partial(kernel, fastmath={"reassoc", "contract"})


def _array(tensor: Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    return tensor.numpy()


def _widen(stored: Any) -> Any:
    """A stored float32 or bfloat16 as a float32. Only kernels call it."""


def _narrow(value: Any, destination: Array) -> Any:
    """A float32 rounded to the type of `destination`. Only kernels call it."""


@overload(_widen, strict=False)
def _widen_for(stored: Any) -> Any:
    if stored == types.uint16:
        return lambda stored: np.uint32(np.uint32(stored) << 16).view(np.float32)
    return lambda stored: stored


@overload(_narrow, strict=False)
def _narrow_for(value: Any, destination: Any) -> Any:
    if destination.dtype == types.uint16:
        return lambda value, destination: np.uint16(np.uint32(np.float32(value).view(np.uint32) + 0x8000) >> 16)
    return lambda value, destination: value


@kernel
def _farthest_points(coordinates: Array, chosen: Array, nearest: Array) -> None:
    for cloud in range(len(coordinates)):
        x, y, z = coordinates[cloud, 0], coordinates[cloud, 1], coordinates[cloud, 2]
        for i in range(len(x)):
            nearest[i] = _INFINITY
        last = 0
        for step in range(chosen.shape[1]):
            chosen[cloud, step] = last
            a, b, c = x[last], y[last], z[last]
            # Non-negative floats order like their bits, and integer maxima vectorise.
            best = np.int64(0)
            for i in range(len(x)):
                distance = (x[i] - a) * (x[i] - a) + (y[i] - b) * (y[i] - b) + (z[i] - c) * (z[i] - c)
                bits = min(nearest[i], np.float32(distance).view(np.int32))
                nearest[i] = bits
                best = max(best, (np.int64(bits) << 32) | (0x7FFFFFFF - i))
            last = min(0x7FFFFFFF - int(best & 0x7FFFFFFF), len(x) - 1)


def farthest_points(coordinates: Tensor, count: int) -> Tensor:
    chosen = torch.empty(len(coordinates), count, dtype=torch.int64)
    _farthest_points(_array(coordinates), _array(chosen), np.empty(coordinates.shape[2], np.int32))
    return chosen


@njit(inline="always")
def list_bits(masks: Array, places: Array, count: int, listed: Array) -> int:
    """For the first `count` masks, none of them zero, lists the place plus the position of every bit. Uses them up."""
    total = 0
    # Each round takes one bit from every mask that has any left, so that no branch depends on a mask.
    while count:
        left = 0
        for at in range(count):
            mask, place = masks[at], places[at]
            listed[np.uint64(total + at)] = place + lowest_bit(mask)
            mask &= mask - 1
            masks[np.uint64(left)], places[np.uint64(left)] = mask, place
            left += mask != 0
        total, count = total + count, left
    return total


@njit(inline="always")
def _count_below(values: Array, length: int, bound: Any) -> int:
    total = 0
    for start in range(0, length, MASK):
        total += count_bits(below(values, start, bound))
    return total


@kernel
def _nearest(inner: Array, point_norms: Array, centre_norms: Array, found: Array) -> None:
    size, count = inner.shape[2], found.shape[2]
    lanes = -(-2 * count // _LANES) * _LANES
    padded = -(-size // lanes) * lanes
    distances, minima = np.full(padded, 0x7FFFFFFF, np.int32), np.empty(lanes, np.int32)
    masks, places = np.empty(padded // MASK, np.int64), np.empty(padded // MASK, np.int64)
    candidates = np.empty(padded + MASK, np.int64)
    for cloud in range(len(inner)):
        for centre in range(inner.shape[1]):
            own = centre_norms[cloud, centre]
            for i in range(size):
                distance = (point_norms[cloud, i] - np.float32(2) * inner[cloud, centre, i]) + own
                distances[i] = min(max(np.float32(distance).view(np.int32), np.int32(0)), _INFINITY)
            # The count-th smallest of the lanes' minima is a cut-off that few more than `count` points pass.
            for lane in range(lanes):
                minima[lane] = distances[lane]
            for start in range(lanes, padded, lanes):
                for lane in range(lanes):
                    minima[lane] = min(minima[lane], distances[np.uint64(start + lane)])
            cutoff = 0
            for bit in range(30, 17, -1):
                cutoff |= (_count_below(minima, lanes, cutoff | 1 << bit) < count) << bit
            used = 0
            for start in range(0, padded, MASK):
                mask = below(distances, start, cutoff + (1 << 18))
                masks[np.uint64(used)], places[np.uint64(used)] = mask, start
                used += mask != 0
            passed = list_bits(masks, places, used, candidates)
            for i in range(passed):
                candidates[i] |= np.int64(distances[np.uint64(candidates[i])]) << 32
            for i in range(MASK):
                candidates[np.uint64(passed + i)] = 2**63 - 1
            for i in range(passed):
                rank = _count_below(candidates, passed, candidates[i])
                if rank < count:
                    found[cloud, centre, rank] = candidates[i] & 0xFFFFFFFF


def nearest(inner: Tensor, point_norms: Tensor, centre_norms: Tensor, count: int) -> Tensor:
    found = torch.empty(*inner.shape[:2], count, dtype=torch.int64)
    _nearest(_array(inner), _array(point_norms), _array(centre_norms), _array(found))
    return found


@kernel
def _within(inner: Array, point_norms: Array, centre_norms: Array, found: Array, limit: Any) -> None:
    size, count = inner.shape[2], found.shape[2]
    inside = np.zeros(size + 1, np.int64)
    for cloud in range(len(inner)):
        for centre in range(inner.shape[1]):
            own, passed = centre_norms[cloud, centre], 0
            for start in range(0, size, _LANES):
                for i in range(np.uint64(start), np.uint64(min(start + _LANES, size))):
                    inside[np.uint64(passed)] = i
                    passed += (own - np.float32(2) * inner[cloud, centre, i]) + point_norms[cloud, i] <= limit
                if passed >= count:
                    break
            for slot in range(count):
                found[cloud, centre, slot] = inside[slot if slot < passed else 0]


def within(inner: Tensor, point_norms: Tensor, centre_norms: Tensor, count: int, limit: float) -> Tensor:
    found = torch.empty(*inner.shape[:2], count, dtype=torch.int64)
    _within(_array(inner), _array(point_norms), _array(centre_norms), _array(found), np.float32(limit))
    return found


@kernel
def _neighbour_max(values: Array, index: Array, result: Array) -> None:
    for cloud in range(len(index)):
        for centre in range(index.shape[1]):
            best = result[cloud, centre]
            for slot in range(index.shape[2]):
                row = values[cloud, index[cloud, centre, slot]]
                for channel in range(len(row)):
                    value = _widen(row[channel])
                    best[channel] = value if slot == 0 or value > best[channel] else best[channel]


def neighbour_max(values: Tensor, index: Tensor) -> Tensor | None:
    if values.dtype not in READABLE:
        return None
    result = torch.empty(*index.shape[:2], values.shape[2], dtype=torch.float32)
    _neighbour_max(_array(values), _array(index), _array(result))
    return result


@kernel
def _neighbour_winners(values: Array, index: Array, winners: Array) -> None:
    best, winner = np.empty(values.shape[2], np.float32), np.empty(values.shape[2], np.int32)
    for cloud in range(len(index)):
        for centre in range(index.shape[1]):
            for slot in range(index.shape[2]):
                point = np.int32(index[cloud, centre, slot])
                row = values[cloud, point]
                for channel in range(len(row)):
                    value = _widen(row[channel])
                    better = (slot == 0) | (value > best[channel])
                    best[channel] = value if better else best[channel]
                    winner[channel] = point if better else winner[channel]
            for channel in range(len(winner)):
                winners[cloud, centre, channel] = winner[channel]


def neighbour_winners(values: Tensor, index: Tensor) -> Tensor | None:
    """For each centre and channel, the neighbour that attains the maximum."""
    if values.dtype not in READABLE:
        return None
    winners = torch.empty(*index.shape[:2], values.shape[2], dtype=torch.int64)
    _neighbour_winners(_array(values), _array(index), _array(winners))
    return winners


@kernel
def _edge_rows(
    sources: Array, targets: Array, index: Array, slope: Any, skip_padding: bool, rows: Array, ends: Array
) -> None:
    end = 0
    for centre in range(len(index)):
        target = targets[centre]
        for slot in range(index.shape[1]):
            if skip_padding and slot and index[centre, slot] == index[centre, 0]:
                continue
            source, row = sources[index[centre, slot]], rows[end]
            for channel in range(len(row)):
                value = source[channel] + target[channel]
                row[channel] = _narrow(value * slope if value < 0 else value, rows)
            end += 1
        ends[centre] = end


def edge_rows(
    sources: Tensor, targets: Tensor, index: Tensor, *, slope: float, skip_padding: bool, dtype: torch.dtype
) -> tuple[Tensor, Array]:
    """Activated `sources[j] + targets[i]` for each edge, and where each centre's rows end.

    Padding is any repeat of a centre's first neighbour.
    """
    rows = torch.empty(index.numel(), sources.shape[1], dtype=dtype)
    ends = np.empty(len(index), np.int64)
    _edge_rows(_array(sources), _array(targets), _array(index), np.float32(slope), skip_padding, _array(rows), ends)
    rows = rows[: math.ceil(ends[-1] / _ROW_STEP) * _ROW_STEP]
    rows[ends[-1] :] = 0
    return rows, ends


@kernel
def _reduce_segments(rows: Array, ends: Array, mean: bool, result: Array) -> None:
    start = 0
    for centre in range(len(ends)):
        total, share = result[centre], np.float32(1 / (ends[centre] - start))
        for channel in range(len(total)):
            total[channel] = 0 if mean else -np.inf
        for edge in range(start, ends[centre]):
            row = rows[edge]
            if mean:
                for channel in range(len(row)):
                    total[channel] += _widen(row[channel]) * share
            else:
                for channel in range(len(row)):
                    value = _widen(row[channel])
                    total[channel] = value if value > total[channel] else total[channel]
        start = ends[centre]


def reduce_segments(rows: Tensor, ends: Array, mean: bool) -> Tensor:
    result = torch.empty(len(ends), rows.shape[1], dtype=torch.float32)
    _reduce_segments(_array(rows), ends, mean, _array(result))
    return result


@summing_kernel
def _walk(features: Array, neighbours: Array, agent: Array, momentum: Array, positions: Array) -> None:
    curves, width = positions.shape[1], features.shape[2]
    summaries, heading = np.empty((curves, width), np.float32), np.empty(width, np.float32)
    shares = np.empty(2 * curves, np.float32)
    for cloud in range(len(features)):
        rows, path = features[cloud], positions[cloud]
        for step in range(path.shape[1] - 1):
            for curve in range(curves if step else 0):
                gap = momentum[2 * width]
                for i in range(width):
                    gap += momentum[i] * rows[path[curve, step], i] + momentum[width + i] * summaries[curve, i]
                shares[curve], shares[curves + curve] = 1 / (1 + np.exp(-gap)), 1 / (1 + np.exp(gap))
            for curve in range(curves):
                here, base, heading_square = np.uint64(path[curve, step]), agent[2 * width], np.float32(0)
                for i in range(width):
                    blended = rows[here, i] * shares[2 * curve] + summaries[curve, i] * shares[2 * curve + 1]
                    summaries[curve, i] = blended if step else rows[here, i]
                    heading[i] = rows[here, i] - summaries[curve, i]
                    base += agent[width + i] * summaries[curve, i]
                    heading_square += heading[i] * heading[i]
                best, choice = np.float32(-np.inf), neighbours[cloud, here, 0]
                for slot in range(neighbours.shape[2]):
                    option = neighbours[cloud, here, slot]
                    score, ahead, square = base, np.float32(0), np.float32(0)
                    for i in range(width):
                        move = rows[np.uint64(option), i] - rows[here, i]
                        score += agent[i] * rows[np.uint64(option), i]
                        ahead += move * heading[i]
                        square += move * move
                    lengths = max(np.sqrt(heading_square) * np.sqrt(square), np.float32(1e-8))
                    score *= min(max(np.float32(1) + ahead / lengths, np.float32(0)), np.float32(1))
                    best, choice = (score, option) if score > best else (best, choice)
                path[curve, step + 1] = choice


def walk(features: Tensor, neighbours: Tensor, starts: Tensor, agent: Tensor, momentum: Tensor, length: int) -> Tensor:
    """The points (batch, curves, length) that `models.curvenet.Walk` visits.

    `agent` and `momentum` are the weights, then the bias, of a score and of the gap between the two blending logits.
    """
    positions = starts[..., None].repeat(1, 1, length + 1)
    _walk(*(_array(own.contiguous()) for own in (features, neighbours, agent, momentum, positions)))
    return positions[..., 1:]


@kernel
def _pooled_gradients(
    rows: Array, weight: Array, winners: Array, upstream: Array, d_rows: Array, d_weight: Array
) -> None:
    for group in range(len(winners)):
        for channel in range(winners.shape[1]):
            gradient, winner = upstream[group, channel], winners[group, channel]
            row, d_row = rows[group, winner], d_rows[group, winner]
            weights, d_weights = weight[channel], d_weight[channel]
            for i in range(len(row)):
                d_row[i] += gradient * weights[i]
            for i in range(len(row)):
                d_weights[i] += gradient * _widen(row[i])


def pooled_gradients(rows: Tensor, weight: Tensor, winners: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor] | None:
    if rows.dtype not in READABLE or weight.dtype != torch.float32:
        return None
    d_rows, d_weight = torch.zeros(rows.shape, dtype=torch.float32), torch.zeros_like(weight)
    _pooled_gradients(_array(rows), _array(weight), _array(winners), _array(upstream), _array(d_rows), _array(d_weight))
    return d_rows.to(rows.dtype), d_weight
