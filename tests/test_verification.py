import itertools
import math
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import warpcert as wc
from benchmarks.baseline import Baseline
from tests.helpers import Rule, randomised
from warpcert.deformations import DEFORMATIONS
from warpcert.models.folded import FoldedPointNet
from warpcert.models.pointnet import PointNet
from warpcert.ops.fallback import reference_only
from warpcert.verification import Question, Verifier
from warpcert.verification.boxes import Boxes
from warpcert.verification.derivatives import derivative_bounds
from warpcert.verification.margins import Margins, Objects
from warpcert.verification.propagation import Bounder

SWELL = wc.define_deformation("swell", lambda x, y, z, s: (x * torch.exp(s * z / 2), y - s.sin(), -z))
SMALL = [deformation for deformation in DEFORMATIONS.values() if deformation.size(9) <= 4]
SMALL += [
    SWELL,
    *map(wc.deformation_for, ["twisting+tapering+rotation-z", "rotation-x+twisting", "translation+twisting"]),
]
each_deformation = pytest.mark.parametrize("deformation", SMALL, ids=lambda deformation: deformation.name)


def random_box(deformation, generator, width):
    low = generator.uniform(-2, 2, len(deformation.parameters)) * generator.choice([0.02, 1])
    high = low + width * generator.uniform(0.2, 1, len(low))
    shares = np.concatenate([generator.random((300, len(low))), list(itertools.product((0, 0.5, 1), repeat=len(low)))])
    return low, high, torch.from_numpy(low + shares * (high - low)), shares


@each_deformation
@settings(max_examples=8)
@given(st.integers(0, 10**6), st.sampled_from([0.01, 1.0]))
def test_derivative_bounds_enclose_autograd(deformation, seed, width):
    generator = np.random.default_rng(seed)
    points, (low, high, samples, _) = (
        torch.from_numpy(generator.normal(size=(5, 3))),
        random_box(deformation, generator, width),
    )
    first, second, _ = derivative_bounds(deformation, points[None], torch.from_numpy(np.maximum(-low, high))[None])
    for k, axis in enumerate(torch.eye(len(low), dtype=torch.float64)):

        def slope(parameters, axis=axis):
            return torch.func.jvp(
                lambda values: deformation(points, values), (parameters,), (axis.expand_as(parameters),)
            )[1]

        velocity, acceleration = torch.func.jvp(slope, (samples,), (axis.expand_as(samples),))
        assert (velocity.abs() <= first[..., k]).all() and (acceleration.abs() <= second[..., k]).all()


@each_deformation
@settings(max_examples=20)
@given(
    st.integers(0, 10**6),
    st.sampled_from([0, 1e-4, 0.02, 0.2, 2.0]),
    st.booleans(),
    st.sampled_from(["max", "mean"]),
    st.sampled_from("zy"),
)
def test_bounds_enclose_dense_samples_on_random_networks(deformation, seed, width, exact, pooling, up):
    generator = np.random.default_rng(seed)
    network = randomised(
        PointNet(4, generator.integers(4, 24, generator.integers(1, 6)).tolist(), [16, 8][: seed % 3], pooling), seed
    )
    network.card = replace(network.card, up=up)
    cloud, (low, high, samples, _) = (
        torch.from_numpy(generator.normal(0, 0.5, (9, 3))),
        random_box(deformation, generator, width),
    )
    margins, zero = Margins(FoldedPointNet.of(network), deformation, torch.device("cpu"), None), np.zeros(1, np.int64)
    box = Boxes(low[None], high[None], np.array([[False, True, True, True]]), np.array([exact]))
    over = partial(margins.over, Objects(cloud[None], torch.from_numpy(zero)), zero, box)
    bounds, early = (torch.from_numpy(over(enough=enough).margins) for enough in (np.inf, -np.inf))
    with torch.no_grad():
        logits = Baseline(network).double()(deformation(cloud, samples))
    least = (logits[:, :1] - logits[:, 1:]).amin(0)
    assert (bounds[0, 1:] <= least).all() and (early[0, 1:] <= least).all()
    assert width or (least - bounds[0, 1:]).max() < (1e-7 if exact else 0.1)


@given(st.integers(0, 10**6), st.sampled_from([0, 0.01, 0.3, 3.0]), st.sampled_from([0, 0.2, 1.0]))
def test_leaving_out_the_points_that_cannot_win_changes_no_bound(seed, width, slope):
    generator = np.random.default_rng(seed)
    folded = FoldedPointNet.of(randomised(PointNet(4, generator.integers(4, 40, 1 + seed % 4).tolist(), [8]), seed))
    folded = replace(folded, shared=tuple(layer._replace(slope=slope) for layer in folded.shared))
    bounder = Bounder(folded, torch.float64, torch.device("cpu"))
    corners = generator.normal(size=(3, 1, 50, 3)) + width * generator.normal(size=(3, 2 ** (seed % 3), 50, 3))
    corners, radius = torch.from_numpy(corners), torch.from_numpy(width**2 * generator.random((3, 50, 3)))
    corners[2, 0, 7, 0] = torch.nan
    with reference_only():
        expected = bounder.features(corners, radius)
    with patch.object(bounder, "_everyone", side_effect=AssertionError):
        found = bounder.features(corners, radius)
    assert found.radius[2, 0].isnan().all()
    for own, other in zip(found, expected):
        torch.testing.assert_close(own[:2], other[:2], rtol=1e-11, atol=1e-12)
    if not width:  # All of the radius is then the allowance for rounding.
        torch.testing.assert_close(found.radius[:2], expected.radius[:2], rtol=0.1, atol=0)


@given(st.integers(0, 10**6), st.integers(1, 4))
def test_pieces_cover_their_box_without_a_gap(seed, count):
    generator = np.random.default_rng(seed)
    low = generator.normal(size=(3, count))
    boxes = Boxes(low, low + generator.random((3, count)), np.ones((3, 2), bool), np.zeros(3, bool))
    pieces, parents = boxes.split(10 ** generator.uniform(-1, 6, 3), generator.random((3, count)))
    for parent in range(3):
        own = pieces.rows(parents == parent)
        edges = [sorted({*own.low[:, k], *own.high[:, k]}) for k in range(count)]
        assert [edge[0] for edge in edges] == list(boxes.low[parent]) and [edge[-1] for edge in edges] == list(
            boxes.high[parent]
        )
        cells = set(itertools.product(*map(itertools.pairwise, edges)))
        assert len(cells) > 1 and cells == {tuple(zip(a, b)) for a, b in zip(own.low, own.high)}


def classes_at(network, deformation, cloud, parameters):
    with torch.no_grad():
        return network(wc.deformation_for(deformation)(cloud, parameters)).argmax(1)


def test_the_exact_radius_is_enclosed_and_agrees_with_a_dense_scan(pointnet, objects):
    chair = objects[0][0]
    verdict = wc.verify(pointnet, chair, "rotation-x")
    assert verdict.status == "refuted" and 0 < verdict.counterexample_bound - verdict.proved_bound <= 0.001
    angles = torch.linspace(-1, 1, 2001)[:, None] * verdict.proved_bound
    assert (classes_at(pointnet, "rotation-x", chair, angles) == verdict.prediction).all()
    assert (
        classes_at(pointnet, "rotation-x", chair, [verdict.counterexample])
        == verdict.counterexample_class
        != verdict.prediction
    )
    [angle] = verdict.counterexample
    statuses = [
        wc.verify(pointnet, chair, "rotation-x", sorted((0, end))).status for end in (1.01 * angle, -0.99 * angle)
    ]
    assert statuses == ["refuted", "proved"]


def spike(position, width):
    """A network that changes class only while the point's x is within width / 2 of `position`."""
    network = PointNet(2, [3], []).eval()
    shared, head = network.shared.layers[0], network.head.layers[0]
    with torch.no_grad():
        shared.norm.running_var.fill_(1 - shared.norm.eps)
        shared.linear.weight.copy_(torch.tensor([[1.0, 0, 0]] * 3))
        shared.linear.bias.copy_(width * torch.tensor([1, 0, -1]) - position)
        head.linear.weight.copy_(torch.tensor([[0, 0, 0], [1, -2, 1]]) / width)
        head.linear.bias.copy_(torch.tensor([0.5, 0]))
    return network


def test_a_counterexample_too_narrow_for_sampling_is_found():
    verdict = wc.verify(spike(0.3137, 1e-4), torch.zeros(1, 3), "translation", [(-1, 1), (0, 0), (0, 0)])
    assert verdict.status == "refuted" and verdict.counterexample[0] == pytest.approx(0.3137, abs=1e-4)


def test_a_spent_budget_gives_unknown_with_the_range_that_was_proved(pointnet, objects):
    full = wc.verify(pointnet, objects.clouds[2], "rotation-z", "170deg")
    short = wc.verify(pointnet, objects.clouds[2], "rotation-z", "170deg", budget=full.boxes * 2 // 3)
    assert (full.status, full.proved_bound) == ("proved", math.radians(170))
    assert (short.status, short.boxes, short.counterexample) == ("unknown", full.boxes * 2 // 3, None)
    assert 0 < short.proved_bound < full.proved_bound and short.proved_ranges == [
        (-short.proved_bound, short.proved_bound)
    ]


def test_a_verdict_does_not_depend_on_the_other_objects(pointnet, objects):
    verifier = Verifier(pointnet, Question.of("twisting+rotation-z", "-1deg:3deg,2deg"))
    assert list(verifier.run(objects.points)) == [next(verifier.run([points])) for points in objects.points]


@pytest.mark.parametrize(
    ("model", "deformation", "bound", "message"),
    [
        ("dgcnn", "rotation-x", 0.1, "use certify"),
        ("robust-rotation-xyz", "rotation-x", 0.1, "use certify"),
        (Rule(lambda clouds: clouds[:, 0, 0] > 0), "rotation-x", 0.1, "use certify"),
        ("pointnet", "affine", 0.1, "at most 4 parameters"),
        ("pointnet", "gaussian-noise", 0.1, "at most 4 parameters"),
        ("pointnet", "rotation-x", -0.1, "not a range"),
        ("pointnet", "rotation-xyz", "0.1,0.2", "one for each of alpha"),
        ("pointnet", wc.define_deformation("root", lambda x, y, z, s: (x, y, z * s.sqrt())), 0.1, "cannot bound"),
    ],
)
def test_what_cannot_be_verified_is_refused(model, deformation, bound, message, objects):
    with pytest.raises(wc.WarpcertError, match=message):
        wc.verify(wc.load_model(model) if isinstance(model, str) else model, objects.clouds[0], deformation, bound)


def test_the_callers_low_precision_settings_change_no_verdict_and_are_restored(pointnet, objects):
    expected = wc.verify(pointnet, objects.clouds[0], "rotation-y", "5deg")
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert wc.verify(pointnet, objects.clouds[0], "rotation-y", "5deg") == expected
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
