"""PCL's PCD, of any version."""

import io
from pathlib import Path
from typing import BinaryIO

import numpy as np

from warpcert.data.attributes import from_fields
from warpcert.data.cloud import Contents
from warpcert.data.columns import named_columns
from warpcert.data.limits import check_claim, check_nothing_left
from warpcert.errors import WarpcertError
from warpcert.features import COLOURS, Features

_Header = dict[str, list[str]]


def read_pcd(path: Path, features: Features) -> Contents:
    with path.open("rb") as file:
        header = _read_header(file)
        claimed = int(header["POINTS"][0])
        check_claim(claimed, 100 * path.stat().st_size)
        if not claimed:
            raise WarpcertError("it has no points")
        fields = _read_text(file, header) if header["DATA"] == ["ascii"] else _read_binary(file, header)
    points = np.stack([fields[list(fields)[column]] for column in named_columns(list(fields))], 1)
    check_claim(claimed, len(points))
    check_nothing_left(points[claimed:].tobytes())
    if int(header["HEIGHT"][0]) > 1:  # An organised scan keeps a row for each ray, with zeros where none returned.
        points = np.where(points.any(1, keepdims=True), points, np.nan)
    if COLOURS in features and (packed := fields.get("rgb", fields.get("rgba"))) is not None and packed.itemsize == 4:
        fields["blue"], fields["green"], fields["red"], _ = np.ascontiguousarray(packed).view("4u1").T
    return Contents(points, attributes=from_fields(list(fields), fields.__getitem__, features))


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


def _read_text(file: BinaryIO, header: _Header) -> dict[str, np.ndarray]:
    values = np.loadtxt(file, ndmin=2)
    starts = np.cumsum([0, *map(int, header["COUNT"])])
    if len(values) and values.shape[1] != starts[-1]:
        raise WarpcertError(f"each point has {values.shape[1]} values, not the {starts[-1]} of its header")
    fields = {}
    for name, start, kind, size in zip(header["FIELDS"], starts, header["TYPE"], header["SIZE"]):
        column = values[:, start] if len(values) else np.empty(0)
        # PCL writes a packed colour as its bits' whole number, even where the header calls it a float.
        is_packed = name in ("rgb", "rgba") and (column >= 1).any()
        fields[name] = column.astype("u4" if is_packed else kind.lower() + size)
    return fields


def _read_binary(file: BinaryIO, header: _Header) -> dict[str, np.ndarray]:
    from pypcd4 import PointCloud

    text = "".join(f"{key} {' '.join(values)}\n" for key, values in header.items())
    rows = PointCloud.from_fileobj(io.BufferedReader(io.BytesIO(text.encode() + file.read()))).pc_data
    return {name: rows[name].ravel() for name in rows.dtype.names or ()}
