"""One reader for each file format. A reader returns the file's own coordinates and converts nothing."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from warpcert.data.cloud import Scan
from warpcert.data.tables import read_table
from warpcert.errors import WarpcertError, first_line

MAX_BYTES = 8 * 2**30
MAX_SCAN_POINTS = 200_000_000
ARRAY_SUFFIXES = (".h5", ".hdf5", ".npz", ".npy")
_POINT_KEYS = ("data", "points", "clouds", "xyz", "pos", "vertices", "x", "arr_0")


@contextmanager
def blame(source: object) -> Iterator[None]:
    """Name the source in any error. Readers raise all kinds on a damaged file."""
    try:
        yield
    except WarpcertError as error:
        raise WarpcertError(str(error) if str(error).startswith(str(source)) else f"{source}: {error}") from error
    except Exception as error:
        raise WarpcertError(
            f"{source}: cannot be read, it may be damaged or cut short ({first_line(error)})"
        ) from error


def read_scan(path: Path) -> Scan:
    with blame(path), warnings.catch_warnings(action="ignore"):
        check_file(path)
        if path.suffix.lower() not in READERS:
            raise WarpcertError(f"unknown format; warpcert reads {' '.join(READERS)}")
        return READERS[path.suffix.lower()](path)


def check_file(path: Path) -> None:
    if not path.is_file():
        raise WarpcertError("no such file")
    if not path.stat().st_size:
        raise WarpcertError("the file is empty")
    if path.stat().st_size > MAX_BYTES:
        raise WarpcertError(f"the file is over the limit of {MAX_BYTES // 2**30} GiB")


def check_claim(claimed: int, room: float = np.inf) -> None:
    """Refuse a header's count before anything is allocated for it."""
    if claimed > room:
        raise WarpcertError(f"its header claims {claimed:,} elements, but the file is cut short or holds fewer")
    if claimed > MAX_SCAN_POINTS:
        raise WarpcertError(f"its header claims {claimed:,} points, over the limit of {MAX_SCAN_POINTS:,}")


def coordinates(array: Any) -> np.ndarray:
    """The x, y and z of an array with a point to a row, or with a point to a column."""
    array = np.asarray(array)
    if array.dtype.names:
        fields = {name.lower(): name for name in array.dtype.names}
        array = np.stack([array[fields[axis]].ravel() for axis in "xyz"], 1)
    if array.dtype.kind not in "fiu":
        raise WarpcertError(f"it holds {array.dtype} values, not numbers")
    if array.ndim == 2 and len(array) == 3 and array.shape[1] > 16:
        array = array.T
    if array.ndim != 2 or not 3 <= array.shape[1] <= 16:
        raise WarpcertError(f"a cloud has shape (points, 3), not {array.shape}")
    return array[:, :3]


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
                yield file
    except ValueError as error:
        if re.search("allow_pickle|Python objects", str(error)):
            raise WarpcertError("it holds pickled objects, which could run code; save plain numeric arrays") from error
        raise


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


def _read_array(path: Path) -> Scan:
    with open_arrays(path) as arrays:
        return Scan(np.array(coordinates(points_array(arrays))))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2**16)


def _read_mesh(path: Path, vertices: int = 0, faces: int = 0) -> Scan:
    """Read with trimesh, which accepts a text file that ends early: the header's counts catch that."""
    import trimesh

    check_claim(max(vertices, faces), path.stat().st_size)
    options = {"process": False, "maintain_order": True, "fix_texture": False, "skip_materials": True}
    parts = trimesh.load_scene(path, path.suffix[1:].lower(), group_material=False, **options).geometry.values()
    points, triangles = [np.empty((0, 3))], [np.empty((0, 3), np.int64)]
    for part in parts:
        if len(getattr(part, "faces", ())):
            triangles.append(np.asarray(part.faces) + sum(map(len, points)))
        points.append(np.asarray(part.vertices))
    scan_points, scan_faces = np.concatenate(points), np.concatenate(triangles)
    check_claim(vertices, len(scan_points))
    check_claim(faces, len(scan_faces))
    if len(scan_faces) and not 0 <= scan_faces.min() <= scan_faces.max() < len(scan_points):
        raise WarpcertError("a face names a vertex that does not exist")
    return Scan(scan_points, scan_faces if len(scan_faces) else None)


def _read_ply(path: Path) -> Scan:
    counts = dict(re.findall(rb"element\s+(\w+)\s+(\d+)", _head(path).partition(b"end_header")[0]))
    return _read_mesh(path, int(counts.get(b"vertex", 0)), int(counts.get(b"face", 0)))


def _read_off(path: Path) -> Scan:
    counts = re.search(rb"OFF\s*(\d+)\s+(\d+)", re.sub(rb"#.*", b"", _head(path)))
    if counts is None:
        raise WarpcertError("it does not start with OFF and its counts")
    return _read_mesh(path, int(counts[1]), int(counts[2]))


def _read_stl(path: Path) -> Scan:
    """STL repeats a vertex for each triangle. Merging in order of appearance keeps a deformed file's numbering."""
    scan = _read_mesh(path)
    if scan.faces is None:
        raise WarpcertError("it has no triangles, or is cut short")
    _, first, inverse = np.unique(scan.vertices, axis=0, return_index=True, return_inverse=True)
    return Scan(scan.vertices[np.sort(first)], first.argsort().argsort()[inverse.ravel()][scan.faces])


def _read_pcd(path: Path) -> Scan:
    from pypcd4 import PointCloud

    claim = re.search(rb"POINTS\s+(\d+)", _head(path))
    claimed = int(claim[1]) if claim else 0
    check_claim(claimed, 100 * path.stat().st_size)
    points = coordinates(np.atleast_1d(PointCloud.from_path(path).pc_data))
    check_claim(claimed, len(points))
    return Scan(points)


def _read_las(path: Path) -> Scan:
    import laspy

    with laspy.open(path) as file:
        check_claim(file.header.point_count, 100 * path.stat().st_size)
        chunks = [np.stack([chunk.x, chunk.y, chunk.z], 1) for chunk in file.chunk_iterator(2**20)]
        check_claim(file.header.point_count, sum(map(len, chunks)))
    return Scan(np.concatenate([np.empty((0, 3)), *chunks]))


def _read_bin(path: Path) -> Scan:
    """ScanObjectNN: a count, then 11 floats a point. KITTI: x, y, z and a reflectance."""
    values = np.fromfile(path, "<f4")
    count = float(values[0])
    if count.is_integer() and len(values) == 11 * count + 1:
        rows = values[1:].reshape(-1, 11)
        # The object is the commonest semantic label other than 0, 1 and 2, as in the dataset's own loader.
        labels, sizes = np.unique(rows[~np.isin(rows[:, -1], (0, 1, 2)), -1], return_counts=True)
        return Scan(rows[:, :3], foreground=rows[:, -1] == labels[sizes.argmax()] if len(labels) else None)
    if count.is_integer() and count > 500:  # Farther than a lidar sees, so a count.
        raise WarpcertError(f"its first value claims {count:,.0f} ScanObjectNN points, which its size does not match")
    if path.stat().st_size % 16 or (values[3::4] < 0).any():
        raise WarpcertError("it is cut short, or is neither KITTI (x, y, z, reflectance) nor ScanObjectNN")
    return Scan(values.reshape(-1, 4)[:, :3])


READERS: dict[str, Callable[[Path], Scan]] = {
    ".ply": _read_ply,
    ".off": _read_off,
    ".obj": _read_mesh,
    ".stl": _read_stl,
    ".pcd": _read_pcd,
    ".las": _read_las,
    ".laz": _read_las,
    ".bin": _read_bin,
    **dict.fromkeys((".xyz", ".pts", ".txt", ".csv", ".tsv", ".asc"), lambda path: Scan(read_table(path))),
    **dict.fromkeys(ARRAY_SUFFIXES, _read_array),
}
