from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import baseline
from tests.helpers import randomised
from warpcert import ops
from warpcert.errors import WarpcertError
from warpcert.models import ARCHITECTURES
from warpcert.models.curvenet import Walk
from warpcert.ops import fallback
from warpcert.ops.fused import fuse
from warpcert.ops.pooling import max_of_products

each_mode = pytest.mark.parametrize("mode", [nullcontext, ops.reference_only], ids=["kernels", "references"])


@pytest.fixture(autouse=True)
def _no_kernel_fails():
    """Its reference would answer for it, and hide the failure."""
    yield
    assert not fallback._failed_libraries


def grid_points(size, seed, channels=3):
    """Small whole numbers: distances are exact, and ties are everywhere."""
    return torch.randint(-6, 7, (2, size, channels), generator=torch.Generator().manual_seed(seed)).float()


@each_mode
@given(st.integers(1, 700), st.integers(1, 50), st.integers(0, 99), st.sampled_from([3, 20]))
def test_neighbours_match_brute_force_with_ties_to_the_lower_index(mode, size, count, seed, channels):
    points, count = grid_points(size, seed, channels), min(count, size)
    distances = (points[:, :, None] - points[:, None]).square().sum(-1)
    with mode():
        assert torch.equal(ops.nearest_neighbours(points, count), distances.argsort(stable=True)[..., :count])


@each_mode
@pytest.mark.parametrize("size", [100, 256, 1024, 1200])
def test_neighbours_match_brute_force_where_ties_are_rare_and_near_ties_are_not(mode, size):
    # These squared distances are still exact in float32, and use nearly all of its bits.
    points = torch.randint(-500, 500, (2, size, 3))
    points[0, 1:30] = points[0, 0] + torch.tensor([1500, 0, 0]) + torch.randint(-3, 4, (29, 3))
    points[1, 1:, 0] = 1500
    points[1, 0] = torch.tensor([-1000, 0, 0])
    distances = (points[:, :, None] - points[:, None]).square().sum(-1)
    with mode():
        assert torch.equal(ops.nearest_neighbours(points.float(), 20), distances.argsort(stable=True)[..., :20])


@each_mode
@given(st.integers(1, 700), st.integers(1, 50), st.integers(0, 99), st.sampled_from([0.5, 3.0, 30.0]))
def test_sampling_and_balls_match_brute_force(mode, size, count, seed, radius):
    points = grid_points(size, seed)
    with mode():
        chosen = ops.farthest_points(points, count)
        assert torch.equal(chosen, baseline.farthest_points(points, count))
        query = (points, ops.gather(points, chosen), radius, min(count, size))
        assert torch.equal(ops.ball_query(*query), baseline.ball_query(*query))


@each_mode
def test_a_ball_larger_than_its_cloud_is_padded_and_an_empty_one_gets_the_last_point(mode):
    points, centres = torch.eye(3)[None], torch.tensor([[[0.0, 1, 1], [9, 9, 9]]])
    with mode():
        assert ops.ball_query(points, centres, 1.0, 5).tolist() == [[[1, 2, 1, 1, 1], [2, 2, 2, 2, 2]]]


@each_mode
def test_clouds_that_are_not_finite_still_get_valid_indices(mode):
    points = torch.randn(3, 128, 3)
    points[0], points[1, 5], points[2] = torch.nan, torch.inf, 1e30
    with mode():
        for index in (
            ops.farthest_points(points, 9),
            ops.nearest_neighbours(points, 9),
            ops.ball_query(points, points, 1.0, 9),
        ):
            assert index.min() >= 0 and index.max() < 128


@each_mode
@pytest.mark.parametrize("scale", [1e-15, 1.0, 1e15])
def test_eigenvectors_are_the_axes_that_a_matrix_was_built_from(mode, scale):
    axes = torch.linalg.qr(torch.randn(500, 3, 3, dtype=torch.float64)).Q
    axes[0] = torch.eye(3)[[2, 0, 1]]
    axes = axes * axes.sum(1, keepdim=True).sign()
    eigenvalues = (torch.rand(500, 1, 3, dtype=torch.float64) + 0.05).cumsum(2)
    eigenvalues[::2, :, 0] = 0  # Flat clouds.
    with mode():
        found = ops.eigenvectors((scale * axes * eigenvalues @ axes.mT).float())
    torch.testing.assert_close(found, axes.float(), atol=2e-5, rtol=0)


@each_mode
def test_eigenvectors_stay_orthonormal_where_eigenvalues_are_equal(mode):
    matrices = torch.stack([torch.zeros(3, 3), torch.eye(3), torch.ones(3, 3), torch.eye(3) + 1e-25])
    with mode():
        vectors = ops.eigenvectors(matrices)
    torch.testing.assert_close(vectors.mT @ vectors, torch.eye(3).expand(4, 3, 3))
    eigenvalues = torch.tensor([[0.0, 0, 0], [1, 1, 1], [0, 0, 3], [1, 1, 1]])
    torch.testing.assert_close(vectors.mT @ matrices @ vectors, eigenvalues.diag_embed())


def test_eigh_never_gets_more_matrices_than_cusolver_takes(monkeypatch):
    sizes, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrices: sizes.append(len(matrices)) or eigh(matrices))
    found = ops.eigenvectors(torch.tensor([1.0, 2, 3]).diag().expand(40_000, 3, 3))
    assert torch.equal(found, torch.eye(3).expand(40_000, 3, 3)) and max(sizes) < 30_000


@pytest.mark.parametrize("curves", [7, 40])
def test_the_walks_kernel_visits_the_points_that_its_steps_do(curves):
    walk, features = randomised(Walk(12, curves, 5)), torch.randn(3, 90, 12)
    neighbours = ops.nearest_neighbours(features, 9)[..., 1:]
    with torch.no_grad():
        found = walk(features, neighbours)
        with ops.reference_only():
            assert torch.equal(found, walk(features, neighbours))


def test_sparse_gradients_equal_dense_ones():
    rows, weight = torch.randn(3, 4, 9, 20, requires_grad=True), torch.randn(33, 20, requires_grad=True)
    upstream = torch.randn(3, 4, 33)
    sparse, dense = max_of_products(rows, weight), (rows @ weight.T).amax(-2)
    torch.testing.assert_close(sparse, dense)
    torch.testing.assert_close(*(torch.autograd.grad(result, (rows, weight), upstream) for result in (sparse, dense)))


def assert_every_form_agrees(layer, textbook, *inputs):
    with torch.no_grad():
        expected = textbook.eval()(*inputs)
        for mode in (nullcontext, ops.reference_only):
            with mode():
                torch.testing.assert_close(layer.eval()(*inputs), expected, atol=2e-5, rtol=1e-5)
                torch.testing.assert_close(fuse(layer, torch.float32)(*inputs), expected, atol=2e-5, rtol=1e-5)
                torch.testing.assert_close(fuse(layer, torch.bfloat16)(*inputs), expected, atol=0.1, rtol=0.03)


@pytest.mark.parametrize("norm", ["before", "after", "none"])
@pytest.mark.parametrize("widths", [[11, 24], [8, 24, 16, 40]])
@pytest.mark.parametrize("slope", [0.0, 0.2])
def test_every_form_of_a_layer_agrees(norm, widths, slope):
    mlp = randomised(ops.MLP(widths, norm=norm, slope=slope))
    for pooling in (None, "max", "mean", "both"):
        assert_every_form_agrees(mlp, baseline.Convolutions(mlp), torch.randn(3, 2, widths[0]), pooling)
    points, features = torch.randn(3, 50, 3), torch.randn(3, 50, 5)
    index = ops.ball_query(points, points, 1.0, 12)
    for pooling in ("max", "mean", "both"):
        edges = ops.EdgeMLP(mlp, pooling)
        for residual in (None, torch.randn(3, 50, 24)):
            assert_every_form_agrees(edges, baseline.EdgeConvolutions(edges), points, points, index, features, residual)


def test_every_form_agrees_on_inputs_of_many_tiles():
    points, mlp = torch.randn(7, 700, 3), randomised(ops.MLP([3, 32, 128, 600], slope=0.2))
    for pooling in ("max", "both"):
        assert_every_form_agrees(mlp, baseline.Convolutions(mlp), points, pooling)
    index = ops.nearest_neighbours(points, 8)
    for widths, pooling, residual in [([6, 32], "max", None), ([6, 32, 32], "mean", torch.randn(7, 700, 32))]:
        edges = randomised(ops.EdgeMLP(ops.MLP(widths), pooling))
        assert_every_form_agrees(edges, baseline.EdgeConvolutions(edges), points, points, index, None, residual)


def test_in_training_the_reference_takes_its_statistics_from_the_whole_batch():
    points, mlp = torch.randn(7, 700, 3), ops.MLP([3, 128, 600])
    with ops.reference_only():
        found = mlp(points, "mean")
    torch.testing.assert_close(found, baseline.Convolutions(mlp)(points, "mean"), atol=1e-4, rtol=1e-4)


def test_an_unknown_pooling_is_refused_when_it_is_run():
    points, network = torch.randn(2, 9, 3), ARCHITECTURES["pointnet"](3, [8, 8], [8], pooling="avg").eval()
    edges, index = ops.EdgeMLP(ops.MLP([3, 8]), "avg").eval(), ops.nearest_neighbours(points, 3)
    for module, inputs in [(network, [points]), (edges, [points, points, index])]:
        for form in (module, fuse(module, torch.float32)):
            with pytest.raises(WarpcertError, match="unknown pooling 'avg'"):
                form(*inputs)


@each_mode
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_network_matches_its_textbook_form_alone_or_in_a_batch_and_has_gradients(mode, name):
    network = randomised(ARCHITECTURES[name].for_training(7, 64))
    clouds = torch.randn(3, 80, 3) * torch.tensor([0.2, 0.3, 0.4])
    with torch.no_grad(), mode():
        expected = baseline.Baseline(network)(clouds)
        for form in (network, fuse(network, torch.float32)):
            torch.testing.assert_close(form(clouds), expected, atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(form(clouds[1:2]), expected[1:2], atol=1e-4, rtol=1e-4)
    with mode():
        network.train()(clouds).square().sum().backward()
    for parameter in network.parameters():
        assert parameter.grad.isfinite().all() and (parameter.ndim == 1 or parameter.grad.any())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_network_exports_with_a_dynamic_batch(name):
    network = randomised(ARCHITECTURES[name].for_training(7, 64))
    clouds = torch.randn(5, 64, 3) * torch.tensor([0.2, 0.3, 0.4])
    program = torch.export.export(network, (clouds[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert len(program.graph.nodes) < 4000
    with torch.no_grad():
        expected = baseline.Baseline(network)(clouds)
        torch.testing.assert_close(program.module()(clouds), expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(program.module()(clouds[4:]), expected[4:], atol=1e-4, rtol=1e-4)
