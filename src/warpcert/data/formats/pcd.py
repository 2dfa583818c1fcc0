"""PCL's PCD, of any version."""

import io
from pathlib import Path
from typing import BinaryIO

import numpy as np

from warpcert.data.cloud import Contents
from warpcert.data.columns import named_columns
from warpcert.data.formats.arrays import coordinates
from warpcert.data.limits import check_claim, check_nothing_left
from warpcert.errors import WarpcertError

_Header = dict[str, list[str]]


def read_pcd(path: Path) -> Contents:
    with path.open("rb") as file:
        header = _read_header(file)
        claimed = int(header["POINTS"][0])
        check_claim(claimed, 100 * path.stat().st_size)
        if not claimed:
            raise WarpcertError("it has no points")
        points = _read_text(file, header) if header["DATA"] == ["ascii"] else _read_binary(file, header)
    check_claim(claimed, len(points))
    check_nothing_left(points[claimed:].tobytes())
    if int(header["HEIGHT"][0]) > 1:  # An organised scan keeps a row for each ray, with zeros where none returned.
        points = np.where(points.any(1, keepdims=True), points, np.nan)
    return Contents(points)


def _read_header(file: BinaryIO) -> _Header:
    """What older versions leave out is filled in."""
    given: _Header = {}
    for line in file:
        key, *values = line.decode("utf-8-sig", "replace").split() or [""]
        given[key.upper()] = values
        if "DATA" in given:
            break
    if "DATA" not in given or not given.keys() & {"POINTS", "WIDTH"}:
        raise WarpcertError("its header is cut short, or is not a PCD header")
    fields, height = given.get("FIELDS", given.get("COLUMNS", [])), given.get("HEIGHT", ["1"])
    points = given.get("POINTS") or [str(int(given["WIDTH"][0]) * int(height[0]))]
    return {
        "FIELDS": fields,
        "SIZE": given.get("SIZE", ["4"] * len(fields)),
        "TYPE": given.get("TYPE", ["F"] * len(fields)),
        "COUNT": given.get("COUNT", ["1"] * len(fields)),
        "WIDTH": given.get("WIDTH", points),
        "HEIGHT": height,
        "POINTS": points,
        "DATA": given["DATA"],
    }


def _read_text(file: BinaryIO, header: _Header) -> np.ndarray:
    values = np.loadtxt(file, ndmin=2)
    starts = np.cumsum([0, *map(int, header["COUNT"])])
    if len(values) and values.shape[1] != starts[-1]:
        raise WarpcertError(f"each point has {values.shape[1]} values, not the {starts[-1]} of its header")
    axes = []
    for field in named_columns(header["FIELDS"]):
        axes.append(values[:, starts[field]].astype(header["TYPE"][field].lower() + header["SIZE"][field]))
    return np.stack(axes, 1)


def _read_binary(file: BinaryIO, header: _Header) -> np.ndarray:
    from pypcd4 import PointCloud

    text = "".join(f"{key} {' '.join(values)}\n" for key, values in header.items())
    return coordinates(PointCloud.from_fileobj(io.BufferedReader(io.BytesIO(text.encode() + file.read()))).pc_data)
