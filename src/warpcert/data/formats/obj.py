"""Wavefront OBJ. No material file is opened."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warpcert.data.cloud import Contents
from warpcert.data.formats.polygons import Polygons, mesh_scan, triangulate
from warpcert.errors import WarpcertError
from warpcert.features import COLOURS, NORMALS, Features


class _Faces(NamedTuple):
    lines: list[str]
    sizes: list[int]
    vertices_before: list[int]


def read_obj(path: Path, features: Features) -> Contents:
    text = path.read_text(encoding="utf-8-sig", errors="replace").replace("\\\n", " ")
    vertex_lines: list[str] = []
    normal_lines: list[str] = []
    materials = [_Faces([], [], [])]
    for line in re.sub("#.*", "", text).replace("\t", " ").split("\n"):
        keyword, _, values = line.lstrip().partition(" ")
        if keyword == "v":
            if len(values.split()) < 3:
                raise WarpcertError(f"the vertex {line[:60]!r} lacks a value")
            vertex_lines.append(values)
        elif keyword == "vn" and NORMALS in features:
            normal_lines.append(values)
        elif keyword == "f":
            materials[-1].lines.append(values)
            materials[-1].sizes.append(len(values.split()))
            materials[-1].vertices_before.append(len(vertex_lines))
        elif keyword == "usemtl":
            materials.append(_Faces([], [], []))
        elif keyword == "surf":
            raise WarpcertError("it has free-form surfaces; export it as a polygon mesh")
    vertices = np.loadtxt(vertex_lines, usecols=(0, 1, 2), ndmin=2)
    attributes = {}
    if COLOURS in features and all(len(line.split()) >= 6 for line in vertex_lines):
        attributes[COLOURS] = np.loadtxt(vertex_lines, usecols=(3, 4, 5), ndmin=2)
    if normal_lines and len(normal_lines) == len(vertex_lines):  # As a cloud is saved. A mesh does not use them.
        attributes[NORMALS] = np.loadtxt(normal_lines, usecols=(0, 1, 2), ndmin=2)
    # A seed's sample depends on the triangles' order, which is trimesh's: the last material first.
    triangles = np.concatenate([_triangles(vertices, faces) for faces in reversed(materials)])
    return mesh_scan(vertices, triangles)._replace(attributes=attributes)


def _triangles(vertices: np.ndarray, faces: _Faces) -> np.ndarray:
    sizes = np.array(faces.sizes, np.int64)
    if (sizes < 3).any():
        raise WarpcertError(f"the face {faces.lines[sizes.argmin()][:60]!r} has fewer than three corners")
    # Texture and normal numbers follow a slash.
    numbers = np.array(re.sub(r"/\S*", "", " ".join(faces.lines)).split(), np.int64)
    if len(numbers) != sizes.sum():
        raise WarpcertError("a face has a corner without a vertex")
    # A negative number counts back from the latest vertex.
    corners = np.where(numbers < 0, numbers + np.repeat(faces.vertices_before, sizes), numbers - 1)
    return triangulate(vertices, Polygons(sizes, corners), in_file_order=len(set(faces.sizes)) > 1)
