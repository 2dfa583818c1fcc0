"""Which columns of a table or an array are x, y and z."""

import re
from collections.abc import Sequence
from itertools import product

import numpy as np

from warpcert.errors import WarpcertError

#: What a user gives: names, or positions from 1, as "x,y,z" or as a sequence.
GivenColumns = str | Sequence[str | int] | None
Columns = tuple[str, ...] | None

XYZ = ("x", "y", "z")
#: With more unnamed columns than this, it is a grid or a transposed cloud.
MAX_COLUMNS = 16
HOW_TO_CHOOSE = "choose x, y and z with --columns, by name or by position from 1"

_PLAN_NAMES = (({"x"}, {"y"}), ({"easting", "east", "e"}, {"northing", "north", "n"}))
_HEIGHT_NAMES = ({"z"}, {"elevation", "elev", "height", "altitude", "alt", "h", "up"})
_OTHER_COORDINATES = {
    *("lat", "latitude", "lon", "long", "lng", "longitude", "range", "azimuth", "r", "rho", "theta", "phi"),
    *("row", "col", "u", "v", "depth", "nx", "ny", "nz"),
}
_COORDINATES = _OTHER_COORDINATES.union(*_PLAN_NAMES[0], *_PLAN_NAMES[1], *_HEIGHT_NAMES)
_QUALIFIER = r"(?:pos|position|points?|coords?|coordinates?|location|cartesian|world|global|local|utm)"
_UNIT = r"(?:[mck]?m|ft|feet|meters?|metres?|deg)"
_DECORATED = re.compile(rf"(?:{_QUALIFIER} ?)?(\w+?)(?: ?{_QUALIFIER})?(?: {_UNIT})?")
_PARAVIEW = {"points 0": "x", "points 1": "y", "points 2": "z"}
#: Seconds since 1970 are larger, and eastings are smaller.
_CLOCK_TIME = 1e8


def checked_columns(given: GivenColumns) -> Columns:
    if given is None:
        return None
    columns = tuple(str(column).strip() for column in (given.split(",") if isinstance(given, str) else given))
    if len(columns) < 3 or not all(columns) or (len(columns) == 3 and len(set(columns)) < 3):
        raise WarpcertError(f"--columns takes three different names or positions, as in x,y,z or 2,3,4, not {given!r}")
    return columns


def chosen_columns(columns: Sequence[str], names: Sequence[str], width: int, count: int = 3) -> list[int]:
    """Where the user's columns are, counted from 0. With features, there may be `count` of them."""
    if len(columns) not in (3, count):
        with_features = f", or {count} with the features" if count > 3 else ""
        raise WarpcertError(f"--columns takes three columns here, for x, y and z{with_features}, not {len(columns)}")
    chosen = [_position(column, names, width) for column in columns]
    if len(set(chosen)) < len(chosen):
        raise WarpcertError(f"--columns {','.join(columns)} takes one column twice")
    return chosen


def _position(column: str, names: Sequence[str], width: int) -> int:
    if column.isdecimal():
        if not 1 <= int(column) <= width:
            raise WarpcertError(f"--columns counts from 1 to {width} here, so there is no column {column}")
        return int(column) - 1
    if not names:
        raise WarpcertError(f"it has no header that names each column, so --columns needs positions, not {column!r}")
    exact = [position for position, name in enumerate(names) if name == column]
    matches = exact or [position for position, name in enumerate(names) if words(name) == words(column)]
    if len(matches) != 1:
        raise WarpcertError(f"--columns asks for {column!r}, which is not exactly one of its columns: {listed(names)}")
    return matches[0]


def named_columns(names: Sequence[str]) -> list[int]:
    """The columns that a header calls x, y and z."""
    bare = [_bare(name) for name in names]
    for (east, north), height in product(_PLAN_NAMES, _HEIGHT_NAMES):
        found = [[position for position, name in enumerate(bare) if name in axis] for axis in (east, north, height)]
        if all(len(positions) == 1 for positions in found):
            return [positions[0] for positions in found]
        if all(found):
            break
    raise WarpcertError(f"its header does not name x, y and z once each: {listed(names)}; {HOW_TO_CHOOSE}")


def names_coordinates(names: Sequence[str]) -> bool:
    """Whether these are a header's words, be it for x, y and z or for coordinates of another kind."""
    return sum(_bare(name) in _COORDINATES for name in names) >= 2


def without_units(text: str) -> str:
    return re.sub(r" *(\(.*?\)|\[.*?\])", "", text)


def words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", without_units(name).casefold()))


def _bare(name: str) -> str:
    """`Position X (m)` is `x`."""
    plain = words(name)
    match = _DECORATED.fullmatch(plain)
    return _PARAVIEW.get(plain, match[1] if match else plain)


def listed(cells: Sequence[object]) -> str:
    shown = ", ".join(f"{position}={str(cell)[:24]!r}" for position, cell in enumerate(cells[:MAX_COLUMNS], 1))
    return shown + (", ..." if len(cells) > MAX_COLUMNS else "")


def are_whole(values: np.ndarray) -> bool:
    return bool((values == np.round(values)).all())


def are_normals_or_colours(triples: np.ndarray) -> bool:
    triples = triples[np.isfinite(triples).all(1)].astype(np.float64)
    if triples.shape[1] != 3 or not len(triples) or np.abs(triples).max() > 255:
        return False
    are_unit = np.mean(np.abs(np.linalg.norm(triples, axis=1) - 1) < 0.02) > 0.9
    return bool(are_unit or (are_whole(triples) and triples.min() >= 0))


def check_unnamed(
    points: np.ndarray, first_row: Sequence[object], width: int, has_attributes: bool, is_xyz_first: bool = True
) -> None:
    """Refuse the first three of `width` unnamed columns where they could well be something else.

    Normals or colours in the next three, `has_attributes`, show that nothing stands before x.
    """
    if width > MAX_COLUMNS or (width > 3 and len(points) == 3):
        problem = f"its rows of {width:,} numbers could be a grid, or have a point to a column"
    elif width > 3 and not is_xyz_first:
        problem = f"it has {width} numeric columns and no names"
    elif _starts_with_label(points, could_be_shifted=width > 3 and not has_attributes):
        problem = "its first column looks like an id or a time"
    else:
        return
    raise WarpcertError(f"{problem}: {listed(first_row)}; {HOW_TO_CHOOSE}")


def _starts_with_label(points: np.ndarray, could_be_shifted: bool) -> bool:
    """A column that counts is never x. Where the fourth could be z, nor is one in order, or the only whole one."""
    spread = points[:: len(points) // 4096 + 1].astype(np.float64)
    spread = spread[np.isfinite(spread).all(1)]
    if len(spread) < (2 if could_be_shifted else 5):
        return False
    first, others, steps = spread[:, 0], spread[:, 1:], np.diff(spread[:, 0])
    is_clock = first.min() > max(_CLOCK_TIME, 100 * np.abs(others).max()) or np.ptp(steps) < 1e-3 * steps.min()
    is_dense = len(np.unique(first)) == len(first) and np.ptp(first) < 2 * len(points)
    if is_clock or (are_whole(first) and (steps.min() > 0 or is_dense)):
        return True
    is_in_order = max(np.mean(steps >= 0), np.mean(steps <= 0)) > 0.9
    return could_be_shifted and bool(is_in_order or (are_whole(first) and not are_whole(others)))
