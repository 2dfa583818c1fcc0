"""A few everyday objects, built from boxes and surfaces of revolution."""

import numpy as np
import trimesh

from warpcert.data.cloud import Contents, fit_cloud
from warpcert.data.dataset import Dataset


def _box(x: tuple[float, float], y: tuple[float, float], z: tuple[float, float]) -> trimesh.Trimesh:
    return trimesh.creation.box(bounds=np.array([x, y, z]).T)


def _legs(half_width: float, half_depth: float, height: float) -> list[trimesh.Trimesh]:
    corners = [(x, y) for x in (-half_width, half_width) for y in (-half_depth, half_depth)]
    return [_box((x - 0.02, x + 0.02), (y - 0.02, y + 0.02), (0, height)) for x, y in corners]


def everyday_meshes() -> dict[str, trimesh.Trimesh]:
    """In metres, z up."""
    seat, back = _box((-0.22, 0.22), (-0.22, 0.22), (0.43, 0.48)), _box((-0.22, 0.22), (0.18, 0.22), (0.48, 0.95))
    top = _box((-0.45, 0.45), (-0.75, 0.75), (0.7, 0.74))
    outline = [(0, 0), (0.038, 0), (0.038, 0.18), (0.03, 0.205), (0.014, 0.235), (0.014, 0.3), (0, 0.3)]
    return {
        "chair": trimesh.util.concatenate([seat, back, *_legs(0.2, 0.2, 0.43)]),
        "table": trimesh.util.concatenate([top, *_legs(0.38, 0.68, 0.7)]),
        "bottle": trimesh.creation.revolve(outline),
        "cone": trimesh.creation.cone(0.2, 0.55),
    }


def everyday_objects(points: int) -> Dataset:
    meshes = everyday_meshes()
    clouds = [
        fit_cloud(Contents(np.array(mesh.vertices), np.array(mesh.faces)), name, points, "z", "sphere")
        for name, mesh in meshes.items()
    ]
    return Dataset(clouds, range(len(clouds)), range(len(clouds)), tuple(meshes), "sphere", "demo objects")
