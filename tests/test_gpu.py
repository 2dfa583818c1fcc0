"""Whole jobs on a GPU, against the CPU. `python -m benchmarks.gpu` runs these."""

import os

import pytest
import torch

import warpcert as wc
from tests.helpers import randomised
from warpcert.inference import Classifier
from warpcert.models import ARCHITECTURES
from warpcert.ops import eigenvectors, fallback
from warpcert.progress import Progress
from warpcert.training import trainer

GPUS = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
DEVICE = os.environ.get("WARPCERT_TEST_DEVICE") or next(iter(GPUS), None)
pytestmark = pytest.mark.skipif(not DEVICE, reason="needs a GPU")


@pytest.fixture(autouse=True)
def _no_kernel_fails_unseen():
    yield
    assert not fallback._failed_libraries


def assert_same_votes(found, expected):
    """Devices round differently, so a draw on the boundary may go either way."""
    for own, other in zip(found.records(), expected.records(), strict=True):
        labels = own["votes"].keys() | other["votes"].keys()
        assert all(abs(own["votes"].get(label, 0) - other["votes"].get(label, 0)) <= 2 for label in labels)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_backend_gives_the_logits_of_the_cpu(name):
    network, clouds = randomised(ARCHITECTURES[name].for_training(5, 128)), torch.rand(16, 128, 3) - 0.5
    expected, classifier = Classifier(network, "cpu").plain_logits(clouds), Classifier(network, DEVICE)
    assert classifier.plain_logits(clouds) == pytest.approx(expected, abs=0.02 * float(abs(expected).max()))
    many = clouds.repeat(8, 1, 1)
    assert classifier(many).tolist() == classifier.plain_logits(many).argmax(1).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"deformation": "twisting+tapering+rotation-z"},
        {"deformation": "gaussian-noise", "sigmas": [0.05]},
        {"deformation": "affine", "radius": 0.02},
        {"deformation": "rotation-xyz", "sigmas": [0.1], "whole_scan": True},
    ],
)
def test_a_sweep_casts_the_votes_of_the_cpu(pointnet, objects, options):
    found, expected = (
        wc.sweep(pointnet, objects.points, samples=300, device=own, **options) for own in (DEVICE, "cpu")
    )
    assert_same_votes(found, expected)


def test_verify_agrees_with_the_cpu(pointnet, objects):
    found, expected = (wc.verify(pointnet, objects[0][0], "rotation-x", "5deg", device=own) for own in (DEVICE, "cpu"))
    assert (found.status, found.prediction) == (expected.status, expected.prediction)


def test_more_matrices_than_the_solver_takes_at_once():
    roots = torch.randn(40_000, 3, 3, device=DEVICE)
    matrices = roots @ roots.mT
    vectors = eigenvectors(matrices)
    assert (vectors.mT @ matrices @ vectors).triu(1).abs().max() < 1e-2


def test_training_runs_on_the_last_device(objects):
    data, device = objects.subset([0, 1, 2, 3] * 16), [DEVICE, *GPUS][-1]
    network = wc.train("pointnet2", data, recipe=wc.Recipe(epochs=1), device=device)
    assert all(parameter.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_replayed_steps_learn_as_ordinary_ones_do(name, objects, monkeypatch):
    """The data and the rate change at every step, so a recording that kept either would go astray."""
    data, losses = objects.subset([0, 1, 2, 3] * 64), []
    for wrapper in (trainer.Replayed, lambda step, device: step):
        monkeypatch.setattr(trainer, "Replayed", wrapper)
        torch.manual_seed(0)
        network = ARCHITECTURES[name].for_training(4, 64).to(DEVICE)
        own = trainer.Trainer(network, data, None, wc.Recipe(4, learning_rate=0.002), torch.device(DEVICE))
        with Progress("", 1) as progress:
            losses.append([own._epoch(epoch, progress) for epoch in range(4)])
    assert losses[0] == pytest.approx(losses[1], rel=0.15) and losses[0][-1] < 0.7 * losses[0][0]


@pytest.mark.skipif(len(GPUS) < 2, reason="needs several GPUs")
def test_several_gpus_cast_the_votes_of_one(pointnet, objects):
    clouds = objects.points.repeat(1100, 1, 1)  # More than two pieces.
    assert_same_votes(*(wc.sweep(pointnet, clouds, "twisting", [0.5], device=own) for own in (GPUS, DEVICE)))
