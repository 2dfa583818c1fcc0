import json
import struct
from pathlib import Path

import numpy as np
import pytest
import trimesh

import warpcert as wc
from warpcert.data.files import read_scan

#: An L of area 3, whose fan from the first corner would leave it; a rectangle of area 4; a triangle of area 1.
VERTICES = [(2, 0, 0), (2, 1, 0), (1, 1, 0), (1, 2, 0), (0, 2, 0), (0, 0, 0), (0, 0, 2), (2, 0, 2), (0, 1, 0)]
POLYGONS = [(0, 1, 2, 3, 4, 5), (5, 0, 7, 6), (5, 8, 6)]


def area(scan):
    return trimesh.Trimesh(scan.vertices, scan.faces, process=False).area


def words(values):
    return " ".join(map(str, values))


def ply(encoding):
    header = (
        f"ply\r\nformat {encoding} 1.0\r\ncomment M\xfcller\r\nelement vertex 9\r\nproperty uchar red\r\n"
        "property float x\r\nproperty float y\r\nproperty double z\r\nelement edge 0\r\nelement face 3\r\n"
        "property list uchar int vertex_indices\r\nproperty short flags\r\nend_header\r\n"
    ).encode("latin-1")
    rows = [("Bffd", (7, *vertex)) for vertex in VERTICES]
    rows += [(f"B{len(face)}ih", (len(face), *face, -1)) for face in POLYGONS]
    if encoding == "ascii":
        return header + "".join(words(values) + " \r\n" for _, values in rows).encode()
    return header + b"".join(struct.pack(("<" if "little" in encoding else ">") + code, *row) for code, row in rows)


def obj(corner, gap=" "):
    lines = [f"v {words(vertex)} 1 0 0" for vertex in VERTICES] + ["vt 0 0", "vn 0 0 1", "mtllib absent.mtl"]
    for face in POLYGONS:
        lines += [f"usemtl m{len(face)}", f" f {words(map(corner, face))} # a face"]
    return "\n".join(lines).replace(" ", gap).encode()


OFF = "\n".join([*(f"{words(vertex)} 0 0 1" for vertex in VERTICES), *(words([len(f), *f, 0.5]) for f in POLYGONS)])
MESHES = {
    "text.ply": ply("ascii"),
    "little.ply": ply("binary_little_endian"),
    "big.ply": ply("binary_big_endian"),
    "plain.obj": obj(lambda corner: corner + 1),
    "relative.obj": obj(lambda corner: f"{corner - 9}/-1/-1"),
    "marked.obj": b"\xef\xbb\xbf" + obj(lambda corner: f"{corner + 1}//1", "\t"),
    "normals.off": f"# a mesh\nNOFF\n9 3 0\n\n{OFF}".encode(),
}


@pytest.mark.parametrize("name", MESHES)
def test_polygons_of_any_size_and_shape_keep_their_area_and_their_vertices_order(name):
    Path(name).write_bytes(MESHES[name])
    scan = read_scan(Path(name))
    np.testing.assert_array_equal(scan.vertices, VERTICES)
    assert area(scan) == pytest.approx(8)


@pytest.mark.parametrize("name", ["text.ply", "little.ply", "normals.off"])
def test_a_mesh_that_ends_within_a_face_is_refused(name):
    Path(name).write_bytes(MESHES[name][:-8])
    with pytest.raises(wc.WarpcertError, match="cut short"):
        wc.load_cloud(name)


def test_relative_indices_count_back_from_where_the_face_stands():
    Path("two.obj").write_text("".join(f"o {x}\nv {x} 0 0\nv {x} 1 0\nv {x} 0 1\nf -3 -2 \\\n-1\n" for x in (0, 5)))
    assert read_scan(Path("two.obj")).faces.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_the_triangles_order_is_fixed_because_seeded_samples_depend_on_it():
    corners = ["0 0 0", "1 0 0", "1 1 0", "0 1 0", "0 0 1"]
    Path("a.off").write_text("\n".join(["OFF 5 2 0", *corners, "4 0 1 2 3", "3 0 1 4"]))
    Path("a.obj").write_text("\nv ".join(["", *corners]) + "\nf 1 2 3 4\nf 1 2 5\nusemtl b\nf 2 3 5\n")
    assert read_scan(Path("a.off")).faces.tolist() == [[0, 1, 4], [0, 1, 2], [2, 3, 0]]
    assert read_scan(Path("a.obj")).faces.tolist() == [[1, 2, 4], [0, 1, 2], [2, 3, 0], [0, 1, 4]]


def test_a_ply_as_pcl_writes_it_is_a_cloud():
    header = (
        "ply\nformat binary_little_endian 1.0\nelement vertex 9\nproperty float x\nproperty float y\nproperty float z\n"
        "element face 0\nelement camera 1\nproperty float view_px\nend_header\n"
    )
    Path("pcl.ply").write_bytes(header.encode() + np.array(VERTICES, "<f4").tobytes() + bytes(4))
    scan = read_scan(Path("pcl.ply"))
    assert scan.faces is None and np.array_equal(scan.vertices, VERTICES)


def test_a_text_stl_whose_last_solid_does_not_end_is_refused():
    solid = trimesh.creation.box().export(file_type="stl_ascii")
    Path("cut.stl").write_text(solid + "\n" + solid[:300])
    with pytest.raises(wc.WarpcertError, match="cut short"):
        wc.load_cloud("cut.stl")


def write_glb(mode=4, **changes):
    """One triangle, placed twice: as it is, and doubled, turned a quarter about z and moved by its parent."""
    description = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0, 1]}],
        "nodes": [
            {"mesh": 0},
            {"translation": [10, 0, 0], "children": [2]},
            {"mesh": 0, "scale": [2, 2, 2], "rotation": [0, 0, 0.5**0.5, 0.5**0.5]},
        ],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "mode": mode}]}],
        "accessors": [{"bufferView": 0, "componentType": 5126, "count": 3, "type": "VEC3"}],
        "bufferViews": [{"buffer": 0, "byteLength": 36}],
        "buffers": [{"byteLength": 36}],
    }
    text = json.dumps(description | changes).encode().ljust(1024)
    chunks = (
        struct.pack("<I4s", 1024, b"JSON") + text + struct.pack("<I4s", 36, b"BIN") + np.eye(3, dtype="<f4").tobytes()
    )
    Path("scene.glb").write_bytes(struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks)


def test_a_glb_has_its_nodes_transforms_and_is_y_up():
    placed = np.array([(1, 0, 0), (0, 1, 0), (0, 0, 1), (10, 2, 0), (8, 0, 0), (10, 0, 2)])
    write_glb()
    assert area(read_scan(Path("scene.glb"))) == pytest.approx(5 * 3**0.5 / 2)
    write_glb(mode=0)
    as_stored = wc.load_cloud("scene.glb", normalize=False, up="z").points
    np.testing.assert_allclose(sorted(as_stored.round().tolist()), sorted(placed.tolist()))
    upright = as_stored.numpy()[:, [0, 2, 1]] * [1, -1, 1]
    for cloud in (wc.load_cloud("scene.glb", normalize=False), *wc.load_dataset("scene.glb", normalize=False).clouds):
        np.testing.assert_allclose(cloud.points, upright)
        assert cloud.frame.up == "y"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"buffers": [{"byteLength": 36, "uri": "other.bin"}]}, "another file"),
        ({"extensionsUsed": ["KHR_draco_mesh_compression"]}, "draco"),
        ({"nodes": [{"mesh": 0, "skin": 0}, {}]}, "skinned"),
        ({"mode": 6}, "fans"),
    ],
)
def test_a_glb_whose_shape_would_be_wrong_is_refused(changes, cause):
    write_glb(**changes)
    with pytest.raises(wc.WarpcertError, match=cause):
        wc.load_cloud("scene.glb")
