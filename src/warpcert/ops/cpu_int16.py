"""The CPU kernel of `integers.py`. Its sums are exact, so a row's result depends on no other row."""

from typing import NamedTuple, Self

import numpy as np
import torch

from warpcert.ops.cpu import Array, summing_kernel
from warpcert.ops.intrinsics import TILE_COLUMNS, TILE_ROWS, integer_tile

#: Rows of inputs and of weights are scaled to this length. So no value passes 16 bits, and no inner product 32.
_LENGTH = np.float32(32_000)
#: Keeps the scale of a row of zeros finite.
_LEAST_SQUARE = np.float32(1e-30)
#: These and one panel of weights stay in the fastest cache.
ROWS_AT_ONCE = 8 * TILE_ROWS


def aligned(*shape: int, dtype: torch.dtype = torch.float32) -> Array:
    """NumPy's own arrays may start in the middle of a line of the cache."""
    return torch.empty(shape, dtype=dtype, device="cpu").numpy()


class Rounded(NamedTuple):
    """Rows of whole numbers, each in a unit of its own."""

    whole: Array
    units: Array

    @classmethod
    def zeros(cls, rows: int, columns: int) -> Self:
        whole = aligned(rows, columns, dtype=torch.int16)
        whole.fill(0)
        return cls(whole, np.zeros(rows, np.float32))

    @classmethod
    def of(cls, values: Array, rows: int, columns: int) -> Self:
        """Padded with zeros to this shape."""
        rounded = cls.zeros(rows, columns)
        round_rows(np.ascontiguousarray(values, np.float32), rounded)
        return rounded


class Packed(NamedTuple):
    """A linear layer and its leaky ReLU, with the weight in panels as `integer_tile` takes them."""

    panels: Array
    units: Array
    bias: Array
    slope: np.float32

    @classmethod
    def of(cls, weight: Array, bias: Array, slope: float) -> Self:
        count, steps = -(-len(weight) // TILE_COLUMNS), -(-weight.shape[1] // 2)
        whole, units = Rounded.of(weight, count * TILE_COLUMNS, 2 * steps)
        panels = aligned(count, steps, TILE_COLUMNS, 2, dtype=torch.int16)
        panels[:] = whole.reshape(count, TILE_COLUMNS, steps, 2).swapaxes(1, 2)
        return cls(panels, units, np.array(bias, np.float32), np.float32(slope))

    def room(self, rows: int) -> tuple[Rounded, Array, Array]:
        """For `apply`: the rounded inputs, their sums, and that many rows of results."""
        sums = aligned(ROWS_AT_ONCE, len(self.units), dtype=torch.int32)
        return Rounded.zeros(ROWS_AT_ONCE, 2 * self.panels.shape[1]), sums, aligned(rows, len(self.bias))


@summing_kernel
def round_rows(rows: Array, rounded: Rounded) -> None:
    whole, units = rounded
    for row in range(len(rows)):
        square = _LEAST_SQUARE
        for i in range(rows.shape[1]):
            square += rows[row, i] * rows[row, i]
        units[row] = np.sqrt(square) / _LENGTH
    for row in range(len(rows)):
        scale = np.float32(1) / units[row]
        for i in range(rows.shape[1]):
            whole[row, i] = np.int32(np.rint(rows[row, i] * scale))


@summing_kernel
def apply(layer: Packed, rows: Array, room: tuple[Rounded, Array, Array]) -> None:
    """The results are left in the last of `room`."""
    (panels, units, bias, slope), (rounded, sums, result) = layer, room
    for first in range(0, len(rows), ROWS_AT_ONCE):
        count = min(ROWS_AT_ONCE, len(rows) - first)
        round_rows(rows[first : first + count], rounded)
        for panel in range(len(panels)):
            for row in range(0, count, TILE_ROWS):
                integer_tile(rounded.whole, row, panels, panel, sums)
        for row in range(count):
            target, unit = np.uint64(first + row), rounded.units[row]
            for i in range(len(bias)):
                value = np.float32(sums[row, i]) * unit * units[i] + bias[i]
                result[target, i] = value * slope if value < 0 else value


def linear(layer: Packed, rows: Array) -> Array:
    """The layer's outputs. A row that overflows gives NaN."""
    if (rows.shape[1] + 1) // 2 != layer.panels.shape[1]:
        raise ValueError(f"rows of {rows.shape[1]} values do not fit the layer")
    room = layer.room(len(rows))
    apply(layer, np.ascontiguousarray(rows, np.float32), room)
    return room[-1]
