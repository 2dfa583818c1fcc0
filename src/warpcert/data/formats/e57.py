"""E57: all its scans, each moved by its pose."""

import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from warpcert.data.attributes import Attributes, end_to_end
from warpcert.data.cloud import Contents
from warpcert.data.limits import check_claim
from warpcert.errors import WarpcertError
from warpcert.features import COLOURS, INTENSITY, NORMALS, Features

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_FIELDS = {
    NORMALS: ("nor:normalX", "nor:normalY", "nor:normalZ"),
    COLOURS: ("colorRed", "colorGreen", "colorBlue"),
    INTENSITY: ("intensity",),
}
_PAGE, _CHECKSUM = 1024, 4


def read_e57(path: Path, features: Features) -> Contents:
    _check_self_contained(path)
    try:
        from pye57 import libe57
    except ImportError as error:
        raise WarpcertError("E57 needs the package pye57; install it, or export the scan as LAS or PLY") from error

    file = libe57.ImageFile(str(path), "r")
    try:
        listed = file.root()["data3D"]
        scans = [listed[position] for position in range(len(listed))]
        check_claim(sum(scan["points"].childCount() for scan in scans), 100 * path.stat().st_size)
        scans = [scan for scan in scans if scan["points"].childCount()]
        parts = [_posed(_points(file, scan["points"]), scan) for scan in scans]
        attributes = end_to_end([_attributes(file, scan, features) for scan in scans])
    finally:
        file.close()
    return Contents(np.concatenate([np.empty((0, 3)), *parts]), attributes=attributes)


def _check_self_contained(path: Path) -> None:
    """The library's XML parser would open the files and addresses that a document type or a schema names."""
    with path.open("rb") as file:
        header = file.read(48)
        if len(header) < 48 or not header.startswith(b"ASTM-E57"):
            raise WarpcertError("it does not start as an E57 file does")
        size, xml_offset, xml_size = struct.unpack_from("<3Q", header, 16)
        if max(size, xml_offset + xml_size) > path.stat().st_size:
            raise WarpcertError("it is cut short")
        start = xml_offset % _PAGE
        file.seek(xml_offset - start)
        pages = [file.read(_PAGE)[:-_CHECKSUM] for _ in range((start + xml_size) // (_PAGE - _CHECKSUM) + 1)]
    xml = b"".join(pages)[start : start + xml_size].decode()
    if re.search(r"<!DOCTYPE|[sS]chemaLocation\s*=|\x00", xml):
        raise WarpcertError("its description refers to other files, which are not opened")


def _prototype(records: Any) -> Any:
    from pye57 import libe57

    return libe57.StructureNode(records.prototype())


def _values(file: Any, records: Any, fields: Sequence[str]) -> np.ndarray:
    """A row for each field."""
    from pye57 import libe57

    count = records.childCount()
    values, buffers = np.zeros((len(fields), count)), libe57.VectorSourceDestBuffer()
    for field, row in zip(fields, values):
        buffers.append(libe57.SourceDestBuffer(file, field, row, count, True, True))
    reader = records.reader(buffers)
    try:
        check_claim(count, reader.read())
    finally:
        reader.close()
    return values


def _attributes(file: Any, scan: Any, features: Features) -> Attributes:
    records = scan["points"]
    prototype = _prototype(records)
    defined = {prototype.get(position).elementName() for position in range(prototype.childCount())}
    found = {name: _values(file, records, _FIELDS[name]).T for name in features if defined >= set(_FIELDS[name])}
    if NORMALS in found:
        found[NORMALS] = _turned(found[NORMALS], scan)
    return found


def _points(file: Any, records: Any) -> np.ndarray:
    """Rays that did not return stay in place, as NaN."""
    prototype = _prototype(records)
    is_cartesian = prototype.isDefined(_CARTESIAN[0])
    state = "cartesianInvalidState" if is_cartesian else "sphericalInvalidState"
    fields = _CARTESIAN if is_cartesian else _SPHERICAL
    values = _values(file, records, [*fields, state] if prototype.isDefined(state) else fields)
    points = values[:3].T if is_cartesian else _from_spherical(*values[:3])
    is_missing = values[3:].any(0)
    if prototype.isDefined("rowIndex") or not is_cartesian:  # A scanner's grid may mark them with zeros alone.
        is_missing |= ~points.any(1)
    points[is_missing] = np.nan
    return points


def _from_spherical(distance: np.ndarray, azimuth: np.ndarray, elevation: np.ndarray) -> np.ndarray:
    level = distance * np.cos(elevation)
    return np.stack([level * np.cos(azimuth), level * np.sin(azimuth), distance * np.sin(elevation)], 1)


def _turned(vectors: np.ndarray, scan: Any) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    if not scan.isDefined("pose/rotation"):
        return vectors
    quaternion = [scan["pose"]["rotation"][part].value() for part in "xyzw"]
    return vectors @ Rotation.from_quat(quaternion).as_matrix().T


def _posed(points: np.ndarray, scan: Any) -> np.ndarray:
    points = _turned(points, scan)
    if scan.isDefined("pose/translation"):
        points = points + [scan["pose"]["translation"][axis].value() for axis in "xyz"]
    return points
