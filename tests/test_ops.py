import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import baseline
from tests.helpers import randomised
from warpcert import ops
from warpcert.models import ARCHITECTURES
from warpcert.ops.fused import fuse
from warpcert.ops.pooling import max_of_products


def grid_points(size, seed, channels=3):
    """Small whole numbers: distances are exact, and ties are everywhere."""
    return torch.randint(-6, 7, (2, size, channels), generator=torch.Generator().manual_seed(seed)).float()


@given(st.integers(1, 700), st.integers(1, 50), st.integers(0, 99), st.sampled_from([3, 20]))
def test_neighbours_match_brute_force_with_ties_to_the_lower_index(size, count, seed, channels):
    points, count = grid_points(size, seed, channels), min(count, size)
    distances = (points[:, :, None] - points[:, None]).square().sum(-1)
    assert torch.equal(ops.nearest_neighbours(points, count), distances.argsort(stable=True)[..., :count])


@given(st.integers(1, 700), st.integers(1, 50), st.integers(0, 99), st.sampled_from([0.5, 3.0, 30.0]))
def test_sampling_and_balls_match_brute_force(size, count, seed, radius):
    points = grid_points(size, seed)
    chosen = ops.farthest_points(points, count)
    assert torch.equal(chosen, baseline.farthest_points(points, count))
    query = (points, ops.gather(points, chosen), radius, min(count, size))
    assert torch.equal(ops.ball_query(*query), baseline.ball_query(*query))


def test_clouds_that_are_not_finite_still_get_valid_indices():
    points = torch.randn(3, 100, 3)
    points[0], points[1, 5], points[2] = torch.nan, torch.inf, 1e30
    for index in (
        ops.farthest_points(points, 9),
        ops.nearest_neighbours(points, 9),
        ops.ball_query(points, points, 1.0, 9),
    ):
        assert index.min() >= 0 and index.max() < 100


def test_sparse_gradients_equal_dense_ones():
    rows, weight = torch.randn(3, 4, 9, 20, requires_grad=True), torch.randn(33, 20, requires_grad=True)
    upstream = torch.randn(3, 4, 33)
    sparse, dense = max_of_products(rows, weight), (rows @ weight.T).amax(-2)
    torch.testing.assert_close(sparse, dense)
    torch.testing.assert_close(*(torch.autograd.grad(result, (rows, weight), upstream) for result in (sparse, dense)))


@pytest.mark.parametrize("norm", ["before", "after", "none"])
@pytest.mark.parametrize("widths", [[11, 24], [8, 24, 16, 40]])
@pytest.mark.parametrize("slope", [0.0, 0.2])
def test_every_form_of_a_layer_agrees(norm, widths, slope):
    points, features = torch.randn(3, 50, 3), torch.randn(3, 50, 5)
    mlp = randomised(ops.MLP(widths, norm=norm, slope=slope))
    poolings = [None, "max"] + ["mean", "both"] * (norm != "after")
    cases = [(mlp, baseline.Convolutions(mlp), (torch.randn(3, 2, widths[0]), pooling)) for pooling in poolings]
    edges = ops.EdgeMLP(mlp)
    cases.append(
        (edges, baseline.EdgeConvolutions(edges), (points, points, ops.ball_query(points, points, 1.0, 12), features))
    )
    with torch.no_grad():
        for layer, textbook, inputs in cases:
            expected = textbook.eval()(*inputs)
            torch.testing.assert_close(layer(*inputs), expected, atol=1e-5, rtol=1e-5)
            torch.testing.assert_close(fuse(layer, torch.float32)(*inputs), expected, atol=1e-5, rtol=1e-5)
            torch.testing.assert_close(fuse(layer, torch.bfloat16)(*inputs), expected, atol=0.1, rtol=0.03)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_network_matches_its_textbook_form_alone_or_in_a_batch_and_has_gradients(name):
    network, clouds = (
        randomised(ARCHITECTURES[name].for_training(7, 64)),
        torch.randn(3, 80, 3) * torch.tensor([0.2, 0.3, 0.4]),
    )
    with torch.no_grad():
        expected = baseline.Baseline(network)(clouds)
        for form in (network, fuse(network, torch.float32)):
            torch.testing.assert_close(form(clouds), expected, atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(form(clouds[1:2]), expected[1:2], atol=1e-4, rtol=1e-4)
    network.train()(clouds).square().sum().backward()
    assert all(
        p.grad is not None and p.grad.isfinite().all() and (p.ndim == 1 or p.grad.any()) for p in network.parameters()
    )
