"""Turning a mesh's polygons into triangles."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from warpcert.data.cloud import Contents, unit_of
from warpcert.errors import WarpcertError


class Polygons(NamedTuple):
    #: How many corners each has.
    sizes: np.ndarray
    #: The vertex numbers of them all, one polygon after another.
    corners: np.ndarray


def mesh_scan(vertices: np.ndarray, triangles: np.ndarray) -> Contents:
    """Without triangles, the vertices are a cloud."""
    return Contents(vertices, triangles if len(triangles) else None)


def joined(parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> Contents:
    """One mesh from the vertices and triangles of several."""
    vertices, triangles, offset = [np.empty((0, 3))], [np.empty((0, 3), np.int64)], 0
    for part_vertices, part_triangles in parts:
        _check_corners(part_triangles, part_vertices)
        vertices.append(part_vertices)
        triangles.append(part_triangles + offset)
        offset += len(part_vertices)
    return mesh_scan(np.concatenate(vertices), np.concatenate(triangles))


def _check_corners(corners: np.ndarray, vertices: np.ndarray) -> None:
    if corners.size and not 0 <= corners.min() <= corners.max() < len(vertices):
        raise WarpcertError("a face names a vertex that does not exist")


def triangulate(vertices: np.ndarray, polygons: Polygons, in_file_order: bool = False) -> np.ndarray:
    """Triangles come first, then the halves of quadrilaterals, then the rest. A seed's sample depends on this order."""
    sizes, corners = polygons.sizes.astype(np.int64), polygons.corners.astype(np.int64)
    _check_corners(corners, vertices)
    if (sizes == 3).all():
        return corners.reshape(-1, 3)
    starts = np.cumsum(sizes) - sizes
    owners, offsets = _fans(sizes)
    triangles = corners[starts[owners, None] + offsets]
    for polygon, rows in _concave(vertices, triangles, owners):
        outline = corners[starts[polygon] : starts[polygon] + sizes[polygon]]
        clipped = outline[_clip_ears(vertices[outline])]
        triangles[rows] = outline[0]  # Corners on a straight edge leave fewer triangles; the rest get no area.
        triangles[rows[: len(clipped)]] = clipped
    return triangles[np.argsort(owners, kind="stable")] if in_file_order else triangles


def _fans(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each triangle, its polygon and its three corners' places in that polygon."""
    owners, offsets = [], []
    for size, places in ((3, (0, 1, 2)), (4, (0, 1, 2)), (4, (2, 3, 0))):
        owners.append(np.flatnonzero(sizes == size))
        offsets.append(np.tile(places, (len(owners[-1]), 1)))
    larger = np.flatnonzero(sizes > 4)
    blades = sizes[larger] - 2
    blade = np.arange(blades.sum()) - np.repeat(np.cumsum(blades) - blades, blades)
    owners.append(np.repeat(larger, blades))
    offsets.append(np.stack([np.zeros_like(blade), blade + 1, blade + 2], 1))
    return np.concatenate(owners), np.concatenate(offsets)


def _concave(vertices: np.ndarray, triangles: np.ndarray, owners: np.ndarray) -> Iterable[tuple[int, np.ndarray]]:
    """The polygons whose fan leaves their outline, which turns a triangle over, each with its triangles' rows."""
    corners = vertices[triangles]
    edges = corners[:, 1:] - corners[:, :1]
    edges /= unit_of(edges)
    normals = np.cross(edges[:, 0], edges[:, 1])
    totals = np.stack([np.bincount(owners, component) for component in normals.T], 1)[owners]
    is_turned = (normals * totals).sum(1) < -1e-4 * (totals**2).sum(1)
    rows = np.flatnonzero(np.isin(owners, owners[is_turned]))
    rows = rows[np.argsort(owners[rows], kind="stable")]
    polygons, starts = np.unique(owners[rows], return_index=True)
    return zip(polygons, np.split(rows, starts[1:]))


def _clip_ears(outline: np.ndarray) -> np.ndarray:
    from mapbox_earcut import triangulate_float64

    local = outline - outline[0]
    local /= unit_of(local)
    normal = np.cross(local, np.roll(local, -1, 0)).sum(0)
    flat = np.ascontiguousarray(np.delete(local, np.abs(normal).argmax(), 1))
    ears = triangulate_float64(flat, np.array([len(flat)], np.uint32)).reshape(-1, 3)
    # The library chooses its own winding, which would turn a normal over.
    is_turned = np.cross(local[ears[:, 1]] - local[ears[:, 0]], local[ears[:, 2]] - local[ears[:, 0]]) @ normal < 0
    return np.where(is_turned[:, None], ears[:, ::-1], ears)
