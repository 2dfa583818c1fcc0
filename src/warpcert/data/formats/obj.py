"""Wavefront OBJ. Only vertices and faces are read, so no material file is opened."""

from pathlib import Path

import numpy as np

from warpcert.data.cloud import Scan
from warpcert.data.formats.polygons import Polygons, mesh_scan, triangulate
from warpcert.errors import WarpcertError


def read_obj(path: Path) -> Scan:
    text = path.read_text(encoding="utf-8-sig", errors="replace").replace("\\\n", " ")
    coordinates: list[float] = []
    materials: list[list[list[int]]] = [[]]
    for line in text.split("\n"):
        keyword, *values = line.partition("#")[0].split() or [""]
        if keyword == "v":
            if len(values) < 3:
                raise WarpcertError(f"the vertex {line[:60]!r} lacks a value")
            coordinates += map(float, values[:3])
        elif keyword == "f":
            if len(values) < 3:
                raise WarpcertError(f"the face {line[:60]!r} has fewer than three corners")
            numbers = [int(value.partition("/")[0]) for value in values]
            # A negative number counts back from the latest vertex.
            materials[-1].append([number - 1 if number >= 0 else len(coordinates) // 3 + number for number in numbers])
        elif keyword == "usemtl":
            materials.append([])
        elif keyword == "surf":
            raise WarpcertError("it has free-form surfaces; export it as a polygon mesh")
    vertices = np.array(coordinates).reshape(-1, 3)
    # A seed's sample depends on the triangles' order, which is trimesh's: the last material first.
    triangles = [
        triangulate(vertices, Polygons.from_lists(faces), in_file_order=len(set(map(len, faces))) > 1)
        for faces in reversed(materials)
    ]
    return mesh_scan(vertices, np.concatenate(triangles))
