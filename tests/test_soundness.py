"""Worst-case classifiers, run on the real sampler and the really deformed cloud.

Each classifier reads the noise back out of the cloud it is given, with formulas of its own, and thresholds the
likelihood ratio between the attacked noise and the clean one (Neyman-Pearson) so that class A has probability TOP.
"""

import math

import numpy as np
import pytest
import torch
from scipy import special
from scipy.spatial.transform import Rotation

import warpcert as wc
from warpcert.smoothing.confidence import Bounds
from warpcert.smoothing.regions import Extent

TOP, DRAWS = 0.9, 40_000
_generator = np.random.default_rng(0)
CLOUD = np.column_stack([_generator.uniform(0.2, 0.6, (12, 2)), np.linspace(-0.9, 0.9, 12)])
X, Y, Z = CLOUD.T
EXTENT = Extent.of(CLOUD)
#: Newer SciPy checks every matrix, slowly.
TRUSTED = {"assume_valid": True} if "assume_valid" in Rotation.from_matrix.__doc__ else {}


def noisy(smoothing, cloud, seed):
    return smoothing.apply(torch.as_tensor(cloud), smoothing.draw(np.random.default_rng(seed), DRAWS)).numpy()


def share_kept(smoothing, attack, statistic, top=TOP):
    """A's share under attack, for the classifier that answers A where the statistic is lowest."""

    def score(cloud, seed):  # The jitter breaks ties at random.
        return statistic(noisy(smoothing, cloud, seed)) + 1e-9 * np.random.default_rng(seed + 9).random(DRAWS)

    return np.mean(score(smoothing.deformation(CLOUD, attack), 2) <= np.quantile(score(CLOUD, 1), top))


def linear_maps(clouds):
    """(draws, 3, 4): the affine map from CLOUD to each."""
    return (np.linalg.pinv(np.column_stack([CLOUD, np.ones(12)])) @ clouds).transpose(0, 2, 1)


def planar_logs(clouds):
    return np.log((clouds[..., 0] + 1j * clouds[..., 1]) / (X + 1j * Y))


def radius_at(smoothing, top=TOP):
    return smoothing.radius(Bounds.from_top(top), EXTENT)


@pytest.mark.parametrize("name", ["translation", "shearing", "twisting", "gaussian-noise"])
def test_additive_gaussian_radii_hold_and_are_tight(name):
    smoothing = wc.smoothing_for(name, 0.3)
    direction = np.random.default_rng(3).normal(size=smoothing.deformation.size(12))
    direction /= np.linalg.norm(direction)
    readers = {
        "translation": lambda clouds: clouds[:, 0] - CLOUD[0],
        "shearing": lambda clouds: (clouds[:, 0, :2] - CLOUD[0, :2]) / Z[0],
        "twisting": lambda clouds: planar_logs(clouds)[:, :1].imag / Z[0],
        "gaussian-noise": lambda clouds: (clouds - CLOUD).reshape(DRAWS, -1),
    }
    inside, outside = (
        share_kept(
            smoothing, factor * radius_at(smoothing) * direction, lambda clouds: readers[name](clouds) @ direction
        )
        for factor in (0.97, 1.03)
    )
    assert inside > 0.5 > outside


@pytest.mark.parametrize("axis", "xyz")
@pytest.mark.parametrize(("sigma", "top"), [(0.5, 0.9), (2.5, 0.74), (2.5, 0.78)])
def test_one_axis_radii_hold_around_the_circle(axis, sigma, top):
    smoothing = wc.smoothing_for(f"rotation-{axis}", sigma)
    radius = radius_at(smoothing, top)

    def kept(attack):
        def likelihood_ratio(clouds):
            angles = Rotation.from_matrix(linear_maps(clouds)[..., :3], **TRUSTED).as_rotvec()[:, "xyz".index(axis)]
            return 1.0 * (np.cos(angles - attack) > math.cos(sigma)) - (np.cos(angles) > math.cos(sigma))

        return share_kept(smoothing, [attack], likelihood_ratio, top)

    assert kept(0.95 * radius) > 0.5
    assert kept(math.pi) > 0.5 if radius == math.pi else kept(1.05 * radius) < 0.5


def quaternion_likelihood_ratio(clouds, attack, sigma):
    """A rotation's density is the Gaussian's, integrated along the line through ±q."""
    rotations = Rotation.from_matrix(linear_maps(clouds)[..., :3], **TRUSTED)

    def log_density(centre):
        m = np.abs((rotations * centre.inv()).as_quat()[:, 3]) / sigma
        return m**2 / 2 + np.log(
            (m**3 + 3 * m) * special.erf(m / 2**0.5) + (m**2 + 2) * np.exp(-(m**2) / 2) * (2 / np.pi) ** 0.5
        )

    return log_density(attack) - log_density(Rotation.identity())


@pytest.mark.parametrize(("name", "axis"), [("rotation-xyz", [0.48, 0.6, 0.64]), ("rotation-xz", [1, 0, 0])])
@pytest.mark.parametrize("sigma", [0.1, 0.3, 1.2])
def test_any_axis_radii_hold(name, axis, sigma):
    smoothing = wc.smoothing_for(name, sigma)

    def kept(angle):
        attack = Rotation.from_rotvec(angle * np.array(axis))
        parameters = attack.as_euler("xyz") if name == "rotation-xyz" else [angle, 0]
        return share_kept(smoothing, parameters, lambda clouds: quaternion_likelihood_ratio(clouds, attack, sigma))

    assert kept(0.97 * radius_at(smoothing)) > 0.5
    assert sigma > 0.1 or kept(1.05 * radius_at(smoothing)) < 0.5


def profile_statistic(clouds, slope, sigma):
    orders = np.arange(1, 25)
    basis = sigma * 0.8 ** (orders - 1) * Z[:, None] ** orders / orders
    return planar_logs(clouds).real @ np.linalg.solve(basis @ basis.T + 1e-6 * np.eye(12), np.log1p(slope * Z))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("sigma", [0.1, 0.3, 2.0])
def test_taper_radii_hold(sign, sigma):
    smoothing = wc.smoothing_for("tapering", sigma)

    def kept(slope):
        return share_kept(smoothing, [0, slope], lambda clouds: profile_statistic(clouds, slope, sigma))

    assert kept(0.97 * sign * radius_at(smoothing)) > 0.5
    assert sigma > 0.1 or kept(1.05 * sign * radius_at(smoothing)) < 0.5


def test_the_set_certified_for_a_composition_holds_and_is_tight():
    smoothing = wc.smoothing_for("twisting+tapering+rotation-z", [0.3, 0.15, 0.2])
    direction = np.array([0.2, 0, 0.12, -0.15])
    edge = max(s for s in np.arange(0, 3, 0.002) if smoothing.covers(s * direction, Bounds.from_top(TOP), EXTENT))

    def kept(attack):
        def statistic(clouds):
            twist, turn = np.polyfit(Z, planar_logs(clouds).imag.T, 1)
            return twist * attack[0] / 0.3**2 + turn * attack[3] / 0.2**2 + profile_statistic(clouds, attack[2], 0.15)

        return share_kept(smoothing, attack, statistic)

    assert kept(0.97 * edge * direction) > 0.5 > kept(1.05 * edge * direction)


def affine_share_kept(smoothing, direction, size, top):
    attack = size * np.array(direction, float)[: len(smoothing.scales)]
    columns = 3 if len(attack) == 9 else 4
    moved = np.eye(columns)
    moved[:3, :3] += attack[:9].reshape(3, 3)
    moved[:3, 3:] += attack[9:].reshape(3, -1)

    def likelihood_ratio(clouds):
        maps, identity = linear_maps(clouds)[..., :columns], np.eye(3, columns)
        return ((maps - identity) ** 2).sum((1, 2)) - ((maps @ np.linalg.inv(moved) - identity) ** 2).sum((1, 2))

    return share_kept(smoothing, attack, likelihood_ratio, top)


SHRINK_X = [-1] + [0] * 11


@pytest.mark.parametrize("name", ["affine", "affine-nt"])
@pytest.mark.parametrize(("sigma", "top"), [(0.02, 0.9), (0.15, 0.6), (0.15, 0.99), (0.5, 0.9)])
def test_affine_radii_hold(name, sigma, top):
    smoothing, mixed = wc.smoothing_for(name, sigma), np.random.default_rng(5).normal(size=12)
    for direction in (SHRINK_X, np.r_[-np.eye(3).ravel(), 0, 0, 0] / 3**0.5, mixed / np.linalg.norm(mixed)):
        assert affine_share_kept(smoothing, direction, 0.98 * radius_at(smoothing, top), top) > 0.5


@pytest.mark.parametrize("name", ["affine", "affine-nt"])
def test_the_papers_affine_radius_fails(name):
    smoothing = wc.smoothing_for(name, 0.15, "paper")
    assert affine_share_kept(smoothing, SHRINK_X, 0.98 * radius_at(smoothing, 0.99), 0.99) < 0.48


def test_the_papers_xyz_radius_fails():
    smoothing = wc.smoothing_for("rotation-xyz", 0.3, "paper")

    def outside_the_noise(clouds):
        return 1.0 * (
            np.abs(Rotation.from_matrix(linear_maps(clouds)[..., :3], **TRUSTED).as_euler("xyz")).max(1) > 0.3
        )

    assert share_kept(smoothing, [0, 0, 0.98 * radius_at(smoothing, 0.99)], outside_the_noise, 0.99) < 0.48


@pytest.mark.parametrize(
    ("name", "off_the_surface"),
    [
        ("rotation-xz", lambda clouds: np.abs(linear_maps(clouds)[:, 2, 0])),
        ("tapering", lambda clouds: np.abs(np.polyfit(Z, (clouds[..., 0] / X).T, 2)[0])),
    ],
)
def test_the_papers_radius_fails_for_a_tiny_attack_that_leaves_the_noises_surface(name, off_the_surface):
    smoothing = wc.smoothing_for(name, 0.3, "paper")
    assert share_kept(smoothing, [0, 0.01 * radius_at(smoothing)], off_the_surface) < 0.01
