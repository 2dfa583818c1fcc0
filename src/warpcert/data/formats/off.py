"""OFF, with or without colours and normals. ModelNet's files may have the counts fused to the keyword."""

import re
from itertools import chain
from pathlib import Path

import numpy as np

from warpcert.data.cloud import Contents
from warpcert.data.formats.polygons import Polygons, mesh_scan, triangulate
from warpcert.data.limits import check_claim, check_nothing_left
from warpcert.errors import WarpcertError
from warpcert.features import COLOURS, NORMALS, Features

_HEADER = re.compile(r"\s*(?:ST)?(C?N?C?)OFF\s*(\d+)\s+(\d+).*")


def read_off(path: Path, features: Features) -> Contents:
    text = re.sub("#.*", "", path.read_text(encoding="utf-8-sig", errors="replace"))
    header = _HEADER.match(text)
    if header is None:
        raise WarpcertError("it does not start with OFF and its counts")
    vertex_count, face_count = int(header[2]), int(header[3])
    lines = [line for line in text[header.end() :].split("\n") if line.strip()]
    check_claim(vertex_count, len(lines))
    check_claim(face_count, len(lines) - vertex_count)
    check_nothing_left("".join(lines[vertex_count + face_count :]))
    vertices = np.loadtxt(lines[:vertex_count], usecols=(0, 1, 2), ndmin=2)
    faces = [_corners(line) for line in lines[vertex_count:]]
    polygons = Polygons(np.fromiter(map(len, faces), np.int64), np.fromiter(chain.from_iterable(faces), np.int64))
    starts = {NORMALS: ("N", 3), COLOURS: ("C", 6 if "N" in header[1] else 3)}
    attributes = {
        feature: np.loadtxt(lines[:vertex_count], usecols=range(start, start + 3), ndmin=2)
        for feature, (letter, start) in starts.items()
        if feature in features and letter in header[1]
    }
    return mesh_scan(vertices, triangulate(vertices, polygons))._replace(attributes=attributes)


def _corners(line: str) -> list[int]:
    """A colour may follow them."""
    size, *values = line.split()
    if len(values) < int(size):
        raise WarpcertError(f"the face {line[:60]!r} is cut short")
    return [int(value) for value in values[: int(size)]]
