import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from scipy.spatial.transform import Rotation

import warpcert as wc
from warpcert.deformations import DEFORMATIONS
from warpcert.smoothing.choice import sigma_for_radius
from warpcert.smoothing.confidence import Bounds, bounds_from_votes, class_wins, exceeds, lower_bound
from warpcert.smoothing.draws import fresh_keys, point_noise, splitmix64
from warpcert.smoothing.regions import Extent
from warpcert.units import numbers

HEIGHTS = np.linspace(-0.9, 0.9, 64)
EXTENT = Extent.of(np.stack([HEIGHTS] * 3, 1))
TOPS = [Bounds.from_top(top) for top in (0.6, 0.9, 0.99)]
NAMES = [*DEFORMATIONS, "twisting+tapering+rotation-z"]


def test_pinned_confidence_bounds():
    assert [lower_bound(votes, 1000, 0.001) for votes in (1000, 990, 900)] == pytest.approx(
        [0.99311605, 0.97603619, 0.86746402], abs=1e-8
    )
    paper = wc.smoothing_for("twisting", 1.0, "paper")
    assert [paper.radius(paper.bounds(votes, 0, 1000, 0.001), EXTENT) > 0 for votes in (550, 549)] == [True, False]


@pytest.mark.parametrize(
    ("name", "sigma", "protocol", "expected"),
    [
        ("rotation-xyz", 0.3, "default", [0.15204, 0.77375, 1.42581]),
        ("tapering", 0.3, "default", [0.07566, 0.34653, 0.52591]),
        ("affine", 0.15, "default", [0.02924, 0.14187, 0.25146]),
        ("twisting", 0.5, "paper", [0.12667, 0.64078, 1.16317]),
        ("rotation-xz", 0.5, "paper", [0.1, 0.4, 0.49]),
        ("rotation-z", 2.5, "paper", [0.5, 2.0, 2.45]),
        ("rotation-z", 2.5, "default", [0.5, math.pi, math.pi]),
    ],
)
def test_pinned_radii(name, sigma, protocol, expected):
    smoothing = wc.smoothing_for(name, sigma, protocol)
    assert [smoothing.radius(bounds, EXTENT) for bounds in TOPS] == pytest.approx(expected, abs=6e-6)


def test_each_affine_bound_is_pinned_and_the_quadrature_errs_low():
    affine = wc.smoothing_for("affine-nt", 0.15).region
    assert [affine.path_radius(bounds) for bounds in TOPS] == pytest.approx([0.02924, 0.13271, 0.20498], abs=6e-6)
    assert [affine.divergence_radius(bounds) for bounds in TOPS] == pytest.approx([0.02843, 0.14187, 0.25146], abs=6e-6)

    def slope(mass):
        linear = min(stats.norm.pdf(stats.norm.ppf(mass)), math.sqrt(mass * (1 - mass) / (1 + 6 * 0.15**2)))
        return linear / 0.15 + math.sqrt(6 * (mass * (1 - mass) - linear**2))

    exact = 1 - math.exp(-integrate.quad(lambda mass: 1 / slope(mass), 0.03, 0.8)[0] / 2)
    assert exact - 1e-6 < affine.path_radius(Bounds(0.8, 0.03)) <= exact


@given(st.floats(0.01, 0.95), st.floats(0.05, 2))
def test_the_taper_bound_is_at_least_the_sum_over_all_points(slope, sigma):
    tips, orders = np.abs(slope * HEIGHTS), np.arange(1, 25)
    exact = ((slope**orders / (sigma * 0.8 ** (orders - 1))) ** 2).sum() + (
        (tips**25 / (25 * (1 - tips) * 0.001)) ** 2
    ).sum()
    assert (
        math.sqrt(exact) * (1 - 1e-12)
        <= wc.smoothing_for("tapering", sigma).region.shift(slope, EXTENT)
        < 1.05 * math.sqrt(exact)
    )


@given(st.sampled_from(NAMES), st.integers(0, 5), st.floats(0.001, 0.999), st.floats(0.001, 0.999), st.integers(0, 99))
def test_radii_grow_with_the_bounds_and_their_balls_are_covered(name, level, top, rival, seed):
    smoothing, bounds = wc.smoothing_for(name, wc.sigma_grid(name)[level]), Bounds(top, min(rival, 1 - top))
    radius = smoothing.radius(bounds, EXTENT)
    assert (radius > 0) == (bounds.top > bounds.rival) or math.isclose(*bounds)
    assert smoothing.radius(Bounds(top * 0.99, bounds.rival), EXTENT) <= radius
    direction = np.random.default_rng(seed).normal(size=smoothing.deformation.size(64))
    inside = 0.999 * radius * direction / np.linalg.norm(direction, 1 if smoothing.norm == "angle" else 2)
    assert smoothing.covers(inside, bounds, EXTENT) == (radius > 0)


def test_covers_is_exact_at_the_edge_of_each_certified_set():
    bounds, budget = Bounds.from_top(0.9), stats.norm.ppf(0.9)
    rotation = wc.smoothing_for("rotation-xyz", 0.3)
    for angle, covered in ((0.7737, True), (0.7738, False)):
        assert (
            rotation.covers(Rotation.from_rotvec(angle * np.array([0.6, 0, 0.8])).as_euler("xyz"), bounds, EXTENT)
            == covered
        )
    assert wc.smoothing_for("rotation-xyz", 2).covers([math.pi, 0, 0], bounds, EXTENT)
    assert wc.smoothing_for("rotation-z", 1).covers([2 * math.pi - 0.7], bounds, EXTENT)
    assert not wc.smoothing_for("twisting", 1).covers([2 * math.pi - 0.7], bounds, EXTENT)
    both = wc.smoothing_for("twisting+rotation-z", [0.5, 0.2])
    assert [both.covers([0.5 * 0.6 * budget, 0.2 * share * budget], bounds, EXTENT) for share in (0.799, 0.801)] == [
        True,
        False,
    ]
    three = wc.smoothing_for("twisting+tapering+rotation-z", "0.5+0.3+0.2")
    assert [three.covers([0, 0.4, b, 0], bounds, EXTENT) for b in (0.266, 0.267)] == [True, False]
    assert [three.covers([0, c, 0], bounds, EXTENT) for c in (-0.346, -0.347)] == [True, False]
    with pytest.raises(wc.WarpcertError, match="takes 4 parameters"):
        three.covers([0.1], bounds, EXTENT)
    with pytest.raises(wc.WarpcertError, match="not a finite number"):
        rotation.covers([math.nan, 0, 0], bounds, EXTENT)


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.3, 0.3, 0.2, 0.2], [0.1] * 10, [0.6, 0.1, 0.1, 0.1, 0.1]])
def test_two_class_bounds_fail_at_most_at_rate_alpha(shares):
    counts = np.random.default_rng(0).multinomial(200, shares, 10_000)
    bounds = [bounds_from_votes(row[0], row[1:].max(), 200, 0.05, "default") for row in counts]
    assert 0.01 < np.mean([top > shares[0] or rival < max(shares[1:]) for top, rival in bounds]) <= 0.05


@pytest.mark.parametrize(("threshold", "alpha"), [(0.5, 0.05), (0.9, 0.05), (0.98, 0.001)])
def test_the_sequential_test_keeps_its_level_when_asked_after_every_draw(threshold, alpha):
    """Exactly, by carrying the distribution of the count forward. Clopper-Pearson after every draw does not."""

    def error_rate(rejects):
        alive = np.ones(1)
        for samples in range(1, 601):
            alive = np.convolve(alive, [1 - threshold, threshold])
            votes = samples
            while rejects(votes, samples):
                alive[votes], votes = 0, votes - 1
        return 1 - alive.sum()

    assert alpha / 20 < error_rate(lambda votes, samples: exceeds(threshold, votes, samples, alpha)) <= alpha
    assert error_rate(lambda votes, samples: lower_bound(votes, samples, alpha) > threshold) > alpha


@given(st.integers(1, 200), st.integers(0, 200))
def test_prediction_is_the_two_sided_binomial_test(lead, rival):
    assert class_wins(rival + lead, rival, 0.01) == (stats.binomtest(rival + lead, 2 * rival + lead).pvalue <= 0.01)


def test_point_noise_is_splitmix64_made_normal():
    # The generator's first outputs from state 0.
    assert [value % 2**64 for value in splitmix64(torch.tensor([1, 2, 3])).tolist()] == [
        0xE220A8397B1DCDAF,
        0x6E789E6AA1B965F4,
        0x06C45D188009454F,
    ]
    noise = point_noise(torch.from_numpy(fresh_keys(np.random.default_rng(0), 4000)), 50).numpy()
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(noise.T) - np.eye(50)).max() < 0.07
    assert abs(np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1]) < 0.01


@pytest.mark.parametrize(
    ("name", "protocol"),
    [
        ("twisting", "paper"),
        ("rotation-xz", "paper"),
        ("affine", "paper"),
        ("tapering", "default"),
        ("rotation-xyz", "default"),
    ],
)
def test_shared_draws_keep_each_sigmas_exact_distribution(name, protocol):
    levels = [wc.smoothing_for(name, sigma, protocol) for sigma in wc.sigma_grid(name, protocol)]
    generator = np.random.default_rng(1)
    values = levels[0].draw(generator, 20_000).values
    for old, new in zip(levels, levels[1:]):
        redrawn = new.law.move(generator, values, old.scales, new.scales)
        standard, dimensions = values / new.scales, len(new.scales)
        if new.name == "uniform":
            sizes, law, distance = (
                np.abs(standard).max(1),
                stats.powerlaw(dimensions),
                1 - (old.sigma / new.sigma) ** dimensions,
            )
        else:
            ratio, sizes, law = (new.sigma / old.sigma) ** 2, (standard**2).sum(1), stats.chi2(dimensions)
            crossing = dimensions * math.log(ratio) / (ratio - 1)
            distance = law.cdf(crossing * ratio) - law.cdf(crossing)
        assert stats.kstest(sizes, law.cdf).pvalue > 1e-4
        assert (
            stats.kstest(standard[:, -1], stats.uniform(-1, 2).cdf if new.name == "uniform" else "norm").pvalue > 1e-4
        )
        assert len(redrawn) / len(values) == pytest.approx(distance, abs=0.015)


@pytest.mark.parametrize(
    ("name", "radius"),
    [
        ("twisting", 3),
        ("rotation-z", math.pi),
        ("rotation-xyz", "180deg"),
        ("tapering", 0.7),
        ("affine", 0.2),
        ("twisting+tapering", "20deg+0.2"),
    ],
)
def test_a_derived_sigma_can_certify_its_radius(name, radius):
    family = wc.smoothing_for(name, wc.sigma_grid(name)[0])
    smoothing = family.with_sigma(sigma_for_radius(family, numbers(radius)))
    assert 0.85 < smoothing.region.needed_probability(numbers(radius), Extent(1, 1, 1)) <= 0.9


def test_angles_in_any_unit():
    assert numbers("15deg,0.25pi+1e+0,-pi,90°") == pytest.approx([math.pi / 12, math.pi / 4, 1, -math.pi, math.pi / 2])
