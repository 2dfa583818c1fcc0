"""Finding normals, colours and intensity among a file's other values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from warpcert.data.columns import Columns, chosen_columns, listed, words
from warpcert.errors import WarpcertError
from warpcert.features import COLOURS, INTENSITY, NORMALS, WIDTHS, Features, columns_of, width_of

#: Each feature's values, (points, its width).
Attributes = Mapping[str, np.ndarray]

_RGB = ("red", "green", "blue")
_COLUMN_NAMES: dict[str, list[Sequence[str]]] = {
    NORMALS: [
        *([f"{prefix}{axis}" for axis in "xyz"] for prefix in ("n", "n ", "normal", "normal ")),
        [f"normals {axis}" for axis in range(3)],
    ],
    COLOURS: [_RGB, "rgb", ("rf", "gf", "bf"), [f"diffuse {own}" for own in _RGB]],
    INTENSITY: [[name] for name in ("intensity", "scalar intensity", "reflectance", "reflectivity", "remission", "i")],
}
_ARRAY_NAMES = {
    NORMALS: ("normal", "normals", "norm"),
    COLOURS: ("colour", "colours", "color", "colors", "rgb"),
    INTENSITY: ("intensity", "intensities"),
}


def attribute_columns(names: Sequence[str], width: int, columns: Columns, features: Features) -> dict[str, list[int]]:
    """Where a table's features are: where `columns` goes on to say, or the header does, or else after x, y and z."""
    if columns and len(columns) > 3:
        positions = chosen_columns(columns, names, width, width_of(features))
    elif names:
        return named_attributes(names, features)
    elif not features or (width == width_of(features) and columns in (None, ("x", "y", "z"), ("1", "2", "3"))):
        positions = list(range(width))
    else:
        raise WarpcertError(
            f"it has {width} columns and no names, and x, y, z and {', '.join(features)} take {width_of(features)}"
            + ("; list those with --columns, by position from 1" if width >= width_of(features) else "")
        )
    return {feature: positions[own] for feature, own in columns_of(features).items()}


def named_attributes(names: Sequence[str], features: Features) -> dict[str, list[int]]:
    plain, found = [words(name) for name in names], {}
    for feature in features:
        spelling = next((own for own in _COLUMN_NAMES[feature] if all(plain.count(name) == 1 for name in own)), None)
        if spelling is None:
            usual = ", ".join(_COLUMN_NAMES[feature][0])
            raise WarpcertError(f"it has no {feature} ({usual}) among its values: {listed(names)}")
        found[feature] = [plain.index(name) for name in spelling]
    return found


def from_fields(names: Sequence[str], values: Callable[[str], Any], features: Features) -> Attributes:
    """For formats that name each value of a point."""
    found = named_attributes(names, features)
    return {feature: np.stack([values(names[column]) for column in own], 1) for feature, own in found.items()}


def from_arrays(arrays: Mapping[str, Any], features: Features, points: tuple[int, ...]) -> Attributes:
    """The features that have arrays of their own, for coordinates of shape (*points, 3)."""
    keys, found = {key.lower(): key for key in arrays}, {}
    for feature in features:
        if key := next((keys[name] for name in _ARRAY_NAMES[feature] if name in keys), None):
            shape = (*points, WIDTHS[feature])
            if tuple(arrays[key].shape) not in (shape, points if WIDTHS[feature] == 1 else shape):
                raise WarpcertError(f"its array {key!r} has shape {tuple(arrays[key].shape)}, not {shape}")
            found[feature] = np.asarray(arrays[key]).reshape(shape)
    return found


def end_to_end(parts: Sequence[Attributes]) -> Attributes:
    """The features that every part of a file has."""
    shared = [feature for feature in WIDTHS if parts and all(feature in part for part in parts)]
    return {feature: np.concatenate([part[feature] for part in parts]) for feature in shared}


def standardised(feature: str, values: np.ndarray) -> np.ndarray:
    """Colours go from 0 to 1. Normals and intensity stay as they are."""
    finite = values[np.isfinite(values).all(1)]
    if feature == NORMALS:
        lengths = np.linalg.norm(finite[:: len(finite) // 4096 + 1].astype(np.float64), axis=1)
        if not lengths.any() or np.mean(np.abs(lengths[lengths > 0] - 1) < 0.05) < 0.9:
            raise WarpcertError("its normals are not of unit length, so they are missing or are something else")
    if feature != COLOURS:
        return values
    low, high = float(finite.min(initial=0)), 255 if values.dtype == np.uint8 else float(finite.max(initial=0))
    if low < 0 or high > 65535 or (high > 1 and (finite % 1).any()):
        raise WarpcertError("its colours are neither fractions from 0 to 1, nor whole numbers of 8 or 16 bits")
    return values.astype(np.float64) / next(full for full in (1, 255, 65535) if high <= full)
