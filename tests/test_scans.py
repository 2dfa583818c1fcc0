"""Whole scans: what is free, what is refused, and what is said."""

import copy
import csv
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation

import warpcert as wc
from tests.helpers import Rule
from warpcert.data.shapes import everyday_meshes
from warpcert.models import ARCHITECTURES

TILT = "--model pointnet --points 64 --whole-scan --deformation rotation-xyz+jitter"
CHAIR = 8


def sampled(name, count):
    """In metres, about 1 m across, far from the origin."""
    mesh = everyday_meshes()[name]
    return trimesh.sample.sample_surface(mesh, count, seed=0)[0] / mesh.extents.max() + [5e5, 4e6, 90]


@pytest.fixture
def scans():
    for name, count in (("chair", 5000), ("cone", 3000), ("bottle", 4000)):
        Path("scans", name).mkdir(parents=True)
        np.savetxt(f"scans/{name}/{name}.xyz", sampled(name, count), fmt="%.4f")


def smoothed(model, name="rotation-xyz+jitter", sigma=(0.05, 0.005), **options):
    return wc.SmoothedClassifier(model, wc.smoothing_for(name, sigma, whole_scan=True, points=64, **options))


def test_a_draw_takes_rows_uniformly_and_with_replacement():
    scan, seen = np.arange(15.0).reshape(5, 3), []

    def record(clouds):
        seen.append(clouds[:, :, 2].flatten() if clouds.shape[1] == 64 else torch.zeros(0))
        return torch.zeros(len(clouds))

    classifier = smoothed(Rule(record), "rotation-z", 0.1, normalize=False)
    classifier.certify(scan)
    seen.clear()  # The first also ran the network's probes.
    classifier.certify(scan, seed=1)
    heights, counts = torch.cat(seen).unique(return_counts=True)
    assert heights.tolist() == [2, 5, 8, 11, 14] and (counts / counts.sum()).tolist() == pytest.approx([0.2] * 5, 0.03)


def test_position_and_scale_change_no_vote(pointnet):
    scan, classifier = sampled("table", 2000), smoothed(pointnet, "rotation-xyz", 0.3)
    votes = [classifier.certify(moved, 300).votes for moved in (scan, scan - scan.mean(0), 1024 * scan - 7e8)]
    assert len(votes[0]) > 1 and votes[0] == votes[1] == votes[2]


def test_nothing_is_fitted_to_the_scan_so_a_far_stray_point_spoils_only_its_own_draws(pointnet):
    scan, classifier = sampled("chair", 5000), smoothed(pointnet)
    certificate = classifier.certify(scan)
    assert certificate.prediction == CHAIR and certificate.covers(["1deg", 1e-4], added=3, deleted=5)
    assert not certificate.covers(["1deg", 1e-4], added=certificate.most_edits.added + 1)
    assert classifier.predict(np.vstack([[[0, 0, 0], [1e30, 0, 0], [np.nan, 0, 0]], scan[5:]])) == CHAIR


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_takes_a_scan_of_any_size(architecture):
    classifier = smoothed(ARCHITECTURES[architecture].for_training(3, 64).eval())
    for scan in (sampled("cone", 900), sampled("cone", 2), np.ones((1, 3))):
        assert classifier.certify(scan, 16, selection_samples=1).samples == 16


def test_scans_of_unlike_sizes_get_the_votes_that_each_gets_alone(pointnet):
    classifier, scans = smoothed(pointnet), [sampled("table", 700), sampled("cone", 90), sampled("table", 3000)]
    options = {"sigmas": "0.05+0.005", "whole_scan": True, "samples": 100}
    records = wc.sweep(
        wc.load_model("pointnet", points=64), list(map(wc.load_scan, scans)), "rotation-xyz+jitter", **options
    )
    alone = [classifier.certify(scan, 100, index=index).votes for index, scan in enumerate(scans)]
    assert [{int(label): count for label, count in record["votes"].items()} for record in records.records()] == alone


def test_twisting_keeps_a_frame_and_tapering_allows_every_point_at_the_top(pointnet):
    scan = wc.load_scan(sampled("chair", 3000))
    certificate = smoothed(pointnet, "tapering", 0.2).certify(scan)
    top = np.abs(scan.points.numpy()[:, 2] - scan.frame.centre[2]).max() / scan.frame.scale
    assert certificate.prediction == CHAIR and certificate.extent[:3] == (64, pytest.approx(top), 64)
    assert wc.load_scan(sampled("cone", 50), frame=certificate.frame).frame.centre == scan.frame.centre


@pytest.mark.parametrize(
    ("name", "sigma", "why"),
    [
        ("shearing+jitter", "0.1+0.01", "do not commute"),
        ("twisting+translation", "0.1+0.1", "do not commute"),
        ("rotation-x+rotation-y", "0.1+0.1", "do not commute"),
        ("scaling+jitter", "0.1+0.01", "do not commute"),
        ("gaussian-noise", 0.01, "use jitter"),
        ("jitter", "2mm", "--units"),
    ],
)
def test_what_has_no_proof_is_refused(name, sigma, why):
    with pytest.raises(wc.WarpcertError, match=why):
        wc.smoothing_for(name, sigma, whole_scan=True)


def test_edits_need_a_whole_scan_and_a_whole_scan_needs_all_its_points(pointnet):
    cloud = wc.load_cloud(sampled("chair", 500), 64)
    with pytest.raises(wc.WarpcertError, match="only for a whole scan"):
        wc.SmoothedClassifier(pointnet, wc.smoothing_for("rotation-z", 0.1)).certify(cloud, added=1)
    with pytest.raises(wc.WarpcertError, match="a sample, not a whole scan"):
        smoothed(pointnet).certify(cloud)
    with pytest.raises(wc.WarpcertError, match="no number of samples certifies anything with those edits"):
        smoothed(pointnet).certify(sampled("chair", 100), added=5)


def test_a_rotation_a_shift_and_point_noise_compose_in_an_ordinary_frame():
    """The classifier reads each noise back, and thresholds their likelihood ratio."""
    cloud = Rotation.random(16, random_state=0).apply([1, 0, 0])
    cloud, sizes, sigmas = np.vstack([cloud, -cloud]), np.array([0.05, 0.04, 1e-4]), [0.05, 0.06, 0.001]
    smoothing = wc.smoothing_for("rotation-z+translation+jitter", sigmas)

    def ratio(clouds):
        centre = clouds.mean(1)
        centred, flat = clouds - centre[:, None], torch.tensor(cloud[:, 0] - 1j * cloud[:, 1])
        angle = (torch.complex(centred[..., 0], centred[..., 1]) * flat).sum(1).angle()
        noises = torch.stack([angle, centre[:, 2], (centred.norm(dim=2) - 1).sum(1)], 1)
        return noises @ torch.tensor(sizes / np.square(sigmas))

    shift = math.hypot(*(sizes * [1, 1, 32**0.5] / sigmas))
    model = Rule(lambda clouds: ratio(clouds.double()) > shift**2 if clouds.shape[1] == 32 else clouds[:, 0, 0] > 0)
    classifier = wc.SmoothedClassifier(model, smoothing)
    certificate = classifier.certify(cloud, 20_000)
    assert certificate.covers(0.9 * sizes) and not certificate.covers(sizes)
    for scale, answer in ((0.9, 0), (1.1, 1)):
        angle, lift, push = scale * sizes
        assert (
            classifier.predict(Rotation.from_euler("z", angle).apply(cloud * (1 + push)) + [0, 0, lift], 20_000)
            == answer
        )


def test_the_smoothed_classifier_is_a_module(pointnet):
    classifier, scans = smoothed(pointnet), [sampled("chair", 900), sampled("cone", 300)]
    for same in (classifier.to("cpu"), copy.deepcopy(classifier), pickle.loads(pickle.dumps(classifier))):
        assert same(scans).tolist() == [CHAIR, 9] and same(scans[0]).item() == CHAIR
    classifier.load_state_dict({name: 0 * value for name, value in classifier.state_dict().items()})
    assert classifier(scans).tolist() == [0, 0]


def test_predict_stops_early_and_errs_no_more_than_alpha():
    def polls(threshold, alpha):
        classifier = wc.SmoothedClassifier(Rule(lambda c: c[:, 0, 0] > threshold), wc.smoothing_for("translation", 1))
        return list(classifier.poll_all(torch.zeros(600, 1, 3), 256, alpha))

    assert {(poll.prediction, sum(poll.votes.values())) for poll in polls(9, 0.001)} == {(0, 16)}
    at_a_tie = [poll.prediction for poll in polls(0, 0.1)]
    assert 0 < at_a_tie.count(1) < 0.05 * 600 and at_a_tie.count(None) > 0.9 * 600


def test_the_sentence_lists_what_is_covered_and_units_change_no_result(cli, scans):
    ask = "--radius 3deg+0.1mm --added 2 --deleted 5 --sigma 0.05+5mm"
    said = " ".join(cli(f"certify scans {TILT} --units m {ask} --out run.sqlite").out.split())
    for words in ("any order", "move it anywhere", "up to 2 points", "delete up to 5", "3°", "0.0001 m", ": scaling"):
        assert words in said
    np.save("chair.npy", 1000 * np.loadtxt("scans/chair/chair.xyz"))
    [metres] = cli(f"certify scans/chair/chair.xyz {TILT} --units m {ask} --json").records
    [millimetres] = cli(f"certify chair.npy {TILT} --units mm {ask} --json").records
    assert metres["certified"] and metres["votes"] == millimetres["votes"] and metres["scan_points"] == 5000
    predict = "predict chair.npy --model pointnet --points 64 --run run.sqlite --units mm"
    [answer] = cli(f"{predict} --json").records
    assert (answer["class_name"], answer["sigma"]) == ("chair", [0.05, 5.0]) and "chair" in cli(predict).out


def test_a_translation_that_costs_nothing_is_given_no_radius(cli, scans):
    for given in ("scans", "scans/chair/chair.xyz"):
        said = " ".join(cli(f"certify {given} --model pointnet --points 64 --whole-scan --samples 200").out.split())
        assert "move it anywhere and scale it by any factor" in said and "radius" not in said


def test_predict_shows_its_votes_and_suggests_more_samples(cli):
    np.save("blob.npy", np.random.default_rng(0).normal(size=(4, 3)))
    outcome = cli(f"predict blob.npy {TILT} --sigma 3+9 --samples 40 --alpha 1e-11")
    assert "abstains" in outcome.out and "of 40" in outcome.out and "--samples 400" in " ".join(outcome.out.split())


def test_a_study_reports_and_exports_the_edits(cli, scans):
    Path("study.toml").write_text(
        """
        [[models]]
        name = "plain"
        model = "pointnet"
        points = 64
        [[datasets]]
        name = "scans"
        path = "scans"
        units = "m"
        [[certify]]
        deformations = ["rotation-xyz+jitter"]
        sigmas = ["0.05+5mm"]
        whole_scan = true
        added = 1
        """
    )
    for command in ("study study.toml", "report study.sqlite", "export study.sqlite --out scans.csv"):
        assert (outcome := cli(command)).code == 0, outcome.err
    rows = list(csv.DictReader(Path("scans.csv").read_text().splitlines()))
    assert [row["scan_points"] for row in rows] == ["4000", "5000", "3000"] and int(rows[1]["most_added"]) > 20
    figures = " ".join(path.name for path in Path("report-figures").iterdir())
    assert "added" in figures and "deleted" in figures


def test_the_card_of_a_whole_scan_training_needs_no_flags(cli, scans):
    noise = "--whole-scan --units m --deformation rotation-z+jitter --sigma 0.2+1cm"
    np.savez("many.npz", data=[sampled(name, 400) for name in ("bottle", "chair", "cone")] * 32, label=[0, 1, 2] * 32)
    trained = cli(f"train many.npz {noise} --points 32 --epochs 3 --learning-rate 0.002 --out model.safetensors")
    assert trained.code == 0, trained.err
    records = cli("certify scans --model model.safetensors --samples 200 --json").records
    assert [(record["prediction"], record["whole_scan"], record["units"], record["sigma"]) for record in records] == [
        (label, True, "m", [0.2, 0.01]) for label in range(3)
    ]
