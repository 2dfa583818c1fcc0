import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest
import torch
from scipy import stats
from scipy.spatial.transform import Rotation
from torch import nn

import warpcert as wc
from tests.helpers import SHARED, needs_shared, randomised
from tests.test_scans import CHAIR, sampled, smoothed
from warpcert.data.scan import as_scan
from warpcert.deployment.graph import Round
from warpcert.smoothing.source import Source

#: It runs with neither warpcert nor PyTorch.
BARE = """
import json, sys
sys.modules.update(torch=None, warpcert=None)
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("classifier.onnx")
settings = json.loads(session.get_modelmeta().custom_metadata_map["warpcert"])
for path in sys.argv[1:]:
    random = np.random.default_rng().random(settings["random_shape"])
    print(session.run(["prediction"], {"scan": np.load(path), "random": random})[0])
"""


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.head = nn.Sequential(nn.Conv1d(3, 16, 1), nn.GELU()), nn.Linear(16, 5)

    def forward(self, clouds):
        return self.head(self.shared(clouds).amax(2) - 1), None


def opened(path):
    if path.endswith(".pt2"):
        module = torch.export.load(path).module()
        return lambda **inputs: [output.numpy() for output in module(*map(torch.from_numpy, inputs.values()))]
    session = onnxruntime.InferenceSession(path)
    return lambda **inputs: session.run(None, inputs)


def votes_by_hand(network, scan, random, sigmas, points=64):
    """The documented use of each random number, for rotation-xyz+jitter."""
    first, second = np.split(random[:, points:], 2, 1)
    normal = np.tile(np.sqrt(-2 * np.log1p(-first)), 2) * np.hstack([f(2 * np.pi * second) for f in (np.cos, np.sin)])
    turns = Rotation.from_quat(np.roll(sigmas[0] * normal[:, :4] + [1, 0, 0, 0], -1, 1)).as_matrix()
    clouds = (scan - scan[0])[(random[:, :points] * len(scan)).astype(int)] @ turns.transpose(0, 2, 1)
    clouds += sigmas[1] * normal[:, 5 : 5 + 3 * points].reshape(-1, points, 3)
    clouds -= clouds.mean(1, keepdims=True)
    clouds /= np.linalg.norm(clouds, axis=2).max(1)[:, None, None]
    with torch.no_grad():
        logits = network(torch.from_numpy(clouds).float())
    return np.bincount(logits.argmax(1), minlength=logits.shape[1])


@pytest.mark.parametrize(
    ("model", "path"), [("pointnet", "own.onnx"), ("dgcnn", "own.onnx"), ("own", "own.onnx"), ("pointnet2", "own.pt2")]
)
def test_the_file_casts_the_networks_votes_on_the_same_random_numbers(model, path):
    classifier = smoothed(randomised(Own()) if model == "own" else wc.load_model(model, up="y"), sigma=(0.4, 0.02))
    settings = wc.deploy(classifier, path, samples=64, alpha=1e-15)
    run, generator = opened(path), np.random.default_rng(1)
    for scan in (sampled("table", 3000), sampled("bottle", 40)):
        random = generator.random(settings["random_shape"])
        _, votes = run(scan=np.vstack([scan[:9], [[np.nan, 0, np.inf]], scan[9:]]), random=random)
        assert votes.tolist() == votes_by_hand(classifier.model, scan, random, (0.4, 0.02)).tolist()
    assert settings["model_hash"] == classifier.classifier.identity(64).hash
    assert str(Path(wc.__file__).parent).encode() not in Path(path).read_bytes()


@pytest.mark.parametrize("name", ["rotation-xyz+jitter", "rotation-z", "affine", "twisting+tapering"])
def test_the_files_noise_has_the_law_that_was_certified(name):
    smoothing = wc.smoothing_for(name, [0.3] * (name.count("+") + 1), whole_scan=True, points=2, normalize=False)
    scan, generator = np.array([[0.5, 0.2, 0.8], [-0.4, 0.3, -0.6]]), np.random.default_rng(0)
    source = Source([as_scan(scan).as_cloud(1, "none")], smoothing, torch.device("cpu"))
    certified = source.noisy(np.zeros(8000, int), smoothing.draw(generator, 8000))
    one_round = Round(None, smoothing, 2)
    random = torch.from_numpy(generator.random((8000, one_round.width)))
    deployed = one_round.noisy(torch.from_numpy(scan)[(2 * random[:, :2]).long()], random)
    for direction in torch.randn(8, 6):
        assert stats.ks_2samp(certified.flatten(1) @ direction, deployed.flatten(1) @ direction).pvalue > 1e-3


def test_the_file_stops_early_and_abstains_on_bad_random_numbers_or_no_points(pointnet):
    shape = wc.deploy(smoothed(pointnet, "twisting", 0.1), "twisted.pt2", up="y")["random_shape"]
    run, generator = opened("twisted.pt2"), np.random.default_rng(0)
    scan = sampled("chair", 2000)[:, [0, 2, 1]] * [1, 1, -1]
    frame = wc.load_scan(scan, up="y").frame
    inputs = {"scan": scan, "random": generator.random(shape), "frame": np.array([*frame.centre, frame.scale])}
    answer, votes = run(**inputs)
    assert answer == CHAIR and votes.sum() <= 32
    for fault in ({"random": np.zeros(shape)}, {"random": generator.normal(size=shape)}, {"scan": np.nan * scan}):
        assert run(**inputs | fault)[0] == -1


def test_exported_noise_turns_normals_as_certifying_does():
    smoothing = wc.smoothing_for("twisting+rotation-z", [0.8, 0.3], whole_scan=True).fitted(8, None, ("normals",))
    one_round = Round(nn.Identity(), smoothing, 8)
    inputs = torch.randn(4, 8, 6, dtype=torch.float64), torch.rand(4, one_round.width, dtype=torch.float64)
    torch.testing.assert_close(torch.export.export(one_round, inputs).module()(*inputs), one_round(*inputs))


def test_what_cannot_be_deployed_is_refused_and_nothing_is_lost(cli, pointnet):
    Path("mine.onnx").write_text("mine")
    np.save("chair.npy", sampled("chair", 200))
    cli("certify chair.npy --model pointnet --deformation rotation-z --sigma 0.1 --samples 50 --out framed.sqlite")
    assert "certify with --whole-scan" in cli("deploy framed.sqlite --model pointnet --out new.onnx").error
    assert "other weights" in cli("deploy framed.sqlite --model robust-twisting --out new.onnx").error
    for path, why in (("mine.onnx", "exists"), ("new.zip", "unknown deployment format")):
        with pytest.raises(wc.WarpcertError, match=why):
            wc.deploy(smoothed(pointnet), path)
    assert Path("mine.onnx").read_text() == "mine" and not list(Path().glob("new.*"))


@needs_shared
def test_real_scans_keep_their_class_inside_their_certificates(cli):
    with h5py.File(SHARED / "data" / "dense.h5") as file:
        scans = file["data"][:][file["is_test"][:]].astype(np.float64)
    Path("scans").mkdir()
    for number, scan in enumerate(scans):
        np.savetxt(f"scans/{number:02}.xyz", scan, fmt="%.5f")
    ask = "--up y --model robust-scan --radius 10deg+0.002 --added 5 --deleted 20 --out run.sqlite --json"
    certified = [record for record in cli(f"certify scans {ask}").records if record["certified"]]
    assert len(certified) >= 18 and cli("deploy run.sqlite --model robust-scan --out classifier.onnx").code == 0
    generator, paths, expected = np.random.default_rng(0), [], []
    for record in certified * 3:
        scan = generator.permutation(scans[record["index"]])[20:]
        directions = Rotation.random(len(scan) + 1, random_state=generator).apply([1, 0, 0])
        scan = Rotation.from_rotvec(9.99 * directions[0], degrees=True).apply(scan + 0.00199 * directions[1:])
        scan = np.vstack([scan, generator.normal(size=(5, 3)) * generator.choice([1, 30])])
        paths.append(f"new-{len(paths):03}.npy")
        np.save(paths[-1], generator.permutation(scan) + generator.uniform(-1e4, 1e4, 3))
        expected.append(record["prediction"])
    answers = cli("predict --model robust-scan --run run.sqlite --json", *paths).records
    from_file = subprocess.run([sys.executable, "-c", BARE, *paths], capture_output=True, text=True, check=True).stdout
    assert [answer["prediction"] for answer in answers] == list(map(json.loads, from_file.split())) == expected
