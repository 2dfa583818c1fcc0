"""Arrays in memory, and in HDF5, NPZ and NPY files."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warpcert.data.attributes import Attributes, attribute_columns, from_arrays
from warpcert.data.cloud import Contents
from warpcert.data.columns import (
    MAX_COLUMNS,
    XYZ,
    Columns,
    are_normals_or_colours,
    check_unnamed,
    chosen_columns,
    named_columns,
)
from warpcert.data.limits import MAX_BYTES, check_claim, check_file
from warpcert.errors import WarpcertError
from warpcert.features import Features, width_of

ARRAY_SUFFIXES = (".h5", ".hdf5", ".npz", ".npy")
_POINT_KEYS = ("data", "points", "clouds", "xyz", "pos", "vertices", "x", "arr_0")


def to_numpy(array: Any) -> np.ndarray:
    """A pandas data frame keeps its columns' names, if it has any."""
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu()
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy()
    if hasattr(array, "to_records") and any(isinstance(name, str) for name in array.columns):
        return array.to_records(index=False)
    if hasattr(array, "columns") and not hasattr(array, "to_records"):
        raise WarpcertError(
            "of data frames, only pandas' are read by their columns' names; pass x, y and z as an array"
        )
    return np.asarray(array)


def array_contents(array: Any, columns: Columns, features: Features = (), beside: Attributes | None = None) -> Contents:
    """One cloud, with a point to a row. Its features are among its columns, unless they are `beside` it."""
    array, beside = to_numpy(array), beside or {}
    inside = tuple(feature for feature in features if feature not in beside)
    if names := array.dtype.names:
        count = width_of(inside)
        chosen = named_columns(names) if columns is None else chosen_columns(columns, names, len(names), count)[:3]
        found = attribute_columns(names, len(names), columns, inside)
        points, *values = (np.stack([array[names[at]].ravel() for at in own], 1) for own in (chosen, *found.values()))
        return Contents(_rows(points), attributes={**beside, **dict(zip(found, values))})
    rows = _rows(array)
    width = rows.shape[1]
    attributes = {
        **beside,
        **{name: rows[:, own] for name, own in attribute_columns((), width, columns, inside).items()},
    }
    if columns is not None and columns != XYZ:
        return Contents(rows[:, chosen_columns(columns, (), width, width_of(inside))[:3]], attributes=attributes)
    if width > 3 and len(rows):
        check_unnamed(rows[:, :3], rows[0].tolist(), width, are_normals_or_colours(rows[:256, 3:6]))
    return Contents(rows[:, :3], attributes=attributes)


def _rows(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "fiu":
        raise WarpcertError(f"it holds {array.dtype} values, not numbers")
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim == 2 and len(array) == 3 and array.shape[1] > MAX_COLUMNS:
        array = array.T
    if array.ndim != 2 or array.shape[1] < 3:
        raise WarpcertError(f"a cloud has shape (points, 3), not {array.shape}")
    return array


@contextmanager
def open_arrays(path: Path) -> Iterator[Mapping[str, Any]]:
    """The named arrays of an HDF5, NPZ or NPY file. Pickled arrays are refused."""
    check_file(path)
    try:
        if path.suffix.lower() == ".npy":
            yield {"data": np.load(path, mmap_mode="r", allow_pickle=False)}
        elif path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as archive:
                if sum(member.file_size for member in archive.zip.infolist()) > MAX_BYTES:
                    raise WarpcertError(f"it unpacks to over the limit of {MAX_BYTES // 2**30} GiB")
                yield archive
        else:
            import h5py

            with h5py.File(path, "r") as file:
                _check_self_contained(file)
                yield file
    except ValueError as error:
        if re.search("allow_pickle|Python objects", str(error)):
            raise WarpcertError("it holds pickled objects, which could run code; save plain numeric arrays") from error
        raise


def _check_self_contained(file: Any) -> None:
    import h5py

    def points_elsewhere(name: str, link: Any) -> str | None:
        item = file[name] if isinstance(link, h5py.HardLink) else None
        is_stored_elsewhere = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if is_stored_elsewhere or isinstance(link, h5py.ExternalLink) else None

    if name := file.visititems_links(points_elsewhere):
        raise WarpcertError(f"its array {name!r} is in another file, which is not opened; save the values themselves")


def find_array(arrays: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    keys = {key.lower(): key for key in arrays}
    return next((arrays[keys[name]] for name in names if name in keys), None)


def points_array(arrays: Mapping[str, Any]) -> Any:
    points = arrays[next(iter(arrays))] if len(arrays) == 1 else find_array(arrays, _POINT_KEYS)
    if points is None:
        raise WarpcertError(f"it has no array named {', '.join(_POINT_KEYS)}; it has {', '.join(arrays)}")
    check_claim(points.size // 3)
    if points.ndim == 1 and {"x", "y", "z"} <= set(arrays):
        return np.stack([arrays[axis] for axis in "xyz"], 1)
    return points


def read_array(path: Path, columns: Columns, features: Features) -> Contents:
    with open_arrays(path) as arrays:
        points = points_array(arrays)
        contents = array_contents(points, columns, features, from_arrays(arrays, features, points.shape[:-1]))
        return contents._replace(vertices=np.array(contents.vertices))
