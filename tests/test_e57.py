from pathlib import Path

import numpy as np
import pytest

import warpcert as wc
from warpcert.data.files import read_scan

pye57 = pytest.importorskip("pye57", reason="pye57 has no wheel for this platform")

POINTS = np.array([(1.0, 0, 0), (0, 2, 0), (5, 5, 5), (0, 0, 3)])


def write_two_scans():
    scan = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), POINTS.T.copy()))
    with pye57.E57("site.e57", "w") as file:
        file.write_scan_raw(scan)
        quarter_turn = np.array([0.5**0.5, 0, 0, 0.5**0.5])
        scan["cartesianInvalidState"] = np.array([0, 0, 2, 0], np.int8)
        file.write_scan_raw(scan, rotation=quarter_turn, translation=np.array([665187.25, 0, 0]))


def test_scans_are_moved_by_their_poses_and_invalid_points_keep_their_rows():
    write_two_scans()
    moved = np.array([(0, 1, 0), (-2, 0, 0), (np.nan,) * 3, (0, 0, 3)]) + (665187.25, 0, 0)
    np.testing.assert_allclose(read_scan(Path("site.e57")).vertices, [*POINTS, *moved], rtol=0, atol=1e-9)
    assert wc.load_cloud("site.e57").frame.dropped == 1


def test_spherical_coordinates():
    library = pye57.libe57
    rays = {"sphericalRange": [1, 2, 0, 3], "sphericalAzimuth": [0, np.pi / 2, 1, 0]}
    rays["sphericalElevation"] = [0, 0, 1, np.pi / 2]
    with pye57.E57("rays.e57", "w") as file:
        prototype, scan = library.StructureNode(file.image_file), library.StructureNode(file.image_file)
        for field in rays:
            prototype.set(field, library.FloatNode(file.image_file, 0.0))
        records = library.CompressedVectorNode(file.image_file, prototype, library.VectorNode(file.image_file, True))
        scan.set("points", records)
        file.data3d.append(scan)
        arrays, buffers = file.make_buffers(list(rays), 4)
        for field, values in rays.items():
            arrays[field][:] = values
        writer = records.writer(buffers)
        writer.write(4)
        writer.close()
    expected = [(1, 0, 0), (0, 2, 0), (np.nan,) * 3, (0, 0, 3)]
    np.testing.assert_allclose(read_scan(Path("rays.e57")).vertices, expected, atol=1e-12)


def test_a_damaged_file_or_one_that_names_others_is_refused():
    write_two_scans()
    content = Path("site.e57").read_bytes()
    for changed, cause in (
        (content[:-1024], "cut short"),
        (content.replace(b"<e57Root ", b"<!DOCTYPE"), "refers to other files"),
        (content[:100] + b"\xff" * 8 + content[108:], "damaged"),
    ):
        Path("site.e57").write_bytes(changed)
        with pytest.raises(wc.WarpcertError, match=cause):
            wc.load_cloud("site.e57")
