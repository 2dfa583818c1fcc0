"""E57: all its scans, each moved by its pose."""

import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from warpcert.data.cloud import Contents
from warpcert.data.limits import check_claim
from warpcert.errors import WarpcertError

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_PAGE, _CHECKSUM = 1024, 4


def read_e57(path: Path) -> Contents:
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
        parts = [_posed(_points(file, scan["points"]), scan) for scan in scans if scan["points"].childCount()]
    finally:
        file.close()
    return Contents(np.concatenate([np.empty((0, 3)), *parts]))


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


def _points(file: Any, records: Any) -> np.ndarray:
    """Rays that did not return stay in place, as NaN."""
    from pye57 import libe57

    prototype, count = libe57.StructureNode(records.prototype()), records.childCount()
    is_cartesian = prototype.isDefined(_CARTESIAN[0])
    state = "cartesianInvalidState" if is_cartesian else "sphericalInvalidState"
    fields = [*(_CARTESIAN if is_cartesian else _SPHERICAL), state]
    values, buffers = np.zeros((4, count)), libe57.VectorSourceDestBuffer()
    for field, row in zip(fields, values):
        if field != state or prototype.isDefined(state):
            buffers.append(libe57.SourceDestBuffer(file, field, row, count, True, True))
    reader = records.reader(buffers)
    try:
        check_claim(count, reader.read())
    finally:
        reader.close()
    points = values[:3].T if is_cartesian else _from_spherical(*values[:3])
    is_missing = values[3] != 0
    if prototype.isDefined("rowIndex") or not is_cartesian:  # A scanner's grid may mark them with zeros alone.
        is_missing |= ~points.any(1)
    points[is_missing] = np.nan
    return points


def _from_spherical(distance: np.ndarray, azimuth: np.ndarray, elevation: np.ndarray) -> np.ndarray:
    level = distance * np.cos(elevation)
    return np.stack([level * np.cos(azimuth), level * np.sin(azimuth), distance * np.sin(elevation)], 1)


def _posed(points: np.ndarray, scan: Any) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    if scan.isDefined("pose/rotation"):
        quaternion = [scan["pose"]["rotation"][part].value() for part in "xyzw"]
        points = points @ Rotation.from_quat(quaternion).as_matrix().T
    if scan.isDefined("pose/translation"):
        points = points + [scan["pose"]["translation"][axis].value() for axis in "xyz"]
    return points
