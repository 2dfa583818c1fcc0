"""Reading one file, whatever its format."""

import warnings
from collections.abc import Callable
from pathlib import Path

from warpcert.data.cloud import Contents
from warpcert.data.columns import XYZ, Columns, GivenColumns, checked_columns
from warpcert.data.formats.arrays import ARRAY_SUFFIXES, read_array
from warpcert.data.formats.e57 import read_e57
from warpcert.data.formats.glb import read_glb
from warpcert.data.formats.las import read_las
from warpcert.data.formats.obj import read_obj
from warpcert.data.formats.off import read_off
from warpcert.data.formats.pcd import read_pcd
from warpcert.data.formats.ply import read_ply
from warpcert.data.formats.raw import read_raw
from warpcert.data.formats.stl import read_stl
from warpcert.data.formats.tables import XYZ_FIRST_SUFFIXES, read_table
from warpcert.data.limits import check_file
from warpcert.errors import WarpcertError, blame
from warpcert.features import Features

#: Formats that say which values are x, y and z.
_READERS: dict[str, Callable[[Path, Features], Contents]] = {
    ".ply": read_ply,
    ".off": read_off,
    ".obj": read_obj,
    ".stl": lambda path, features: read_stl(path),
    ".glb": read_glb,
    ".pcd": read_pcd,
    ".las": read_las,
    ".laz": read_las,
    ".e57": read_e57,
}
_COLUMN_READERS: dict[str, Callable[[Path, Columns, Features], Contents]] = {
    ".bin": read_raw,
    **dict.fromkeys((*XYZ_FIRST_SUFFIXES, ".txt", ".csv", ".tsv"), read_table),
    **dict.fromkeys(ARRAY_SUFFIXES, read_array),
}


def read_scan(path: Path, *, columns: GivenColumns = None, features: Features = ()) -> Contents:
    chosen, suffix = checked_columns(columns), path.suffix.lower()
    with blame(path), warnings.catch_warnings(action="ignore"):
        check_file(path)
        if suffix in _COLUMN_READERS:
            return _COLUMN_READERS[suffix](path, chosen, features).with_features(features)
        if suffix not in _READERS:
            raise WarpcertError(f"unknown format; warpcert reads {' '.join([*_READERS, *_COLUMN_READERS])}")
        if chosen not in (None, XYZ):
            raise WarpcertError("this format names its own x, y and z; --columns is for tables, arrays and .bin files")
        return _READERS[suffix](path, features).with_features(features)
