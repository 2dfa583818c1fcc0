import csv
import struct
from pathlib import Path

import h5py
import laspy
import numpy as np
import pandas as pd
import pytest
import torch
import trimesh
from pypcd4 import Encoding, PointCloud

import warpcert as wc
from tests.helpers import MODELNET, SHARED, needs_shared
from warpcert.data.axes import from_z_up, to_z_up
from warpcert.data.files import read_scan

POINTS = np.round(np.random.default_rng(0).uniform(-50, 50, (20, 3)), 2)


def write_cloud(path, points):
    path = Path(path)
    if path.suffix in (".las", ".laz"):
        las = laspy.create()
        las.header.scales, las.header.offsets = [0.001] * 3, np.floor(points.min(0))
        las.x, las.y, las.z = points.T
        las.write(path)
    elif path.suffix == ".pcd":
        PointCloud.from_xyz_points(points).save(path, Encoding.BINARY)
    elif path.suffix == ".bin":
        np.column_stack([points, np.zeros(len(points))]).astype("<f4").tofile(path)
    elif path.suffix in (".npy", ".npz"):
        np.save(path, points) if path.suffix == ".npy" else np.savez(path, points=points, colours=points)
    else:
        trimesh.PointCloud(points).export(path)


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".las", ".laz", ".bin", ".npy", ".npz"])
def test_each_binary_format_reads_back_and_is_refused_when_cut_short(suffix):
    path, points = Path(f"scan{suffix}"), np.tile(POINTS, (30, 1))
    write_cloud(path, points)
    np.testing.assert_allclose(read_scan(path).vertices, points, atol=1e-3)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3 + 5])
    with pytest.raises(wc.WarpcertError, match=f"^scan{suffix}: "):
        wc.load_cloud(path)


@pytest.mark.parametrize("suffix", [".off", ".obj", ".stl", ".ply"])
def test_meshes_are_sampled_by_area_with_a_seed(suffix):
    trimesh.creation.box((1, 1, 8)).export(f"rod{suffix}")
    first, again, other = (wc.load_cloud(f"rod{suffix}", 1000, normalize=False, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first.points, again.points) and not torch.equal(first.points, other.points)
    reach = first.points.abs() / torch.tensor([0.5, 0.5, 4])
    assert torch.allclose(reach.amax(1), torch.ones(1000), atol=1e-5)
    assert float((reach[:, 2] > 0.99999).float().mean()) == pytest.approx(2 / 34, abs=0.02)


PLY = "ply\nformat {} 1.0\nelement vertex {}\nproperty float x\nproperty float y\nproperty float z\nend_header\n"
BAD = {
    "empty.xyz": (b"", "empty"),
    "same.xyz": (b"1 2 3\n" * 9, "same point"),
    "nan.xyz": (b"nan nan nan\n" * 9, "no finite points"),
    "short.ply": ((PLY.format("ascii", 5) + "1 2 3\n4 5 6\n").encode(), "cut short"),
    "huge.ply": (PLY.format("binary_little_endian", 4 * 10**9).encode() + bytes(24), "claims 4,000,000,000"),
    "huge.off": (b"OFF\n4000000000 1 0\n0 0 0\n", "claims 4,000,000,000"),
    "faces.off": (b"OFF\n3 2 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n", "cut short"),
    "line.off": (b"OFF3 1 0\n0 0 0\n1 0 0\n2 0 0\n3 0 1 2\n", "no area"),
    "huge.pcd": (b"VERSION 0.7\nPOINTS 4000000000\nDATA binary\n", "claims 4,000,000,000"),
    "huge.stl": (bytes(80) + struct.pack("<I", 4 * 10**9) + bytes(50), "cut short"),
    "huge.bin": (np.array([4e9, 1, 2, 3], "<f4").tobytes(), "do not look like float32"),
    "cloud.fbx": (b"x", "unknown format"),
    "cloud.e57": (b"x", "does not start as an E57"),
    "long.ply": ((PLY.format("ascii", 1) + "1 2 3\n4 5 6\n").encode(), "more than its header declares"),
    "long.off": (b"OFF\n3 0 0\n0 0 0\n1 0 0\n0 1 0\n5 5 5\n", "more than its header declares"),
    "long.pcd": (b"FIELDS x y z\nPOINTS 1\nDATA ascii\n1 2 3\n4 5 6\n", "more than its header declares"),
    "zero.obj": (b"v 0 0 0\nv 1 0 0\nv 0 1 0\nf 0 1 2\n", "vertex that does not exist"),
    "back.obj": (b"v 0 0 0\nv 1 0 0\nf -1 -2 -3\nv 0 1 0\n", "vertex that does not exist"),
    "flat.obj": (b"v 0 0\nv 1 0 0\nv 0 1 0\n", "lacks a value"),
    "vast.xyz": (b"1e308 0 0\n-1e308 1 1\n", "beyond 1e"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(name):
    Path(name).write_bytes(BAD[name][0])
    with pytest.raises(wc.WarpcertError, match=f"^{name}: .*{BAD[name][1]}[^\n]*$"):
        wc.load_cloud(name, 4)


def test_pickled_and_misshapen_arrays_are_refused():
    np.save("objects.npy", np.array([{}, {}]))
    np.savez("objects.npz", data=np.array([{}, {}]))
    np.save("flat.npy", np.ones((9, 2)))
    for name, message in {"objects.npy": "pickled", "objects.npz": "pickled", "flat.npy": r"not \(9, 2\)"}.items():
        for load in (wc.load_cloud, wc.load_dataset):
            with pytest.raises(wc.WarpcertError, match=f"^{name}: .*{message}"):
                load(name)


def test_survey_coordinates_keep_their_detail_and_nan_rows_are_counted():
    np.save("near.npy", POINTS / 100)
    np.save("far.npy", np.insert(POINTS / 100 + [665187.0, 5648349.0, 241.0], [0, 7], np.nan, 0))
    near, far = wc.load_cloud("near.npy", 10), wc.load_cloud("far.npy", 10)
    torch.testing.assert_close(far.points, near.points, atol=1e-6, rtol=0)
    assert far.frame.dropped == 2 and far.points.dtype == torch.float32
    assert float(far.points.norm(dim=1).max()) == pytest.approx(1) and far.points.mean(0).abs().max() < 1e-6


def test_too_few_points_repeat_in_order_which_shrinks_the_noise_radius_in_scan_units():
    np.save("few.npy", POINTS)
    cloud = wc.load_cloud("few.npy", 70)
    assert cloud.frame.chosen.tolist() == [*range(20)] * 3 + [*range(10)]
    assert [cloud.frame.scan_length(1, per_point) for per_point in (False, True)] == [
        cloud.frame.scale,
        cloud.frame.scale / 2,
    ]


@pytest.mark.parametrize("up", ["x", "y", "z", "-x", "-y", "-z"])
def test_each_up_axis_is_a_rotation_onto_z(up):
    turn = to_z_up(np.eye(3), up)
    assert np.linalg.det(turn) == pytest.approx(1) and turn["xyz".index(up[-1]), 2] == (-1 if "-" in up else 1)
    np.testing.assert_array_equal(from_z_up(turn, up), np.eye(3))


@needs_shared
def test_every_real_file_has_its_point_count():
    with (SHARED / "formats" / "SOURCES.tsv").open() as listing:
        for row in csv.DictReader(listing, delimiter="\t"):
            cloud = wc.load_cloud(SHARED / "formats" / row["file"], 64)
            counts = cloud.frame.source_points, cloud.frame.source_points - cloud.frame.dropped
            assert (row["file"], *counts, len(cloud.points)) == (
                row["file"],
                int(row["points"]),
                int(row["finite_points"]),
                64,
            )


@needs_shared
def test_a_real_mesh_lands_on_the_datasets_own_sample_of_it():
    [theirs] = [cloud.points for cloud in wc.load_dataset(MODELNET).clouds if cloud.name == "chair_0890"]
    assert torch.cdist(wc.load_cloud(SHARED / "formats" / "chair_0890.off").points, theirs).amin(1).mean() < 0.04


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_extreme_scales_give_the_same_unit_cloud(scale):
    expected = wc.load_cloud(POINTS, 10).points
    torch.testing.assert_close(wc.load_cloud(POINTS * scale, 10).points, expected)
    torch.testing.assert_close(wc.load_dataset([POINTS * scale], points=10).points[0], expected)
    for name, size in (("unit.off", 1), ("scaled.off", scale)):
        Path(name).write_text(f"OFF\n4 2 0\n0 0 0\n{size} 0 0\n0 {size} 0\n0 0 {3 * size}\n3 0 1 2\n3 0 1 3\n")
    torch.testing.assert_close(wc.load_cloud("scaled.off", 8).points, wc.load_cloud("unit.off", 8).points)


def test_a_cloud_in_memory_is_read_as_a_file_would_be():
    ids, colours = np.arange(20)[:, None], np.full((20, 3), 200)
    named = pd.DataFrame({"id": ids[:, 0], "name": "tree", "Z": POINTS[:, 2], "X": POINTS[:, 0], "Y": POINTS[:, 1]})
    tensor = torch.tensor(POINTS, requires_grad=True)
    for cloud in (POINTS, POINTS.tolist(), tensor, POINTS.T, POINTS[None], np.hstack([POINTS, colours]), named):
        np.testing.assert_allclose(wc.load_cloud(cloud, normalize=False).points, POINTS, rtol=1e-6)
    numbered = np.hstack([ids, POINTS])
    np.testing.assert_allclose(wc.load_cloud(numbered, columns=(2, 3, 4), normalize=False).points, POINTS, rtol=1e-6)
    for cloud, cause in ((numbered, "an id or a time"), (POINTS[:9].T, "a point to a column"), (None, "not numbers")):
        with pytest.raises(wc.WarpcertError, match=f"^the array: .*{cause}"):
            wc.load_cloud(cloud)


@pytest.mark.parametrize("kind", ["link", "storage"])
def test_an_hdf5_file_cannot_name_another_file(kind):
    POINTS.tofile("raw")
    with h5py.File("other.h5", "w") as other, h5py.File("scan.h5", "w") as file:
        other["data"] = POINTS
        if kind == "link":
            file["data"] = h5py.ExternalLink("other.h5", "data")
        else:
            file.create_dataset("data", POINTS.shape, "f8", external="raw")
    with pytest.raises(wc.WarpcertError, match="is in another file"):
        wc.load_cloud("scan.h5")


@pytest.mark.parametrize("width", [3, 5, 6, 7])
@pytest.mark.parametrize("count", [20, 840])
def test_a_bin_of_another_width_is_never_read_as_kitti(width, count):
    for seed in range(10):
        generator = np.random.default_rng(seed)
        values = (generator.random((count, width)) * generator.choice([1, 50], width)).astype("<f4")
        values.tofile("scan.bin")
        with pytest.raises(wc.WarpcertError, match="--columns"):
            wc.load_cloud("scan.bin")
    names = ["x", "y", "z", "a", "b", "c", "d"][:width]
    np.testing.assert_array_equal(read_scan(Path("scan.bin"), columns=names).vertices, values[:, :3])


def test_a_nuscenes_sweep_is_known_by_its_name():
    np.column_stack([np.abs(POINTS), np.arange(20), np.arange(20)]).astype("<f4").tofile("sweep.pcd.bin")
    np.testing.assert_allclose(read_scan(Path("sweep.pcd.bin")).vertices, np.abs(POINTS), rtol=1e-6)


def test_columns_are_refused_where_they_would_be_ignored():
    write_cloud("scan.ply", POINTS)
    assert wc.load_cloud("scan.ply", columns="x,y,z")
    with pytest.raises(wc.WarpcertError, match="names its own x, y and z"):
        wc.load_cloud("scan.ply", columns="y,x,z")


@pytest.mark.parametrize("encoding", [Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED])
@pytest.mark.parametrize("height", [1, 4])
def test_only_an_organised_pcd_has_rays_that_did_not_return(encoding, height):
    points = POINTS.astype(np.float32)
    points[[3, 11]] = 0
    cloud = PointCloud.from_xyz_points(points)
    cloud.metadata.width, cloud.metadata.height = 20 // height, height
    cloud.save("scan.pcd", encoding)
    if height > 1:
        points[[3, 11]] = np.nan
    np.testing.assert_array_equal(read_scan(Path("scan.pcd")).vertices, points)
    assert wc.load_cloud("scan.pcd").frame.dropped == (2 if height > 1 else 0)


@pytest.mark.parametrize(
    "header",
    [
        "# M\xfcller\nVERSION .5\nFIELDS i x y z\nSIZE 4 4 4 4\nTYPE U F F F\nWIDTH 2\nHEIGHT 1\nPOINTS 2\n",
        "COLUMNS i x y z\r\nPOINTS 2\r\n",
    ],
)
def test_old_pcd_versions(header):
    Path("old.pcd").write_bytes(f"{header}DATA ascii\n9 1\t2  3 \n9 4 5 6.5\n".encode("latin-1"))
    assert read_scan(Path("old.pcd")).vertices.tolist() == [[1, 2, 3], [4, 5, 6.5]]
