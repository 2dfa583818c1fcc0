"""Proofs that every point may also move, against brute force and against a network whose answer is known."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

import warpcert as wc
from tests.helpers import MODELNET, SHARED, needs_shared, randomised
from warpcert.models.pointnet import PointNet
from warpcert.verification import Question, Verifier

CASES = [(None, None), ("rotation-x", 0.05), ("twisting+rotation-z", 0.03)]


def moved(verdict, deformation, cloud):
    still = cloud if deformation is None else wc.deformation_for(deformation)(cloud, verdict.counterexample)
    return verdict.counterexample_points.double() - still


@pytest.mark.parametrize(("deformation", "bound"), CASES)
@torch.no_grad()
def test_a_proof_holds_on_a_grid_of_the_cube_and_a_counterexample_lies_in_the_ball(deformation, bound):
    grid = torch.tensor(list(itertools.product((-1.0, 0.0, 1.0), repeat=6))).view(-1, 2, 3)
    statuses = []
    for seed, jitter in itertools.product(range(4), (0.01, 0.1, 0.4, 1.5)):
        network = randomised(PointNet(3, [12, 16], [8], ("max", "mean")[seed % 2]), seed)
        cloud = torch.randn(2, 3, generator=torch.Generator().manual_seed(seed)).double()
        verdict = wc.verify(network, cloud, deformation, bound, jitter=jitter)
        statuses.append(verdict.status)
        if verdict.status == "refuted":
            assert moved(verdict, deformation, cloud).norm(dim=1).max() <= jitter
            assert verdict.counterexample_bound <= (bound or 0)
            assert network(verdict.counterexample_points[None]).argmax() == verdict.counterexample_class
            assert verdict.counterexample_class != verdict.prediction
        if verdict.status == "proved":
            deformed = cloud[None]
            if deformation:
                steps = itertools.product(np.linspace(-bound, bound, 5), repeat=len(verdict.ranges))
                deformed = wc.deformation_for(deformation)(cloud, list(steps))
            logits = network((deformed[:, None] + jitter * grid).flatten(0, 1).float())
            assert (logits.argmax(1) == verdict.prediction).all()
    assert statuses.count("proved") >= 3 and statuses.count("refuted") >= 3


def half_space():
    """Class 0 while x + y + z < 1. From the origin, a cube reaches the plane at 1/3, and a ball at 1/√3."""
    network = PointNet(2, [1], []).eval()
    shared, head = network.shared.layers[0], network.head.layers[0]
    with torch.no_grad():
        shared.norm.running_var.fill_(1 - shared.norm.eps)
        shared.linear.weight.fill_(1)
        shared.linear.bias.fill_(5)
        head.linear.weight.copy_(torch.tensor([[0.0], [1.0]]))
        head.linear.bias.copy_(torch.tensor([6.0, 0.0]))
    return network


def test_the_cube_is_proved_and_only_the_ball_refutes():
    jitters = 0.333, 0.334, 0.577, 0.578
    statuses = [wc.verify(half_space(), torch.zeros(1, 3), jitter=jitter).status for jitter in jitters]
    assert statuses == ["proved", "unknown", "unknown", "refuted"]


def test_jitter_takes_its_share_of_the_radius():
    verdict = wc.verify(half_space(), torch.zeros(1, 3), "translation", jitter=0.1)
    assert 1 / 3 - 0.1 - 0.002 < verdict.proved_bound < 1 / 3 - 0.1


@pytest.mark.parametrize("arguments", [{}, {"jitter": -0.1}, {"jitter": 0}, {"jitter": 0.1, "bound": 0.1}])
def test_a_question_without_a_meaning_is_refused(arguments):
    with pytest.raises(wc.WarpcertError, match="jitter"):
        wc.verify(half_space(), torch.zeros(1, 3), **arguments)


def test_the_command_stores_and_saves_the_moves(cli, pointnet, objects):
    np.save("chair.npy", objects.points[0].numpy())
    command = "verify chair.npy --model pointnet --points 64 --no-normalize --jitter 0.1 --out run.sqlite"
    assert "when every point moves by up to 0.1" in " ".join(cli(command).out.split())
    [record] = cli(command, "--json", "--save-counterexamples", "found").records
    [file] = Path("found").iterdir()
    moves, saved = torch.tensor(record["counterexample_moves"]), wc.load_cloud(file, 64, normalize=False, up="z")
    assert record["status"] == "refuted" and 0 < moves.norm(dim=1).max() <= 0.1
    assert pointnet(saved.points[None]).argmax() == record["counterexample_class"] != record["prediction"]


@needs_shared
def test_a_network_trained_for_it_is_proved_as_often_as_published():
    model, data = (
        wc.load_model(SHARED / "checkpoints" / "64p_ibp.pth"),
        wc.load_dataset(MODELNET, "test", 64, limit=100),
    )
    verdicts = Verifier(model, Question.of(None, jitter=0.01)).run(data.points)
    assert sum(own.status == "proved" and own.prediction == label for own, label in zip(verdicts, data.labels)) >= 68
