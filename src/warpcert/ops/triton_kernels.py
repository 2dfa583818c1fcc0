"""The CUDA kernels. `cuda.py` chooses their block sizes and launches them."""

import triton
import triton.language as tl


@triton.jit
def _leaky(values, SLOPE: tl.constexpr):
    return tl.where(values < 0, values * SLOPE, values)


@triton.jit
def _hidden(h, weights, biases, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SLOPE: tl.constexpr):
    outputs = tl.arange(0, OUTPUTS)
    weight = tl.load(weights + outputs[:, None] * INPUTS + tl.arange(0, INPUTS)[None, :])
    h = _leaky(tl.dot(weight, h, input_precision="tf32x3") + tl.load(biases + outputs)[:, None], SLOPE).to(h.dtype)
    return h, weights + OUTPUTS * INPUTS, biases + OUTPUTS


@triton.jit
def pooled_chain(
    sources, targets, index, weights, biases, maxima, sums, groups, members, channels,
    EDGES: tl.constexpr, MAX: tl.constexpr, SUM: tl.constexpr, SLOPE: tl.constexpr, LAST_SLOPE: tl.constexpr,
    W0: tl.constexpr, W1: tl.constexpr, W2: tl.constexpr, W3: tl.constexpr, W4: tl.constexpr,
    LAST_INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, CHUNK: tl.constexpr, SLICES: tl.constexpr, SLICE: tl.constexpr,
):  # fmt: skip
    """Up to four hidden layers, a last layer and the pool, with no activation written to memory.

    A group (a cloud, or a centre's edges) is cut into slices of SLICE rows, and a program reduces SLICES of them.
    Activations are (channels, rows): the pool then runs along the axis that a warp holds in its own registers.
    Widths W0 to W4 are padded to powers of two, and 0 stands for an absent layer.
    """
    per_group = tl.cdiv(members, SLICE)
    first = tl.program_id(0).to(tl.int64) * SLICES
    column = tl.arange(0, SLICES * SLICE)
    own_slice = tl.minimum(first + column // SLICE, groups * per_group - 1)
    group, member = own_slice // per_group, own_slice % per_group * SLICE + column % SLICE
    row = group * members + tl.minimum(member, members - 1)  # Padding repeats a row, which a maximum ignores.
    inputs = tl.arange(0, W0)[:, None]
    if EDGES:
        h = tl.load(sources + tl.load(index + row)[None, :] * channels + inputs, inputs < channels, 0.0)
        h = _leaky(h + tl.load(targets + group[None, :] * channels + inputs, inputs < channels, 0.0), SLOPE)
    else:
        h = tl.load(sources + row[None, :] * channels + inputs, inputs < channels, 0.0)
    h = h.to(weights.dtype.element_ty)
    if W1 > 0:
        h, weights, biases = _hidden(h, weights, biases, W0, W1, SLOPE)
    if W2 > 0:
        h, weights, biases = _hidden(h, weights, biases, W1, W2, SLOPE)
    if W3 > 0:
        h, weights, biases = _hidden(h, weights, biases, W2, W3, SLOPE)
    if W4 > 0:
        h, weights, biases = _hidden(h, weights, biases, W3, W4, SLOPE)
    # tl.max drops NaN, which would hide an overflow; this is NaN after one and 0 otherwise.
    overflow = tl.sum(tl.reshape(tl.sum(h.to(tl.float32) * 0.0, 0), (SLICES, SLICE)), 1)[None, :]
    slices = (first + tl.arange(0, SLICES))[None, :]
    for start in range(0, OUTPUTS, CHUNK):
        outputs = (start + tl.arange(0, CHUNK))[:, None]
        weight = tl.load(weights + outputs * LAST_INPUTS + tl.arange(0, LAST_INPUTS)[None, :])
        products = tl.dot(weight, h, input_precision="tf32x3")
        bias = tl.load(biases + outputs)
        if MAX:
            best = _leaky(tl.max(tl.reshape(products, (CHUNK, SLICES, SLICE)), 2) + bias, LAST_SLOPE)
            tl.store(maxima + slices * OUTPUTS + outputs, best + overflow, slices < groups * per_group)
        if SUM:
            values = tl.where(member[None, :] < members, _leaky(products + bias, LAST_SLOPE), 0.0)
            total = tl.sum(tl.reshape(values, (CHUNK, SLICES, SLICE)), 2)
            tl.store(sums + slices * OUTPUTS + outputs, total, slices < groups * per_group)


@triton.jit
def farthest_points(coordinates, chosen, size, count: tl.constexpr, SIZE: tl.constexpr):
    """One program for each cloud, which stays in its registers throughout."""
    cloud, points = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    coordinates += cloud * 3 * size
    x = tl.load(coordinates + points, points < size, 0.0)
    y = tl.load(coordinates + size + points, points < size, 0.0)
    z = tl.load(coordinates + 2 * size + points, points < size, 0.0)
    nearest = tl.where(points < size, float("inf"), -1.0)
    last = tl.full((), 0, tl.int32)
    for step in range(count):
        tl.store(chosen + cloud * count + step, last)
        a, b = x - tl.load(coordinates + last), y - tl.load(coordinates + size + last)
        c = z - tl.load(coordinates + 2 * size + last)
        nearest = tl.minimum(nearest, a * a + b * b + c * c)
        last = tl.minimum(tl.argmax(nearest, 0), size - 1).to(tl.int32)


@triton.jit
def select(
    inner, point_norms, centre_norms, found, rows, centres, size, count: tl.constexpr, limit,
    BALL: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, COUNT: tl.constexpr,
):  # fmt: skip
    """For each centre, the first `count` points within `limit` if BALL, else the `count` nearest."""
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row, points = tl.minimum(own, rows - 1), tl.arange(0, SIZE)[None, :]
    twice = 2 * tl.load(inner + row * size + points, points < size, 0.0)
    norms = tl.load(point_norms + row // centres * size + points, points < size, float("inf"))
    if BALL:
        inside = (tl.load(centre_norms + row) - twice) + norms <= limit
        rank = tl.cumsum(inside.to(tl.int32), 1)
        tl.store(found + row * count + rank - 1, points, inside & (rank <= count) & (own < rows))
        slots = tl.arange(0, COUNT)[None, :]
        first = tl.min(tl.where(inside, points, size - 1), 1)[:, None]
        padding = (slots >= tl.max(rank, 1)[:, None]) & (slots < count)
        tl.store(found + row * count + slots, first, padding & (own < rows))
    else:
        distances = tl.maximum((norms - twice) + tl.load(centre_norms + row), 0.0)
        for slot in range(count):
            best = tl.argmin(distances, 1)[:, None]
            tl.store(found + row * count + slot, tl.minimum(best, size - 1), own < rows)
            distances = tl.where(points == best, float("inf"), distances)


@triton.jit
def neighbour_max(
    values, index, result, rows, centres, size, count: tl.constexpr, channels, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (channel < channels)
    best = tl.full((ROWS, WIDTH), float("-inf"), tl.float32)
    for slot in range(count):
        source = row // centres * size + tl.load(index + row * count + slot, row < rows, 0)
        best = tl.maximum(best, tl.load(values + source * channels + channel, inside, 0.0), tl.PropagateNan.ALL)
    tl.store(result + row * channels + channel, best, inside)
