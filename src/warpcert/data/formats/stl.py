"""STL, binary or text."""

import io
from pathlib import Path

import numpy as np

from warpcert.data.cloud import Contents
from warpcert.data.formats.polygons import joined
from warpcert.errors import WarpcertError


def read_stl(path: Path) -> Contents:
    """STL repeats a vertex for each triangle. Merging in order of appearance keeps a deformed file's numbering."""
    import trimesh

    content = path.read_bytes()
    parts = trimesh.load_scene(io.BytesIO(content), "stl", process=False).geometry.values()
    vertices, faces, *_ = joined((np.asarray(part.vertices), np.asarray(part.faces)) for part in parts)
    # trimesh passes over a text file's last solid if it does not end.
    is_unfinished = b"\0" not in content and b"vertex" in content.lower().rpartition(b"endsolid")[2].partition(b"\n")[2]
    if faces is None or is_unfinished:
        raise WarpcertError("it has no triangles, or is cut short")
    _, first, inverse = np.unique(vertices, axis=0, return_index=True, return_inverse=True)
    renumbered = first.argsort().argsort()[inverse.ravel()]
    return Contents(vertices[np.sort(first)], renumbered[faces])
