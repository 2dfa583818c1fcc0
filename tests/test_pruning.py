"""The pruned backend and the 16-bit integers under it, against the plain layers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import warpcert as wc
from tests.helpers import ROOT, randomised
from warpcert import ops
from warpcert.inference import Classifier, pruning
from warpcert.models import ARCHITECTURES
from warpcert.models.pointnet import PointNet, TNetPointNet
from warpcert.ops import cpu_int16, cpu_pruning, cpu_voxels, fallback
from warpcert.ops.fused import fuse
from warpcert.ops.pruned import REACHES, PrunedMLP, is_prunable


@pytest.fixture(autouse=True)
def _no_kernel_fails_unseen(monkeypatch):
    monkeypatch.setattr(fallback, "_failed_libraries", set())
    with torch.no_grad():
        yield
    assert not fallback._failed_libraries


def assert_near(found, expected, share=2e-3):
    assert ((found - expected).abs().amax(-1) <= share * expected.abs().amax(-1)).all()


def pruned(mlp, across=20, unit_objects=True):
    return PrunedMLP([mlp], across, torch.float32, unit_objects)


def never_dense(module):
    def refuse(*_):
        raise AssertionError("every product was computed")

    module._densely = refuse
    return module


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 3, 5), (33, 67, 64), (70, 128, 100), (5, 1024, 33)])
def test_integer_products_are_right_to_three_digits_at_any_size_and_scale(rows, inputs, outputs):
    weight, values = torch.randn(outputs, inputs), torch.randn(rows, inputs) * torch.logspace(-6, 6, rows)[:, None]
    # The largest sums that there can be: a row along a weight, and one with all its length in a single value.
    values[0], weight[-1], values[-1] = weight[0], torch.eye(inputs)[0], torch.eye(inputs)[0]
    layer = cpu_int16.Packed.of(weight.numpy(), np.zeros(outputs), 0.2)
    found = cpu_int16.linear(layer, values.numpy())
    assert_near(torch.from_numpy(found), torch.nn.functional.leaky_relu(values @ weight.T, 0.2))
    assert np.array_equal(cpu_int16.linear(layer, values[-1:].numpy()), found[-1:])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_network_runs_in_integers(name):
    network, clouds = randomised(ARCHITECTURES[name].for_training(5, 32)), torch.rand(2, 32, 3) - 0.5
    found = fuse(network, torch.int16)(clouds)
    with ops.reference_only():
        assert_near(found, network(clouds), 1e-2)
    assert not torch.equal(found, fuse(network, torch.float32)(clouds))


@pytest.mark.parametrize("widths", [(3, 64, 64, 128, 1024), (3, 7, 33, 130, 300)])
@pytest.mark.parametrize("points", [45, 256])
def test_pruned_maxima_are_the_plain_ones_in_each_grid(widths, points):
    mlp = randomised(ops.MLP(widths))
    clouds = (2 * torch.rand(3, points, 3) - 1) * torch.tensor(REACHES)[:, None, None] * 0.99
    assert_near(never_dense(pruned(mlp))(clouds), mlp(clouds, "max"))


def test_clouds_that_suit_no_grid_or_defeat_the_ceilings_take_every_product():
    mlp = randomised(ops.MLP([3, 32, 256]))
    cloud = torch.rand(200, 3) - 0.5
    clouds = torch.stack([cloud * 50, cloud / 50, cloud / 1000 + 0.55, cloud + 1e6])
    assert_near(pruned(mlp)(clouds), mlp(clouds, "max"), 1e-5)


def test_the_grids_go_where_a_network_in_millimetres_was_trained():
    mlp, clouds = ops.MLP([3, 32, 256]), (torch.rand(4, 100, 3) - 0.5) * 300 + torch.tensor([2000, -900, 0])
    for layer in mlp.layers:
        layer.norm.momentum = 1
    mlp(clouds)
    assert_near(never_dense(pruned(mlp.eval(), unit_objects=False))(clouds), mlp(clouds, "max"))


def test_a_ceiling_is_seldom_passed_and_few_products_reach_the_maximum(pointnet):
    table = pruned(pointnet.shared, 32).table(cpu_pruning)
    points = (torch.rand(512, 3) - 0.5).numpy()
    grid = cpu_voxels.Grid(table.values, 1.1, 32)
    ceilings, steps = grid.ceilings[grid.rows(points)], pointnet.shared(torch.from_numpy(points)).numpy() * grid.steps
    assert (steps.clip(max=cpu_voxels.SATURATED) > ceilings + 0.1).mean() < 1e-4 and (
        ceilings > steps.max(0)
    ).mean() < 0.1


def test_a_ridge_that_rises_above_zero_only_between_a_voxels_corners_is_found():
    """Every channel is 0.04 − |x − 0.165|, and the nearest corners are at x = 0.11 and 0.22."""
    mlp = ops.MLP([3, 2, 256], norm="none")
    first, last = (layer.linear for layer in mlp.layers)
    first.weight[:], first.bias[:] = torch.tensor([[1, 0, 0], [-1, 0, 0]]), torch.tensor([-0.165, 0.165])
    last.weight[:], last.bias[:] = -1, 0.04
    cloud = torch.full((1, 40, 3), 0.9)
    cloud[0, 30, 0] = 0.165
    assert_near(never_dense(pruned(mlp))(cloud), torch.full((1, 256), 0.04))


def test_a_clouds_maxima_depend_on_no_batch_order_or_thread(pointnet):
    clouds = torch.randn(12, 64, 3) * torch.linspace(0.2, 0.8, 12)[:, None, None]
    together, apart = pruned(pointnet.shared)(clouds), pruned(pointnet.shared)
    with ThreadPoolExecutor(3) as pool:
        assert torch.equal(torch.cat(list(pool.map(apart, clouds.flip(0).split(1)))).flip(0), together)


def test_only_a_wide_max_pool_of_coordinates_alone_is_pruned():
    assert is_prunable([ops.MLP([3, 8, 256])])
    others = [ops.MLP([6, 8, 256]), ops.MLP([3, 8, 64]), ops.MLP([3, 256])]
    others += [ops.MLP([3, 8, 256], slope=0.2), ops.MLP([3, 8, 256], norm="after")]
    assert not any(is_prunable([mlp]) for mlp in others)
    assert not pruning.voxels_across(PointNet(2, pooling="mean"), 1024, 1000)


def test_a_table_is_no_finer_than_an_object_repays_and_never_passes_300_megabytes():
    network = PointNet(2)
    assert not pruning.voxels_across(network, 1024, 16) and not pruning.voxels_across(network, 16, 10**6)
    assert 0 < pruning.voxels_across(network, 64, 1000) < pruning.voxels_across(network, 1024, 1000)
    for own, channels in ((network, 1024), (TNetPointNet(2), 2048), (PointNet(2, (8, 4096)), 4096)):
        assert 1e8 < len(REACHES) * pruning.voxels_across(own, 10**4, 10**6) ** 3 * channels < 3e8


@pytest.mark.parametrize("name", ["pointnet-aligned", "pointnet-tnet"])
def test_the_other_pointnets_are_pruned_to_their_own_logits(name):
    classifier, clouds = Classifier(randomised(ARCHITECTURES[name](5)), "cpu"), torch.rand(3, 64, 3) - 0.5
    backend = pruning.Pruned(classifier.network, classifier.batcher, 20)
    assert_near(backend.logits(clouds, None), torch.from_numpy(classifier.plain_logits(clouds)), 5e-2)
    assert all(module.bytes_held() for module in backend.fused.modules() if isinstance(module, PrunedMLP))


def results(pointnet, data, deformation="rotation-xyz", **options):
    sweep = wc.sweep(pointnet, data, deformation, [0.3], samples=600, device="cpu", **options)
    return [(record["votes"], record["precision"]) for record in sweep.records()]


@pytest.mark.parametrize("options", [{}, {"deformation": "translation"}, {"deformation": "jitter", "whole_scan": True}])
def test_the_default_is_pruned_and_casts_the_votes_of_float32(pointnet, objects, options):
    clouds = objects.points[:2]
    expected = results(pointnet, clouds, precision="float32", **options)
    assert results(pointnet, clouds, **options) == [(votes, "int16") for votes, _ in expected]


def test_results_depend_on_no_batch_size_and_no_other_object(pointnet, objects):
    together = results(pointnet, objects)
    assert together == results(pointnet, objects, batch_size=7)
    assert together[2:3] == results(pointnet, objects.subset([2]))


def test_a_table_that_is_wrong_is_caught_by_the_audit(pointnet, objects, monkeypatch, caplog):
    monkeypatch.setattr(cpu_voxels, "_brick_ceilings", lambda values, steps, ceilings: ceilings.fill(0))
    assert results(pointnet, objects.points[:1]) == results(pointnet, objects.points[:1], precision="float32")
    assert "pruned fast path is too coarse" in caplog.text


def test_a_kernel_that_fails_gives_the_right_votes_and_one_warning(pointnet, objects, monkeypatch, caplog):
    monkeypatch.setattr(cpu_pruning, "_pruned_max", None)
    [(found, _)], [(expected, _)] = (
        results(pointnet, objects.points[:1], precision=own) for own in ("auto", "float32")
    )
    assert found == expected and [record.message[:12] for record in caplog.records] == ["Numba failed"]
    fallback._failed_libraries.clear()


def test_the_kernels_are_right_with_a_processors_most_basic_instructions():
    code = """if True:
        import torch
        from tests.test_pruning import test_pruned_maxima_are_the_plain_ones_in_each_grid as check
        with torch.no_grad():
            check((3, 7, 33, 130, 300), 45)
    """
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
