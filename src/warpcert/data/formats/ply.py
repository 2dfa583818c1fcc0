"""PLY, as text or binary in either byte order."""

import io
import struct
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from warpcert.data.attributes import from_fields
from warpcert.data.cloud import Contents
from warpcert.data.formats.polygons import Polygons, mesh_scan, triangulate
from warpcert.data.limits import check_claim, check_nothing_left
from warpcert.errors import WarpcertError, look_up
from warpcert.features import NORMALS, Features

_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
#: In the codes that both `struct` and NumPy know.
_TYPES = {
    "char": "b",
    "uchar": "B",
    "short": "h",
    "ushort": "H",
    "int": "i",
    "uint": "I",
    "float": "f",
    "double": "d",
    "int8": "b",
    "uint8": "B",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float16": "e",
    "float32": "f",
    "float64": "d",
}


class _Property(NamedTuple):
    name: str
    type: str
    #: For a list, the type of its length.
    length_type: str | None


class _Element(NamedTuple):
    name: str
    size: int
    properties: list[_Property]


class _Values(NamedTuple):
    """One property of all rows: each row's number of values, and the values end to end."""

    lengths: np.ndarray
    flat: np.ndarray


_Table = dict[str, _Values]


def read_ply(path: Path, features: Features) -> Contents:
    with path.open("rb") as file:
        byte_order, elements = _read_header(file)
        for element in elements:
            check_claim(element.size, path.stat().st_size)
        elements = [element for element in elements if element.size and element.properties]
        tables = _read_binary(file.read(), elements, byte_order) if byte_order else _read_text(file, elements)
    vertex, face = tables.get("vertex", {}), tables.get("face", {})
    if not {"x", "y", "z"} <= set(vertex):
        raise WarpcertError("it has no points with x, y and z")
    vertices = np.stack([vertex[axis].flat for axis in "xyz"], 1, dtype=np.float64)
    stored = tuple(feature for feature in features if feature != NORMALS or not face)
    attributes = from_fields(list(vertex), lambda name: vertex[name].flat, stored)
    if not face:
        return Contents(vertices, attributes=attributes)
    corners = next(iter(face.values())) if len(face) == 1 else face.get("vertex_indices", face.get("vertex_index"))
    if corners is None:
        raise WarpcertError("its faces have no vertex_indices")
    return mesh_scan(vertices, triangulate(vertices, Polygons(*corners)))._replace(attributes=attributes)


def _read_header(file: BinaryIO) -> tuple[str, list[_Element]]:
    if b"ply" not in file.readline(64).lower():
        raise WarpcertError("it does not start with 'ply'")
    byte_order = ""
    elements: list[_Element] = []
    for line in file:
        match line.decode("latin-1").lower().split():
            case ["format", encoding, *_]:
                byte_order = look_up("PLY format", encoding, _BYTE_ORDERS)
            case ["element", name, size]:
                elements.append(_Element(name, int(size), []))
            case ["property", "list", length_type, value_type, name]:
                elements[-1].properties.append(_Property(name, _code(value_type), _code(length_type)))
            case ["property", value_type, *name_words]:
                elements[-1].properties.append(_Property(" ".join(name_words), _code(value_type), None))
            case ["end_header"]:
                return byte_order, elements
    raise WarpcertError("its header is cut short")


def _code(type_name: str) -> str:
    return look_up("PLY type", type_name, _TYPES)


def _gathered(rows: Iterable[list[tuple[float, ...]]], element: _Element) -> _Table:
    """A table from rows that were read one at a time."""
    table = {}
    for (name, value_type, _), cells in zip(element.properties, zip(*rows)):
        flat = np.array([value for cell in cells for value in cell]).astype(value_type)
        table[name] = _Values(np.array([len(cell) for cell in cells]), flat)
    return table


def _read_text(file: BinaryIO, elements: list[_Element]) -> dict[str, _Table]:
    with io.TextIOWrapper(file, "latin-1") as text:
        lines = filter(str.strip, text)
        tables = {element.name: _text_element(lines, element) for element in elements}
        check_nothing_left(next(lines, ""))
    return tables


def _text_element(lines: Iterator[str], element: _Element) -> _Table:
    if any(length_type for *_, length_type in element.properties):
        rows = [_text_row(line, element) for line in islice(lines, element.size)]
        check_claim(element.size, len(rows))
        return _gathered(rows, element)
    values = np.loadtxt(islice(lines, element.size), comments=None, ndmin=2)
    check_claim(element.size, len(values))
    if values.shape[1] != len(element.properties):
        raise WarpcertError(f"each {element.name} has {values.shape[1]} values, not {len(element.properties)}")
    ones = np.broadcast_to(1, element.size)
    return {
        name: _Values(ones, column.astype(value_type))
        for (name, value_type, _), column in zip(element.properties, values.T)
    }


def _text_row(line: str, element: _Element) -> list[tuple[float, ...]]:
    values, cells = map(float, line.split()), []
    for *_, length_type in element.properties:
        length = int(next(values, 0)) if length_type else 1
        cells.append(tuple(islice(values, length)))
        if len(cells[-1]) < length:
            raise WarpcertError(f"the {element.name} {line.strip()[:60]!r} is cut short")
    return cells


def _read_binary(content: bytes, elements: list[_Element], byte_order: str) -> dict[str, _Table]:
    tables, offset = {}, 0
    for element in elements:
        try:
            tables[element.name], offset = _binary_element(content, offset, element, byte_order)
        except struct.error as error:
            raise WarpcertError(f"it is cut short, before the last of {element.size:,} {element.name} rows") from error
    check_nothing_left(content[offset:].removesuffix(b"\n").removesuffix(b"\r"))
    return tables


def _binary_element(content: bytes, offset: int, element: _Element, byte_order: str) -> tuple[_Table, int]:
    """The table, and the offset after it. It is read at once if every list is as long as in the first row."""
    first_row, first_end = _binary_row(content, offset, element, byte_order)
    end = offset + element.size * (first_end - offset)
    if end <= len(content):
        table = _uniform_table(content, offset, element, byte_order, [len(cell) for cell in first_row])
        if table is not None:
            return table, end
    elif not any(length_type for *_, length_type in element.properties):
        check_claim(element.size, room=0)
    rows = []
    for _ in range(element.size):
        row, offset = _binary_row(content, offset, element, byte_order)
        rows.append(row)
    return _gathered(rows, element), offset


def _uniform_table(
    content: bytes, offset: int, element: _Element, byte_order: str, lengths: list[int]
) -> _Table | None:
    row_type = []
    for position, ((_, value_type, length_type), length) in enumerate(zip(element.properties, lengths)):
        row_type.append((f"length {position}", byte_order + (length_type or "B"), (1 if length_type else 0,)))
        row_type.append((f"values {position}", byte_order + value_type, (length,)))
    rows = np.frombuffer(content, np.dtype(row_type), element.size, offset)
    table = {}
    for position, ((name, *_), length) in enumerate(zip(element.properties, lengths)):
        if (rows[f"length {position}"] != length).any():
            return None
        table[name] = _Values(np.broadcast_to(length, element.size), rows[f"values {position}"].reshape(-1))
    return table


def _binary_row(content: bytes, offset: int, element: _Element, byte_order: str) -> tuple[list[tuple[float, ...]], int]:
    cells = []
    for _, value_type, length_type in element.properties:
        length = 1
        if length_type:
            [length] = struct.unpack_from(byte_order + length_type, content, offset)
            offset += struct.calcsize(byte_order + length_type)
        pattern = f"{byte_order}{length}{value_type}"
        cells.append(struct.unpack_from(pattern, content, offset))
        offset += struct.calcsize(pattern)
    return cells, offset
