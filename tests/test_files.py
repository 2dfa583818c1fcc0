import csv
import struct
from pathlib import Path

import laspy
import numpy as np
import pytest
import torch
import trimesh
from pypcd4 import Encoding, PointCloud

import warpcert as wc
from tests.helpers import MODELNET, SHARED, needs_shared
from warpcert.data.axes import from_z_up, to_z_up
from warpcert.data.files import read_scan

POINTS = np.round(np.random.default_rng(0).uniform(-50, 50, (20, 3)), 2)


def rows(pattern, decimal="."):
    return "".join(
        pattern.format(*(f"{value:.2f}".replace(".", decimal) for value in point), n=n) + "\n"
        for n, point in enumerate(POINTS)
    )


TABLES = {
    "commas": rows("{},{},{}"),
    "commas and spaces": rows("{}, {}, {}"),
    "semicolons": rows("{};{};{};"),
    "tabs": rows("{}\t{}\t{}"),
    "aligned": rows("  {:>9} {:>9} {:>9} "),
    "decimal commas": "x;y;z\n" + rows("{};{};{}", ","),
    "decimal commas, spaces": rows("{} {} {}", ","),
    "decimal commas, quoted": rows('"{}","{}","{}"', ","),
    "title and header": "Scan 7 of 12, taken 2021\n\nX,Y,Z\n" + rows("{},{},{}"),
    "count": "20\n" + rows("{} {} {} -7 255 0 0"),
    "two counts": "12\n" + rows("{} {} {}").replace("\n", "\r", 11).replace("\n", "\n8\n", 1),
    "comments": "# a scan\n// by hand\n" + rows("{} {} {} # point {n}") + "# end\n",
    "byte-order mark and CRLF": "\ufeffx,y,z\r\n" + rows("{},{},{}\r"),
    "blank rows": "\n,,\n" + rows("{},{},{}\n,,\n"),
    "extra columns": rows("{},{},{},wall,0.5"),
    "another order": "id,nx,Z (m),X (m),name,Y (m)\n" + rows('{n},0.5,{2},{0},"a, b",{1}'),
    "commented header": "//z x y\n" + rows("{2} {0} {1}"),
    "survey": "Point\tNorthing\tEasting\tElevation\n" + rows("{n}\t{1}\t{0}\t{2}"),
    "row numbers": rows("{n},{},{},{}"),
    "pandas": ",0,1,2\n" + rows("{n},{},{},{}"),
    "pandas, no index": "0,1,2\n" + rows("{},{},{}"),
    "R": '"x" "y" "z"\n' + rows('"{n}" {} {} {}'),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_reads_the_same_however_it_was_saved(name):
    Path("scan.CSV").write_bytes(TABLES[name].encode())
    np.testing.assert_array_equal(read_scan(Path("scan.CSV")).vertices, POINTS)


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
    "words.txt": (b"hello\nworld\n", "no row has three numbers"),
    "same.xyz": (b"1 2 3\n" * 9, "same point"),
    "nan.xyz": (b"nan nan nan\n" * 9, "no finite points"),
    "gap.csv": (b"1,2,3\n4,,6\n7,8,9\n", "'4,,6' does not have a number"),
    "first.csv": (b"1,2\n4,5,6\n7,8,9\n", "fewer than three"),
    "word.csv": (b"n/a,2,3\n4,5,6\n7,8,9\n", "fewer than three"),
    "cell.csv": (b"1,2,3\n#DIV/0!,5,6\n7,8,9\n", "line 2 has the spreadsheet error"),
    "shifted.xyz": (b"1 2 3 9\n4 6 9\n7 8 9 9\n", "does not have the 4 values"),
    "flat.csv": (b"x,y,intensity\n1,2,3\n4,5,6\n", "only two of x, y and z"),
    "short.pts": (b"5\n1 2 3\n4 5 6\n", "says 5 points"),
    "wide.csv": ("1,2,3\n4,5,6\n".encode("utf-16"), "UTF-8"),
    "short.ply": ((PLY.format("ascii", 5) + "1 2 3\n4 5 6\n").encode(), "cut short"),
    "huge.ply": (PLY.format("binary_little_endian", 4 * 10**9).encode() + bytes(24), "claims 4,000,000,000"),
    "huge.off": (b"OFF\n4000000000 1 0\n0 0 0\n", "claims 4,000,000,000"),
    "faces.off": (b"OFF\n3 2 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n", "cut short"),
    "line.off": (b"OFF3 1 0\n0 0 0\n1 0 0\n2 0 0\n3 0 1 2\n", "no area"),
    "huge.pcd": (b"VERSION 0.7\nPOINTS 4000000000\nDATA binary\n", "claims 4,000,000,000"),
    "huge.stl": (bytes(80) + struct.pack("<I", 4 * 10**9) + bytes(50), "cut short"),
    "huge.bin": (np.array([4e9, 1, 2, 3], "<f4").tobytes(), "claims 4,000,000,000"),
    "cloud.e57": (b"x", "unknown format"),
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
