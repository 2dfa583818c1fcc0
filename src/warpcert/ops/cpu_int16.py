"""The CPU kernel of `integers.py`."""

import numpy as np
import torch

from warpcert.ops.cpu import Array, summing_kernel
from warpcert.ops.intrinsics import TILE_COLUMNS, TILE_ROWS, integer_tile

#: Rows of inputs and of weights are scaled to this length. So no value passes 16 bits, and no inner product 32.
_LENGTH = np.float32(32_000)
#: Keeps the scale of a row of zeros finite.
_LEAST_SQUARE = np.float32(1e-30)
#: These and one panel of weights stay in the fastest cache.
_ROWS_AT_ONCE = 8 * TILE_ROWS


def pack(weight: Array, bias: Array) -> tuple[Array, Array, Array]:
    """The weight in panels as `integer_tile` takes them, the unit of each of its rows, and the bias; all padded."""
    spare_outputs, spare_inputs = -len(weight) % TILE_COLUMNS, weight.shape[1] % 2
    weight = np.pad(weight, ((0, spare_outputs), (0, spare_inputs)))
    units = np.sqrt(np.square(weight).sum(1) + _LEAST_SQUARE) / _LENGTH
    whole = np.rint(weight / units[:, None]).reshape(-1, TILE_COLUMNS, weight.shape[1] // 2, 2).swapaxes(1, 2)
    panels = _aligned(whole.shape, torch.int16)
    panels[:] = whole
    return panels, units, np.pad(bias, (0, spare_outputs))


def _aligned(shape: tuple[int, ...], dtype: torch.dtype) -> Array:
    """NumPy's own arrays may start in the middle of a line of the cache."""
    return torch.empty(shape, dtype=dtype, device="cpu").numpy()


@summing_kernel
def _linear(
    rows: Array, panels: Array, units: Array, bias: Array, slope: float, result: Array, work: tuple[Array, Array, Array]
) -> None:
    whole, row_units, sums = work
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, len(rows) - first)
        for row in range(count):
            source, square = np.uint64(first + row), _LEAST_SQUARE
            for i in range(rows.shape[1]):
                square += rows[source, i] * rows[source, i]
            row_units[row] = np.sqrt(square) / _LENGTH
        for row in range(count):
            source, scale = np.uint64(first + row), np.float32(1) / row_units[row]
            for i in range(rows.shape[1]):
                whole[row, i] = np.int32(np.rint(rows[source, i] * scale))
        for panel in range(len(panels)):
            for row in range(0, count, TILE_ROWS):
                integer_tile(whole, row, panels, panel, sums)
        for row in range(count):
            source, unit = np.uint64(first + row), row_units[row]
            for i in range(len(bias)):
                value = np.float32(sums[row, i]) * unit * units[i] + bias[i]
                result[source, i] = value * slope if value < 0 else value


def linear(rows: Array, panels: Array, units: Array, bias: Array, slope: float) -> Array:
    """A leaky ReLU of `rows @ weight.T + bias`, with the rest from `pack`. A row that overflows gives NaN."""
    if (rows.shape[1] + 1) // 2 != panels.shape[1]:
        raise ValueError(f"rows of {rows.shape[1]} values do not fit the layer")
    result = _aligned((len(rows), len(bias)), torch.float32)
    whole = np.zeros((_ROWS_AT_ONCE, 2 * panels.shape[1]), np.int16)
    work = whole, np.empty(_ROWS_AT_ONCE, np.float32), np.empty((_ROWS_AT_ONCE, len(bias)), np.int32)
    _linear(rows, panels, units, bias, np.float32(slope), result, work)
    return result
