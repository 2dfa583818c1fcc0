"""Binary glTF, with each node's transform applied."""

import io
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from warpcert.data.attributes import Attributes, end_to_end
from warpcert.data.cloud import Contents
from warpcert.data.formats.polygons import joined
from warpcert.data.limits import check_claim
from warpcert.errors import WarpcertError
from warpcert.features import COLOURS, NORMALS, Features

_SHAPING_EXTENSIONS = {
    "KHR_draco_mesh_compression",
    "EXT_meshopt_compression",
    "KHR_meshopt_compression",
    "EXT_mesh_gpu_instancing",
}
_TRIANGLE_FAN = 6


def read_glb(path: Path, features: Features) -> Contents:
    import trimesh

    content = path.read_bytes()
    description = _description(content)
    if feature := next(_unread_features(description), None):
        raise WarpcertError(f"it has {feature}, which warpcert does not read; export a plain, static GLB or a PLY")
    for accessor in description.get("accessors", ()):
        check_claim(accessor["count"], len(content))
    scene = trimesh.load_scene(io.BytesIO(content), "glb", process=False, skip_materials=True)
    order = {name: position for position, name in enumerate(scene.geometry)}
    # The rows' order must not depend on how trimesh walks the scene.
    placements = sorted(
        (order[name], transform.tolist(), name)
        for transform, name in (scene.graph[node] for node in scene.graph.nodes_geometry)
    )
    parts = [(scene.geometry[name], np.array(transform)) for _, transform, name in placements]
    meshes = [part for part in parts if isinstance(part[0], trimesh.Trimesh)]
    clouds = [part for part in parts if isinstance(part[0], trimesh.PointCloud)]
    if meshes and clouds:
        raise WarpcertError("it has both surfaces and loose points; export the object alone")
    check_claim(sum(len(geometry.vertices) for geometry, _ in parts))
    colours = end_to_end([_colours(geometry) for geometry, _ in meshes or clouds if COLOURS in features])
    placed = (_placed(*part, outward=NORMALS in features) for part in meshes or clouds)
    return joined(placed)._replace(up="y", attributes=colours)


def _colours(geometry: Any) -> Attributes:
    """Only those of vertices: no texture is opened."""
    is_coloured = geometry.visual.kind == "vertex" and len(geometry.visual.vertex_colors) == len(geometry.vertices)
    return {COLOURS: np.asarray(geometry.visual.vertex_colors)[:, :3]} if is_coloured else {}


def _placed(geometry: Any, transform: np.ndarray, outward: bool) -> tuple[np.ndarray, np.ndarray]:
    faces = np.asarray(getattr(geometry, "faces", ()), np.int64).reshape(-1, 3)
    if np.linalg.det(transform[:3, :3]) < 0 and outward:  # glTF: a mirroring node reverses the winding.
        faces = faces[:, ::-1]
    return np.asarray(geometry.vertices) @ transform[:3, :3].T + transform[:3, 3], faces


def _description(content: bytes) -> dict[str, Any]:
    magic, version, size, json_size = struct.unpack_from("<4sIII", content)
    if (magic, version) != (b"glTF", 2):
        raise WarpcertError("it is not binary glTF of version 2")
    if size > len(content):
        raise WarpcertError("it is cut short")
    return json.loads(content[20 : 20 + json_size])


def _unread_features(description: dict[str, Any]) -> Iterator[str]:
    """What trimesh would pass over, and so give another shape."""
    yield from sorted(_SHAPING_EXTENSIONS.intersection(description.get("extensionsUsed", ())))
    if any(not buffer.get("uri", "data:").startswith("data:") for buffer in description.get("buffers", ())):
        yield "data in another file"
    nodes, meshes = description.get("nodes", []), description.get("meshes", [])
    if any("skin" in node for node in nodes):
        yield "a skinned mesh"
    if any("camera" in node and ("mesh" in node or node.get("children")) for node in nodes):
        yield "objects attached to a camera"
    if any(any(item.get("weights", ())) for item in nodes + meshes):
        yield "morph targets"
    for primitive in (primitive for mesh in meshes for primitive in mesh["primitives"]):
        positions = description["accessors"][primitive["attributes"]["POSITION"]]
        if "sparse" in positions or positions.get("normalized") or "bufferView" not in positions:
            yield "sparse or quantised positions"
        if primitive.get("mode") == _TRIANGLE_FAN:
            yield "triangle fans"
