"""Attacks against classifiers whose smallest change is known in closed form, and against exact verification."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binom

import warpcert as wc
from tests.helpers import MODELNET, Rule, needs_shared, published
from warpcert.attacks import attacker, targets
from warpcert.attacks.search import Ray
from warpcert.attacks.spaces import Edits
from warpcert.deformations import DEFORMATIONS
from warpcert.report.export import save_cloud
from warpcert.smoothing import regions
from warpcert.verification import Verdict, Verifier

CLOUD = torch.tensor([[0.6, 0.1, 0.5], [-0.3, 0.4, 0.1], [0.0, -0.5, -0.4], [-0.3, 0.0, -0.2]])
WEIGHTS = torch.tensor([[1.0, 2, -1], [0.5, -1, 0], [2, 0, 1], [-1, 1, 0.5]])
GAP = 0.2
SMALL = "--model pointnet --points 16"


class Linear(torch.nn.Module):
    """Class 1 once the weighted sum of the coordinates has risen by GAP."""

    def __init__(self, weights=WEIGHTS, gap=GAP):
        super().__init__()
        self.weights, self.gap = weights, gap

    def forward(self, clouds):
        clouds = clouds if clouds.shape[2] == 3 else clouds.mT
        rise = ((clouds - CLOUD) * self.weights).sum((1, 2)) - self.gap
        return torch.stack([-rise, rise], 1)


def blind(model):
    """The same classes, with no gradient and no margin."""
    return Rule(lambda clouds: model(clouds).argmax(1))


#: By the dual norm of the sum's gradient in each deformation's parameters.
SMALLEST = {
    "translation": GAP / WEIGHTS.sum(0).norm(),
    "shearing": GAP / (WEIGHTS[:, :2] * CLOUD[:, 2:]).sum(0).norm(),
    "affine-nt": GAP / (WEIGHTS.T @ CLOUD).norm(),
    "affine": GAP / torch.hypot((WEIGHTS.T @ CLOUD).norm(), WEIGHTS.sum(0).norm()),
    "gaussian-noise": GAP / WEIGHTS.norm(),
    "jitter": GAP / WEIGHTS.norm(dim=1).sum(),
    "translation+jitter": GAP / torch.hypot(WEIGHTS.sum(0).norm(), WEIGHTS.norm(dim=1).sum()),
}


@pytest.mark.parametrize("name", SMALLEST)
def test_a_linear_classifier_falls_at_its_known_distance(name):
    found = wc.attack(Linear(), CLOUD, name)
    assert SMALLEST[name] * 0.9999 <= found.size <= SMALLEST[name] * 1.02
    assert (found.clean_prediction, found.prediction, int(Linear()(found.points[None]).argmax())) == (0, 1, 1)
    torch.testing.assert_close(wc.deformation_for(name)(CLOUD, found.parameters), found.points)
    assert SMALLEST[name] * 0.9999 <= wc.attack(blind(Linear()), CLOUD, name).size <= SMALLEST[name] * 2


@pytest.mark.parametrize("name", ["translation", "shearing", "gaussian-noise", "jitter"])
def test_smoothing_keeps_a_linear_boundary_and_the_find_is_just_past_it(name):
    smoothed = wc.SmoothedClassifier(Linear(), wc.smoothing_for(name, float(SMALLEST[name]) / 2))
    found, certificate = wc.attack(smoothed, CLOUD), smoothed.certify(CLOUD)
    assert certificate.radius < SMALLEST[name] < found.size < 1.5 * SMALLEST[name]
    assert not certificate.covers(found.parameters) and found.votes[1] > found.votes.get(0, 0)
    assert found.evaluations <= 5 * certificate.evaluations and wc.attack(smoothed, CLOUD) == found


@pytest.mark.parametrize("name", [*DEFORMATIONS, "twisting+tapering+rotation-z", "rotation-xyz+jitter"])
def test_each_find_is_real_and_measured_as_its_certificate_measures(name):
    sigma = [0.02] * len(name.split("+"))
    smoothed = wc.SmoothedClassifier(Linear(), wc.smoothing_for(name, sigma))
    found, certificate = wc.attack(smoothed, CLOUD, samples=300), smoothed.certify(CLOUD, samples=300)
    assert certificate.radius <= found.size < math.inf and not certificate.covers(found.parameters)
    assert found.part_sizes == pytest.approx(smoothed.smoothing._sizes(found.parameters, 4))
    assert smoothed.certify(found.points, samples=3000).prediction == found.prediction == 1


def test_what_cannot_be_changed_has_no_find():
    constant, spin = Rule(lambda clouds: 0 * clouds[:, 0, 0]), wc.smoothing_for("rotation-z", 0.3)
    for found in (wc.attack(constant, CLOUD, "affine"), wc.attack(wc.SmoothedClassifier(constant, spin), CLOUD)):
        assert (found.size, found.parameters, found.points, found.prediction) == (math.inf, None, None, None)
    assert wc.attack(Linear(), CLOUD, "translation", max_size=0.9 * SMALLEST["translation"].item()).size == math.inf
    undecided = wc.SmoothedClassifier(Linear(gap=0), wc.smoothing_for("translation", 0.1))
    assert wc.attack(undecided, CLOUD).clean_prediction is None


def test_a_search_that_only_ever_claims_wins_is_confirmed_no_more_often_than_alpha(monkeypatch):
    """Each claimed find lies just short of the boundary, where class 0 has 50.4% of the votes."""
    ray = Ray(WEIGHTS.sum(0).double() / WEIGHTS.sum(0).norm(), 0.997 * float(SMALLEST["translation"]))
    monkeypatch.setattr(attacker, "search", lambda *arguments: ray)
    monkeypatch.setattr(attacker, "farther", lambda *arguments: ray)
    tests, decide = [], targets.Smoothed.decide
    monkeypatch.setattr(targets.Smoothed, "decide", lambda *given: tests.append(given[2]) or decide(*given))
    smoothed = wc.SmoothedClassifier(Linear(), wc.smoothing_for("translation", 0.02))
    finds = [wc.attack(smoothed, CLOUD, samples=64, alpha=0.3, seed=seed).size < math.inf for seed in range(60)]
    assert sum(finds) <= 0.3 * 60 and [test.number for test in tests[:5]] == [0, 1, 2, 3, 4]
    assert sum(test.alpha for test in tests[:5]) == pytest.approx(0.3)


def test_the_fewest_edits_match_a_count_that_is_known():
    scan = np.random.default_rng(0).uniform(-1, 1, (400, 3))
    outlier = Rule(lambda clouds: clouds.abs().amax((1, 2)) > 3)
    smoothing = wc.smoothing_for("translation", 0.01, whole_scan=True, points=16, normalize=False)
    smoothed = wc.SmoothedClassifier(outlier, smoothing)
    needed = next(count for count in range(400) if binom.pmf(0, 16, count / (400 + count)) < 0.5)
    found = wc.attack(smoothed, scan, edit="added")
    assert smoothed.certify(scan).most_edits.added < needed <= found.size <= 2 * needed
    assert np.array_equal(found.points[:400], scan) and len(found.points) == 400 + found.size
    assert wc.attack(smoothed, scan, added=3 * needed).size == 0
    assert wc.attack(smoothed, scan, added=1).size > 1
    tall = Rule(lambda clouds: clouds[..., 2].amax(1) > 0.8)
    found = wc.attack(tall, scan[:60], edit="deleted")
    assert (scan[:60, 2] > 0.8).sum() <= found.size < 30 and found.points[:, 2].max() <= 0.8
    assert (wc.attack(outlier, scan, edit="moved").size, len(found.points)) == (1, 60 - found.size)


@pytest.mark.parametrize("name", ["shearing", "rotation-xyz+jitter"])
def test_a_scan_far_from_its_origin_comes_back_in_its_own_units(name, pointnet, objects):
    scan = wc.load_scan(objects.points[0].double().numpy() * 40 + [5e6, 4e6, 300])
    sigma = [0.1] if name == "shearing" else [0.03, 0.4]
    smoothed = wc.SmoothedClassifier(pointnet, wc.smoothing_for(name, sigma, whole_scan=True, points=32))
    found, certificate = wc.attack(smoothed, scan), smoothed.certify(scan, samples=200)
    assert not certificate.covers(found.parameters) and found.prediction != certificate.prediction
    again = smoothed.certify(wc.load_scan(found.points.numpy(), frame=scan.frame), samples=400)
    assert again.candidate == found.prediction


def test_a_users_network_and_generators_are_left_as_they_were():
    model = torch.nn.Sequential(torch.nn.Conv1d(3, 5, 1), torch.nn.AdaptiveMaxPool1d(1), torch.nn.Flatten())
    before = torch.get_rng_state()
    with torch.no_grad():
        assert wc.attack(model, CLOUD, "jitter").evaluations < 500  # So it had gradients.
    assert model.training and model[0].weight.grad is None and torch.equal(before, torch.get_rng_state())


@needs_shared
def test_the_plain_attack_meets_the_exact_radius():
    model = wc.load_model(published(64), points=64)
    for cloud, axis in zip(wc.load_dataset(MODELNET, points=64, limit=2).clouds, "xy"):
        exact = wc.verify(model, cloud, f"rotation-{axis}").proved_bound
        assert exact <= wc.attack(model, cloud, f"rotation-{axis}").size <= 1.05 * exact


@pytest.fixture
def scan(objects):
    np.save("chair.npy", objects.points[0].numpy() * 3 + 7)


def test_the_command_prints_and_saves_what_changes_the_class(cli, scan, pointnet):
    [record] = cli(f"attack chair.npy {SMALL} --deformation rotation-x --json --save found").records
    saved = wc.load_cloud("found/0-chair.npy.ply", normalize=False)
    assert record["size"] == pytest.approx(abs(record["parameters"][0])) and record["sigma"] is None
    assert int(pointnet(saved.points[None]).argmax()) == record["attacked_class"] != record["prediction"]
    [record] = cli(f"attack chair.npy {SMALL} --deformation rotation-x --max-size 0.01deg --json").records
    assert record["size"] is record["parameters"] is record["attacked_class"] is None
    assert "Fresh votes" in cli(f"attack chair.npy {SMALL} --deformation rotation-x --sigma 2deg --samples 100").out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "INPUT, or a --run"),
        ("chair.npy", "name a deformation"),
        ("chair.npy --edit aded", "did you mean 'added'"),
        ("chair.npy --edit added --deformation twisting", "by themselves"),
        ("chair.npy --deformation twisting --smoothed", "give --sigma"),
        ("chair.npy --deformation twisting --sigma 0.3 --samples 5", "cannot decide"),
        ("chair.npy --deformation twisting --deleted 16", "cannot be deleted"),
        ("chair.npy --deformation twisting --max-size 0", "largest size"),
        ("--run nowhere.sqlite", "no such run"),
    ],
)
def test_bad_input_is_named(cli, scan, options, cause):
    assert cause in cli(f"attack {SMALL} {options}").error


def test_a_run_is_attacked_beside_itself_and_read_with_its_attacks(cli, scan):
    noise = "--whole-scan --deformation rotation-x --sigma 0.05 --samples 100"
    certify = f"certify chair.npy --model pointnet --points 48 {noise} --out run.db"
    [certificate], before = cli(f"{certify} --json").records, Path("run.db").read_bytes()
    records = cli("attack --model pointnet --run run.db --samples 100 --json --save found").records
    assert [record["edit"] for record in records] == [None, "added", "deleted", "moved"]
    proved = [certificate[name] for name in ("radius", "most_added", "most_deleted", "most_moved")]
    assert [record["certified_radius"] for record in records] == proved
    assert all(
        record["size"] > radius and not record["inside_certified_set"] for record, radius in zip(records, proved)
    )
    assert Path("run.db").read_bytes() == before and list(wc.load_results("run.db").records())[1:] == json.loads(
        json.dumps(records)
    )
    [answer] = cli("predict found/0-chair.npy-added-0.05.ply --model pointnet --run run.db --json").records
    assert answer["prediction"] == records[1]["attacked_class"]
    assert (
        cli("audit run.db --model pointnet").code == cli("export run.db --out rows.csv").code == cli(certify).code == 0
    )
    assert "other weights" in cli("attack --model robust-twisting --run run.db").error
    assert cli("attack --model pointnet --run run.db --edit added --samples 50").code == 0
    assert len(wc.load_results("run.db").attacks) == 5
    Path("run.db").unlink()
    assert cli(f"{certify} --seed 1").code == 0 and not wc.load_results("run.db").attacks


@pytest.fixture
def overclaimed(cli, monkeypatch):
    """Certify the linear classifier with a radius formula that is too generous, and attack that run."""
    np.save("cloud.npy", CLOUD.numpy())
    shutil.copy(__file__, "linear.py")
    monkeypatch.setattr(regions, "gaussian_budget", lambda bounds: 12.0)
    monkeypatch.setattr(regions, "_earned", regions._earned.__wrapped__)  # Its cache must not mix the two formulas.

    def attack(noise):
        cli(f"certify cloud.npy --model linear:Linear --points 4 --no-normalize {noise} --out run.db")
        return cli("attack --model linear:Linear --points 4 --run run.db")

    return attack


@pytest.mark.parametrize(("name", "sigma"), [("translation", "0.01"), ("translation+jitter", "0.01+0.0001")])
def test_a_radius_formula_that_is_too_generous_fails_loudly(cli, overclaimed, name, sigma):
    """In the composition the smallest change is by jitter, and is outside the set. Only a translation is inside."""
    outcome = overclaimed(f"--deformation {name} --sigma {sigma}")
    assert outcome.code == 4 and "BROKEN" in outcome.out and "object 0 (cloud.npy)" in outcome.err
    assert cli("audit run.db").code == cli("report run.db --page-only").code == 4
    assert "broke" in Path("report.html").read_text()


def test_a_find_inside_a_parameter_guarantee_is_told_and_breaks_nothing(overclaimed):
    outcome = overclaimed("--deformation affine --protocol paper --sigma 0.01")
    assert outcome.code == 0 and "which the parameter guarantee does not rule out" in outcome.out


@pytest.mark.parametrize(
    "question",
    ["--deformation rotation-x", "--jitter 0.0001", "--deformation rotation-xz --bound 0:1deg --jitter 0.0001"],
)
def test_exact_verdicts_stand_and_one_that_was_not_earned_falls(cli, scan, monkeypatch, question):
    model = "--model pointnet --points 6"
    cli(f"verify chair.npy {model} {question} --out run.db")
    [record] = cli(f"attack {model} --run run.db --json").records
    assert record["size"] > (record["certified_radius"] or 0) and not record["inside_certified_set"]

    def careless(self, search):
        return Verdict("proved", search.label, self.question.ranges, float(self.high.max()), None, None, 0)

    monkeypatch.setattr(Verifier, "_verdict", careless)
    cli(f"verify chair.npy {model} {question.replace('0.0001', '0.2')} --budget 1 --out careless.db")
    assert cli(f"attack {model} --run careless.db").code == 4


@pytest.mark.parametrize("noise", ["twisting --sigma 0.1", "rotation-xyz+jitter --sigma 0.02+0.01 --whole-scan"])
def test_normals_and_colours_follow_an_attack_its_file_and_its_audit(cli, noise):
    generator = np.random.default_rng(0)
    rows = np.hstack([generator.normal(size=(40, 3)), np.tile([0, 0.6, 0.8], (40, 1)), generator.random((40, 3))])
    save_cloud(rows, Path("scan.ply"), [], ("normals", "colours"))
    Path("leaning.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, clouds):\n"
        "        lean = (clouds if clouds.shape[2] == 9 else clouds.mT)[..., 4].mean(1) - 0.4\n"
        "        return torch.stack([lean, -lean], 1)\n"
    )
    model = "--model leaning:Net --features normals,colours --points 40"
    assert cli(f"certify scan.ply {model} --deformation {noise} --samples 100 --out run.db").code == 0
    record = cli(f"attack {model} --run run.db --samples 100 --json --save found").records[0]
    [saved] = Path("found").glob("*+*" if record["whole_scan"] else "*")
    changed = wc.load_scan(saved, features="normals,colours").points
    assert record["attacked_class"] == 1 and changed[:, 4].mean() < 0.4
    np.testing.assert_allclose(np.sort(changed[:, 6:], 0), np.sort(rows[:, 6:], 0), atol=1e-6)
    assert cli(f"audit run.db {model}").code == cli("report run.db --page-only").code == 0


@pytest.mark.parametrize("count", [500, 50_000])
def test_the_search_draws_from_an_edited_scan_as_the_classifier_would(count):
    """Points lie on a line, so the share of a draw in each stretch of it is known."""
    points = torch.zeros(count, 3, dtype=torch.float64)
    points[:, 0] = torch.rand(count)
    space, choices = Edits(points, "moved"), np.random.default_rng(0).random((100, 200))
    direction = torch.tensor([0, 2.0, 0, -9, 0, 0], dtype=torch.float64)
    [drawn] = space.clouds(direction[None], torch.tensor([0.3 * count]), choices)
    edited = space.edit(direction, 0.3 * count)(points)
    for rows in (drawn.flatten(0, 2), edited):
        added = rows[:, 1] > 0
        assert float(added.double().mean()) == pytest.approx(0.3, abs=0.01)
        assert rows[~added, 0].quantile(torch.tensor([0, 0.5, 1.0]).double()).tolist() == pytest.approx(
            [0.3, 0.65, 1], abs=0.06
        )
