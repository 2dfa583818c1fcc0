"""Normals, colours and intensity: from files, through deformations, to a network."""

from pathlib import Path

import laspy
import numpy as np
import pandas as pd
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation
from torch import nn

import warpcert as wc
from tests.helpers import SHARED, Rule, needs_shared, randomised, write_h5
from warpcert.data.shapes import everyday_meshes
from warpcert.inference import Classifier
from warpcert.models import ARCHITECTURES

_generator = np.random.default_rng(0)
POINTS = _generator.normal(size=(40, 3)).round(3)
NORMALS = Rotation.random(40, random_state=0).apply([1, 0, 0])
BYTES, INTENSITY = _generator.integers(256, size=(40, 3)), _generator.integers(4000, size=(40, 1))
VALUES = {"normals": NORMALS, "colours": BYTES / 255, "intensity": INTENSITY}
ALL = "intensity,normals,colours"
ROWS = np.hstack([POINTS, INTENSITY, NORMALS, BYTES])


def text(header, *columns, separator=" "):
    rows = [separator.join(f"{value:.10g}" for value in row) for row in np.hstack(columns)]
    return lambda path: path.write_text("\n".join([header, *rows]).strip() + "\n")


def ply_header():
    properties = [*(f"float {name}" for name in ["x", "y", "z", "scalar_Intensity", "nx", "ny", "nz"])]
    properties += [f"uchar {name}" for name in ("red", "green", "blue")]
    return (
        "ply\nformat ascii 1.0\nelement vertex 40\n" + "".join(f"property {own}\n" for own in properties) + "end_header"
    )


def pcd_header(kind):
    fields = "FIELDS x y z intensity normal_x normal_y normal_z rgb\nSIZE 4 4 4 4 4 4 4 4\nTYPE F F F F F F F F"
    return f"VERSION 0.7\n{fields}\nCOUNT 1 1 1 1 1 1 1 1\nWIDTH 40\nHEIGHT 1\nPOINTS 40\nDATA {kind}"


PACKED = BYTES @ [[2**16], [2**8], [1]]


def binary_pcd(path):
    rows = np.hstack([ROWS[:, :7].astype("<f4"), PACKED.astype("<u4").view("<f4")])
    path.write_bytes(f"{pcd_header('binary')}\n".encode() + rows.tobytes())


def las(path):
    file = laspy.create(point_format=2)
    file.header.scales = [0.001] * 3
    file.x, file.y, file.z = POINTS.T
    file.red, file.green, file.blue = 257 * BYTES.T
    file.intensity = INTENSITY[:, 0]
    file.write(path)


def e57(path):
    names = ["cartesianX", "cartesianY", "cartesianZ", "intensity", "colorRed", "colorGreen", "colorBlue"]
    with pytest.importorskip("pye57").E57(str(path), mode="w") as file:
        file.write_scan_raw(dict(zip(names, np.hstack([POINTS, INTENSITY, BYTES]).T.copy())))


def obj(path):
    lines = [f"v {' '.join(map(str, row))}" for row in np.hstack([POINTS, BYTES / 255])]
    path.write_text("\n".join([*lines, *(f"vn {x} {y} {z}" for x, y, z in NORMALS)]))


FILES = {
    "a.ply": (ALL, text(ply_header(), ROWS)),
    "text.pcd": (ALL, text(pcd_header("ascii"), ROWS[:, :7], PACKED)),
    "binary.pcd": (ALL, binary_pcd),
    "a.las": ("colours,intensity", las),
    "a.e57": ("colours,intensity", e57),
    "a.obj": ("colours,normals", obj),
    "a.off": ("colours,normals", text("CNOFF\n40 0 0", POINTS, NORMALS, BYTES)),
    "a.glb": ("colours", lambda path: trimesh.PointCloud(POINTS, BYTES.astype(np.uint8)).export(path)),
    "a.csv": (ALL, text("R,G,B,Nx,Ny,Nz,X,Y,Z,Intensity", BYTES, NORMALS, POINTS, INTENSITY, separator=",")),
    "a.txt": ("normals", text("", POINTS, NORMALS, separator=",")),
    "a.xyzrgb": ("colours", text("", POINTS, BYTES / 255)),
    "a.pts": ("colours,intensity", text("40", POINTS, INTENSITY, BYTES)),
    "a.bin": ("intensity", lambda path: ROWS[:, :4].astype("<f4").tofile(path)),
    "a.npy": (ALL, lambda path: np.save(path, ROWS)),
    "a.npz": (ALL, lambda path: np.savez(path, points=POINTS, normals=NORMALS, RGB=BYTES, intensity=INTENSITY[:, 0])),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_its_features_in_the_order_asked(name):
    features, write = FILES[name]
    write(Path(name))
    expected = np.hstack([POINTS, *(VALUES[feature] for feature in features.split(","))])
    np.testing.assert_allclose(wc.load_scan(name, up="z", features=features).points, expected, atol=1e-5)
    np.testing.assert_allclose(
        wc.load_cloud(name, up="z", normalize=False, features=features).points, expected, atol=1e-5
    )


def test_columns_can_name_the_features_and_normals_turn_up_with_the_points():
    table = pd.DataFrame(np.hstack([NORMALS, POINTS]), columns=list("abcdef"))
    table.to_csv("odd.csv", index=False)
    for source in (table, "odd.csv"):
        cloud = wc.load_cloud(source, up="y", normalize=False, columns="d,e,f,1,2,3", features="normals")
        np.testing.assert_allclose(
            cloud.points, np.hstack([POINTS, NORMALS])[:, [0, 2, 1, 3, 5, 4]] * ([1, -1, 1] * 2), atol=1e-6
        )


@pytest.mark.parametrize(
    ("name", "features", "why"),
    [
        ("a.las", "normals", "has no normals"),
        ("a.glb", "intensity", "has no intensity"),
        ("a.xyzrgb", "normals", "has no normals"),
        ("a.txt", "colours", "colours are neither"),
        ("a.npy", "normals", "10 columns and no names.*--columns"),
        ("a.npy", "normals,colours,intensity", "not of unit length"),
        ("a.npy", "normal,curvature", "unknown feature"),
    ],
)
def test_a_missing_feature_is_named(name, features, why):
    FILES[name][1](Path(name))
    with pytest.raises(wc.WarpcertError, match=why):
        wc.load_cloud(name, features=features)


def test_a_time_stamp_is_not_taken_for_x_because_a_feature_is_wanted():
    text("", np.sort(POINTS[:, :1], 0), POINTS)(Path("timed.xyz"))
    with pytest.raises(wc.WarpcertError, match="an id or a time"):
        wc.load_cloud("timed.xyz", features="intensity")


def test_pytorch_geometric_gives_and_gets_normals():
    from torch_geometric.data import Data
    from torch_geometric.nn import global_mean_pool

    class MeanNormal(nn.Module):
        def forward(self, data):
            return global_mean_pool(data.normal + 2 * data.x, data.batch)

    items = [
        Data(pos=torch.tensor(POINTS), normal=torch.tensor(sign * NORMALS), y=torch.tensor([0])) for sign in (1, -1)
    ]
    clouds = wc.load_dataset(items, features="normals").points
    logits = wc.load_model(MeanNormal(), features="normals")(clouds)
    np.testing.assert_allclose(logits, 3 * np.outer([1, -1], NORMALS.mean(0)), atol=1e-5)


def test_a_concave_face_has_one_normal():
    Path("l.off").write_text("OFF\n6 1 0\n2 1 0\n1 1 0\n1 2 0\n0 2 0\n0 0 0\n2 0 0\n6 5 4 3 2 1 0\n")
    assert wc.load_cloud("l.off", 64, features="normals").points[:, 3:].unique(dim=0).tolist() == [[0, 0, -1]]


BEND = wc.define_deformation("bend", lambda x, y, z, k: (x + k * z * z, y, z), additive=True)


@pytest.mark.parametrize("name", ["rotation-xyz", "shearing", "affine", "scaling", "twisting+rotation-z", BEND])
def test_deformed_normals_are_those_of_the_deformed_mesh(name):
    mesh, deformation = trimesh.creation.icosphere(4), wc.deformation_for(name)
    mesh.export("ball.off")
    cloud = wc.load_cloud("ball.off", 200, normalize=False, features="normals")
    parameters = 0.4 * np.cos(np.arange(deformation.size(200)))
    trimesh.Trimesh(deformation(mesh.vertices, parameters), mesh.faces, process=False).export("deformed.off")
    real = wc.load_cloud("deformed.off", frame=cloud.frame).points
    # A flat triangle only approximates a curved map.
    tolerance = 1e-5 if deformation.needs_no_frame else 0.03
    torch.testing.assert_close(deformation(cloud.points, parameters, "normals"), real, atol=tolerance, rtol=0)
    assert name == "scaling" or (real - cloud.points)[:, 3:].abs().max() > 0.2


@pytest.mark.parametrize(("name", "size"), [("rotation-xyz", 3), ("affine", 12), ("twisting", 1), ("rotation-x", 1)])
def test_noise_after_an_attack_moves_normals_as_it_moves_tangents(name, size):
    """What the proof needs: a draw's normals are those of the surface that the attack and the noise make together."""
    smoothing = wc.smoothing_for(name, 0.2).fitted(40, None, ("colours", "normals"))
    draws, attack = smoothing.draw(np.random.default_rng(1), 5), 0.2 * np.sin(1 + np.arange(size))

    def noisy(points):
        cloud = np.hstack([points, BYTES / 255, NORMALS])
        return smoothing.apply(smoothing.deformation(cloud, attack, "colours,normals"), draws)

    drawn, along = noisy(POINTS), noisy(POINTS + 1e-6 * np.cross(NORMALS, [0.3, 0.5, 0.8]))
    assert ((along - drawn)[..., :3] * drawn[..., 6:]).sum(2).abs().max() < 1e-10
    assert (drawn[..., 3:6].numpy() == BYTES / 255).all() and np.allclose(drawn[..., 6:].norm(dim=2), 1)


@pytest.mark.parametrize("whole_scan", [False, True])
def test_a_classifier_of_normals_alone_gets_the_radius_that_is_true(whole_scan):
    model = wc.load_model(Rule(lambda clouds: clouds[:, 0, 5].acos() > 0.5), features="normals")
    smoothed = wc.SmoothedClassifier(model, wc.smoothing_for("rotation-xyz+jitter", [0.1, 0.01], whole_scan=whole_scan))
    certificate = smoothed.certify(np.hstack([POINTS, np.tile([0, 0, 1], (40, 1))]))
    assert certificate.prediction == 0 and 0.25 < certificate.part_radii["rotation-xyz"] < 0.5


def test_the_certificate_says_that_point_noise_leaves_normals_alone():
    model = wc.load_model(Rule(lambda clouds: clouds[:, 0, 5] > 9), features="normals")
    cloud = wc.load_cloud(np.hstack([POINTS, NORMALS]), features="normals")
    notes = [wc.sweep(model, cloud, name, [0.1], samples=50).table().note for name in ("jitter", "shearing")]
    assert ["estimated afresh are not covered" in note for note in notes] == [True, False]


def test_what_normals_cannot_follow_is_refused():
    model = wc.load_model(randomised(ARCHITECTURES["pointnet"].for_training(3, 40, 6)), features="normals")
    cloud = wc.load_cloud(np.hstack([POINTS, NORMALS]), features="normals")
    relative = wc.define_deformation("relative", lambda x, y, z, a: (x + a * z / z.amax(-1, keepdim=True), y, z))
    for attempt, why in (
        (lambda: wc.SmoothedClassifier(model, wc.smoothing_for("twisting+tapering", [0.1, 0.1])), "tapering's noise"),
        (lambda: wc.sweep(model, cloud, relative, [0.1]), "normals cannot follow"),
        (lambda: wc.sweep(model, wc.load_cloud(POINTS), "shearing"), "takes normals, and the data has no features"),
        (lambda: wc.verify(model, cloud, "rotation-x", 0.1), "x, y and z alone"),
    ):
        with pytest.raises(wc.WarpcertError, match=why):
            attempt()


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "own"])
def test_every_network_uses_its_features_on_every_path(architecture):
    own = nn.Sequential(nn.Conv1d(7, 64, 1), nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(64, 8))
    network = own if architecture == "own" else ARCHITECTURES[architecture].for_training(8, 40, 7)
    model = wc.load_model(randomised(network), features="intensity,normals", up="y")
    clouds = torch.randn(24, 40, 7)
    plain, fast = Classifier(model, precision="float32"), Classifier(model)
    logits = plain.plain_logits(clouds)
    assert len(fast.backends(40)) > 1 and (fast(clouds) == logits.argmax(1)).all()
    clouds[..., 3] = 0
    assert np.abs(plain.plain_logits(clouds) - logits).max() > 1e-3


def test_training_certifying_predicting_and_auditing_with_colours(cli):
    """The two classes have one shape."""
    shape = trimesh.sample.sample_surface(everyday_meshes()["cone"], 64, seed=0)[0]
    colours = np.array([np.tile(colour, (64, 1)) for colour in ([200, 30, 30], [30, 30, 200])] * 32)
    write_h5("cones.h5", data=[shape] * 64, rgb=colours, label=[0, 1] * 32)
    noise = "--deformation rotation-z+jitter --sigma 0.2+0.02"
    trained = cli(f"train cones.h5 --features colours {noise} --points 16 --epochs 4 --out m.safetensors")
    assert trained.code == 0, trained.err
    certified = cli("certify cones.h5 --model m.safetensors --limit 2 --samples 100 --out run.sqlite")
    assert "100.0%" in certified.out and "Colours stay" in " ".join(certified.out.split())
    answers = cli("predict cones.h5 --model m.safetensors --limit 2 --run run.sqlite --json").records
    assert [answer["prediction"] for answer in answers] == [0, 1]
    for command in ("audit run.sqlite", "attack --run run.sqlite"):
        assert (outcome := cli(f"{command} --model m.safetensors")).code == 0, outcome.err
    assert cli("report run.sqlite").code == 0
    Path("study.toml").write_text(
        """
        samples = 100
        models = [{ name = "net", model = "m.safetensors" }]
        datasets = [{ name = "cones", path = "cones.h5", limit = 2 }]
        certify = [{ deformations = ["rotation-z+jitter"], sigmas = ["0.2+0.02"] }]
        """
    )
    assert [record["prediction"] for record in wc.run_study("study.toml").records()] == [0, 1]
    np.save("bare.npy", shape)
    assert "x, y, z and colours take 6" in cli("certify bare.npy --model m.safetensors").error


@needs_shared
def test_real_normals_are_perpendicular_to_their_surface_once_z_is_up():
    data = wc.load_dataset(SHARED / "data" / "dense.h5", up="y", limit=4, features="normals")
    for cloud in data.points:
        points, normals = cloud[:, :3], cloud[:, 3:]
        steps = points[torch.cdist(points[:300], points).topk(2, largest=False).indices[:, 1]] - points[:300]
        assert torch.cosine_similarity(steps, normals[:300]).abs().median() < 0.2


@pytest.mark.parametrize("name", ["plain", "ply_data_test0", "test_objectdataset"])
def test_every_hdf5_layout_reads_the_arrays_beside_its_points(name):
    points, colours = np.random.default_rng(0).random((2, 1, 16, 3))
    write_h5(f"{name}.h5", data=points, rgb=colours, label=[0])
    assert wc.load_dataset(f"{name}.h5", features="colours").points[..., 3:].numpy() == pytest.approx(colours)
