"""The one place where an up axis is converted. Inside warpcert z is up."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np

from warpcert.errors import look_up
from warpcert.features import NORMALS, Features, columns_of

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


def to_z_up(points: Points, up: str, features: Features = ()) -> Points:
    """Normals turn with the coordinates."""
    order, negated = _TURNS[up]
    if negated is None:
        return points
    turned = 1 * points  # A list of columns would be a constant, which an exported loop cannot hold.
    for start in [0, columns_of(features)[NORMALS].start] if NORMALS in features else [0]:
        for axis, source in enumerate(order):
            turned[..., start + axis] = points[..., start + source] * (-1 if axis == negated else 1)
    return turned


def from_z_up(points: Points, up: str, features: Features = ()) -> Points:
    inverse = {"y": "-y", "-y": "y", "x": "-x", "-x": "x"}
    return to_z_up(points, inverse.get(up, up), features)
