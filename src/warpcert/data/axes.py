"""The one place where an up axis is converted. Inside warpcert z is up."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np

from warpcert.errors import look_up

if TYPE_CHECKING:
    from torch import Tensor

Points = TypeVar("Points", np.ndarray, "Tensor")

# For each up axis: where x, y and z come from, and which of them is negated. Each is a rotation, never a mirror.
_TURNS: dict[str, tuple[list[int], int | None]] = {
    "z": ([0, 1, 2], None),
    "y": ([0, 2, 1], 1),
    "x": ([2, 1, 0], 0),
    "-y": ([0, 2, 1], 2),
    "-x": ([2, 1, 0], 2),
    "-z": ([1, 0, 2], 2),
}


def checked_axis(up: str) -> str:
    look_up("up axis", up.lower(), _TURNS)
    return up.lower()


def to_z_up(points: Points, up: str) -> Points:
    order, negated = _TURNS[up]
    if negated is None:
        return points
    turned = 1 * points  # A list of columns would be a constant, which an exported loop cannot hold.
    for axis, source in enumerate(order):
        turned[..., axis] = -points[..., source] if axis == negated else points[..., source]
    return turned


def from_z_up(points: Points, up: str) -> Points:
    inverse = {"y": "-y", "-y": "y", "x": "-x", "-x": "x"}
    return to_z_up(points, inverse.get(up, up))
