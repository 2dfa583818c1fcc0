"""`.bin` files: float32 values, with nothing that says how many belong to a point."""

from pathlib import Path

import numpy as np

from warpcert.data.attributes import Attributes, named_attributes
from warpcert.data.cloud import Contents
from warpcert.data.columns import XYZ, Columns, are_whole, chosen_columns, named_columns
from warpcert.errors import WarpcertError
from warpcert.features import Features

_KITTI = (*XYZ, "reflectance")
_NUSCENES = (*XYZ, "intensity", "ring")
_SCANOBJECTNN = (*XYZ, "nx", "ny", "nz", "r", "g", "b", "instance", "semantic")
_HOW_TO_NAME = "name every column with --columns, as in x,y,z or x,y,z,intensity,ring"
#: Values of another type, read as float32, are soon larger than any coordinate.
_MAX_COORDINATE = 1e9


def read_raw(path: Path, columns: Columns, features: Features) -> Contents:
    if path.stat().st_size % 4:
        raise WarpcertError("it is cut short, or does not hold float32 values")
    values = np.fromfile(path, "<f4")
    count = float(values[0])
    if columns in (None, XYZ) and count.is_integer() and len(values) == 11 * count + 1:
        return _scanobjectnn(values[1:].reshape(-1, 11), features)
    known = _known_layout(path.name, values)
    if known and (columns is None or columns == XYZ or columns[0].isdecimal()):
        names, chosen = known, chosen_columns(columns or XYZ, known, len(known))
    elif columns is None or columns[0].isdecimal():
        raise WarpcertError(
            f"its {len(values):,} values are cut short, or not clearly KITTI, nuScenes or ScanObjectNN; {_HOW_TO_NAME}"
        )
    elif len(values) % len(columns) or (columns == XYZ and _alternate(values.reshape(-1, 3))):
        raise WarpcertError(f"its {len(values):,} values are not rows of {len(columns)}; {_HOW_TO_NAME}")
    else:
        names, chosen = columns, named_columns(columns)
    rows = values.reshape(-1, len(names))
    points = rows[:, chosen]
    if (np.abs(points[np.isfinite(points)]) > _MAX_COORDINATE).any():
        raise WarpcertError("its values do not look like float32 coordinates; save them as .npy")
    return Contents(points, attributes=_attributes(rows, names, features))


def _attributes(rows: np.ndarray, names: tuple[str, ...], features: Features) -> Attributes:
    return {feature: rows[:, own] for feature, own in named_attributes(names, features).items()}


def _scanobjectnn(rows: np.ndarray, features: Features) -> Contents:
    """The object is the commonest semantic label other than 0, 1 and 2, as in the dataset's own loader."""
    semantic = rows[:, -1]
    labels, sizes = np.unique(semantic[~np.isin(semantic, (0, 1, 2))], return_counts=True)
    foreground = semantic == labels[sizes.argmax()] if len(labels) else None
    return Contents(rows[:, :3], foreground=foreground, attributes=_attributes(rows, _SCANOBJECTNN, features))


def _known_layout(name: str, values: np.ndarray) -> Columns:
    if name.lower().endswith(".pcd.bin") and len(values) % 5 == 0 and are_whole(values[4::5]):
        return _NUSCENES
    if len(values) % 4 or (values[3::4] < 0).any():
        return None
    rows = values.reshape(-1, 4)
    # Cut into fours, rows of 3, 5, 6 or 7 put the same mix of values in the second column and the fourth.
    could_be_recut = any(len(values) % width == 0 for width in (3, 5, 7))
    stands_apart = np.ptp(rows[:, 3]) == 0 or _outside(rows[:, 1], rows[:, 3]) >= 10 + len(rows) // 25
    if (could_be_recut and not stands_apart) or _alternate(rows):
        return None
    return _KITTI


def _alternate(rows: np.ndarray) -> bool:
    """Whether odd and even rows hold different things, as when the true rows are twice as long."""
    return any(_outside(column[::2], column[1::2]) > 8 + len(rows) / 4 for column in rows.T)


def _outside(first: np.ndarray, second: np.ndarray) -> int:
    """How many values of one lie outside the range of the other."""
    counts = []
    for values, others in ((first, second), (second, first)):
        low, high = np.nanmin(others, initial=np.inf), np.nanmax(others, initial=-np.inf)
        counts.append(int(((values < low) | (values > high)).sum()))
    return max(counts)
