"""The joint bound for added points, deleted points and a deformation."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import warpcert as wc
from warpcert.data.scan import as_scan
from warpcert.deformations import DEFORMATIONS
from warpcert.smoothing.confidence import Bounds, boundary
from warpcert.smoothing.edits import Edited, Edits, most_edits
from warpcert.smoothing.regions import Ball, Extent
from warpcert.smoothing.source import Source


@pytest.mark.parametrize(("top", "most", "shift"), [(0.9, (46, 124, 39), 1.04706), (0.99, (53, 301, 52), 2.14550)])
def test_pinned_values(top, most, shift):
    bounds, extent = Bounds.from_top(top), Extent(128, 1.0, 128, 10_000)
    assert most_edits(bounds, extent) == most
    assert Edited(Ball(1.0), Edits(5, 20)).radius(bounds, extent) == pytest.approx(shift, abs=1e-5)


@pytest.mark.parametrize("name", [*DEFORMATIONS, "rotation-xyz+jitter", "twisting+tapering"])
@pytest.mark.parametrize("bounds", [Bounds.from_top(0.7), Bounds(0.9, 0.03)])
def test_no_edits_give_the_usual_radius_and_each_edit_costs(name, bounds):
    region = wc.smoothing_for(name, [0.2] * (name.count("+") + 1)).region
    edits = [Edits(0, 0), Edits(0, 3), Edits(2, 3), Edits(2, 9), Edits(900, 0)]
    radii = [Edited(region, own).radius(bounds, Extent(32, 0.9, 32, 1000)) for own in edits]
    assert radii[0] == pytest.approx(region.radius(bounds, Extent(32, 0.9, 32, 1000)), rel=3e-3)
    assert radii[0] > radii[1] > radii[2] > radii[3] > radii[4] == 0


# Each point has a distance from the origin of its own, so a classifier can tell which rows a draw took.
ROWS, TAKEN, TOP, DRAWS = 300, 6, 0.95, 40_000
DIRECTIONS = Rotation.random(2 * ROWS, random_state=0).apply([1, 0, 0])
POINTS = DIRECTIONS * (10 + 0.1 * np.arange(2 * ROWS))[:, None]
AXIS = np.array([0.48, 0.6, 0.64])


def share_kept(smoothing, edits, deform, statistic):
    """A's share after the attack, for the Neyman-Pearson classifier that gives A the share TOP before it."""

    def scores(scan, seed):
        source = Source([as_scan(scan).as_cloud(1, "none")], smoothing, torch.device("cpu"))
        clouds = source.noisy(np.zeros(DRAWS, int), smoothing.draw(np.random.default_rng(seed), DRAWS)).double().numpy()
        rows = np.rint(10 * np.linalg.norm(clouds, axis=2) - 100).astype(int)
        score = statistic(clouds, POINTS[rows]) + 1e-9 * np.random.default_rng(seed + 9).random(DRAWS)
        return np.where((rows >= ROWS).any(1), 1e9, np.where((rows < edits.deleted).any(1), -1e9, score))

    attacked = deform(POINTS[edits.deleted : ROWS + edits.added])
    return np.mean(scores(attacked, 2) <= np.quantile(scores(POINTS[:ROWS], 1), TOP))


def outwards(clouds, rows):
    return (np.linalg.norm(clouds, axis=2) - np.linalg.norm(rows, axis=2)).sum(1)


def pushed_out(points, distance):
    return points * (1 + distance / np.linalg.norm(points, axis=1, keepdims=True))


def turn_about_axis(clouds, rows):
    """Kabsch's fit."""
    left, _, right = np.linalg.svd(clouds.transpose(0, 2, 1) @ rows)
    left[:, :, 2] *= np.linalg.det(left @ right)[:, None]
    return Rotation.from_matrix(left @ right).as_rotvec() @ AXIS


def heading_ratio(clouds, rows, size):
    angle = np.angle(((clouds[..., 0] + 1j * clouds[..., 1]) * (rows[..., 0] - 1j * rows[..., 1])).sum(1))
    return 1.0 * (np.abs(angle - size) < 0.5) - (np.abs(angle) < 0.5)


#: σ; the parts' sizes at a scale; the attack at that scale; and the likelihood ratio, up to a rising function.
CASES = {
    "jitter": (
        0.005,
        lambda scale: [0.002 * scale],
        lambda points, scale: pushed_out(points, 0.002 * scale),
        lambda clouds, rows, scale: outwards(clouds, rows),
    ),
    "rotation-z": (
        0.5,
        lambda scale: [0.2 * scale],
        lambda points, scale: Rotation.from_euler("z", 0.2 * scale).apply(points),
        lambda clouds, rows, scale: heading_ratio(clouds, rows, 0.2 * scale),
    ),
    "rotation-xyz+jitter": (
        [0.03, 0.005],
        lambda scale: [0.05 * scale, 0.001 * scale],
        lambda points, scale: Rotation.from_rotvec(0.05 * scale * AXIS).apply(pushed_out(points, 0.001 * scale)),
        lambda clouds, rows, scale: (
            0.05 * turn_about_axis(clouds, rows) / 0.06**2 + 0.001 * outwards(clouds, rows) / 0.005**2
        ),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("edits", [Edits(4, 10), Edits(0, 15)])
def test_worst_case_classifiers_keep_the_joint_bound_and_break_a_wider_one(name, edits):
    sigma, sizes, deform, statistic = CASES[name]
    smoothing = wc.smoothing_for(name, sigma, whole_scan=True, points=TAKEN, normalize=False)
    bounds, extent = Bounds.from_top(TOP), Extent(TAKEN, 1.0, TAKEN, ROWS)
    edge = boundary(lambda scale: smoothing.covers(sizes(scale), bounds, extent, edits), 0.0, 9.0)
    inside, outside = (
        share_kept(smoothing, edits, lambda points: deform(points, at), lambda *draws: statistic(*draws, at))  # noqa: B023
        for at in (0.97 * edge, 1.1 * edge)
    )
    assert inside > 0.5 > outside


@pytest.mark.parametrize(("kind", "counts"), [("added", (1, 0)), ("deleted", (0, 1)), ("moved", (1, 1))])
def test_worst_case_classifiers_keep_the_most_edits_and_break_a_tenth_more(kind, counts):
    smoothing = wc.smoothing_for("jitter", 0.005, whole_scan=True, points=TAKEN, normalize=False)
    most = getattr(most_edits(Bounds.from_top(TOP), Extent(TAKEN, 1.0, TAKEN, ROWS)), kind)
    inside, outside = (
        share_kept(smoothing, Edits(*(count * own for own in counts)), lambda points: points, outwards)
        for count in (most, math.ceil(1.1 * most))
    )
    assert inside > 0.5 > outside
