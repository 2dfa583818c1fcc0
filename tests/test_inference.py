"""Votes must be those of the plain float32 network, whatever runs it."""

import logging
import threading

import numpy as np
import pytest
import torch
from torch import nn

import warpcert as wc
from tests.helpers import Rule
from warpcert.certification import groups
from warpcert.certification.groups import certify_clouds
from warpcert.certification.procedure import Procedure
from warpcert.inference import Classifier, backends
from warpcert.models.pointnet import PointNet
from warpcert.ops.fused import fuse


class Upstreamish(nn.Module):
    """Takes (batch, 3, points), changes its input, squeezes a batch of one, and returns a tuple."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(3, 5, 1)

    def forward(self, clouds):
        return self.convolution(clouds.mul_(2)).amax(2).squeeze().log_softmax(1), None


def test_any_classifier_works_without_a_wrapper():
    model, clouds = Upstreamish(), torch.randn(90, 20, 3)
    expected = model(clouds.mT.clone())[0].argmax(1).tolist()
    for options in ({}, {"batch_size": 1}, {"precision": "bfloat16"}):
        assert Classifier(model, **options)(clouds).tolist() == expected
    assert Classifier(model.double())(clouds).tolist() == expected and model.convolution.weight.dtype == torch.float64


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.Flatten(), nn.BatchNorm1d(60, track_running_stats=False)), "rest of its batch"),
        (nn.Sequential(nn.Flatten(), nn.Threshold(0, torch.nan)), "NaN logits"),
        (nn.Sequential(nn.Flatten(), nn.Linear(7, 2)), "fails on clouds of shape"),
        (nn.Identity(), r"not \(batch, classes\)"),
        ("pointnet", "load_model"),
    ],
)
def test_a_model_that_would_void_the_proof_is_refused(model, message):
    with pytest.raises(wc.WarpcertError, match=message):
        Classifier(model)(torch.randn(4, 20, 3))


def test_running_out_of_memory_shrinks_the_batch():
    def fussy(clouds):
        if len(clouds) > 10:
            raise torch.OutOfMemoryError
        return clouds[:, 0, 0] > 0

    clouds = torch.randn(100, 8, 3)
    assert Classifier(Rule(fussy))(clouds).tolist() == (clouds[:, 0, 0] > 0).tolist()


@pytest.mark.parametrize("threads", [1, 3])
def test_near_ties_get_the_votes_of_plain_float32(pointnet, objects, threads):
    """Clouds on the line between two objects, crowded around the point where the class changes."""
    chair, table, low, high = objects[0][0], objects[1][0], 0.0, 1.0
    with torch.no_grad():
        for _ in range(20):
            middle = (low + high) / 2
            low, high = (
                (middle, high)
                if pointnet(chair.lerp(table, middle)[None]).argmax() == pointnet(chair[None]).argmax()
                else (low, middle)
            )
        clouds = chair.lerp(table, low + torch.linspace(-1e-3, 1e-3, 200)[:, None, None])
        expected = pointnet(clouds).argmax(1)
        assert not torch.equal(fuse(pointnet, torch.bfloat16)(clouds).argmax(1), expected)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.autocast("cpu"):
            assert Classifier(pointnet, "cpu", precision="bfloat16")(clouds).tolist() == expected.tolist()
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


def gauge():
    """A PointNet that says whether a part's top is above z = 4, where bfloat16 has steps of 1/64 and 1/32."""
    network = PointNet(2, [16, 16], [16]).eval()
    with torch.no_grad():
        for layer in [*network.shared.layers, *network.head.layers]:
            layer.linear.weight.zero_()
            layer.linear.bias.zero_()
            layer.linear.weight[0, 2 if layer.linear.in_features == 3 else 0] = 1
            if layer.norm:
                layer.norm.running_var.fill_(1 - layer.norm.eps)
        network.head.layers[-1].linear.weight.mul_(50)
        network.head.layers[-1].linear.bias[0] = -50 * 4.006
    return network


@pytest.mark.parametrize("height", [4.003, 4.006, 4.009])
@pytest.mark.parametrize("options", [{}, {"radius": 0.0005}])
def test_parts_that_bfloat16_cannot_tell_apart_get_the_votes_of_float32(height, options):
    part, shift = torch.tensor([[0, 0, height], [1, 1, 0.0]]), wc.smoothing_for("translation", 0.0015)
    truth = wc.SmoothedClassifier(Rule(lambda clouds: clouds[:, 0, 2] < 4.006), shift).certify(part, **options)
    for precision in ("bfloat16", "auto", "float32"):
        found = wc.SmoothedClassifier(gauge(), shift, precision=precision).certify(part, **options)
        assert found.prediction == truth.prediction
        assert all(abs(found.votes[label] - count) <= 1 for label, count in truth.votes.items())


def with_shortcut(monkeypatch, spoil):
    monkeypatch.setattr(backends, "fuse", lambda network, dtype: lambda clouds: spoil(network(clouds), clouds))


def certified(model, clouds, **options):
    sweep = wc.sweep(model, clouds, "twisting", [0.8], samples=3000, selection_samples=20, **options)
    return [(record["votes"], record["precision"]) for record in sweep.records()]


def broken(logits, clouds):
    raise RuntimeError("no such instruction")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda logits, clouds: 9 * logits.roll(1, 1), "too coarse"),
        (lambda logits, clouds: logits * torch.nan, "too coarse"),
        (broken, "no such instruction"),
    ],
)
def test_a_wrong_or_broken_fast_path_is_dropped_with_a_warning(pointnet, objects, monkeypatch, caplog, spoil, reason):
    clouds = objects.points[:1, :16]
    expected = certified(pointnet, clouds, precision="float32")
    with_shortcut(monkeypatch, spoil)
    assert certified(pointnet, clouds, precision="bfloat16") == expected
    assert any(reason in message and level == logging.WARNING for _, level, message in caplog.record_tuples)


def test_a_fault_that_the_first_draws_miss_is_found_by_a_spot_check_and_only_that_object_is_redone(monkeypatch, caplog):
    network, calls = gauge(), []
    clouds = torch.tensor([[[0, 0, 1.0], [1, 1, 0]], [[0, 0, 2.0], [1, 1, 0]]])
    expected = certified(network, clouds, precision="float32")

    def late(logits, clouds):
        calls.append(None)
        return logits.where((clouds[:, :1, 2] < 1.5) | (len(calls) <= 4), logits.flip(1))

    with_shortcut(monkeypatch, late)
    assert certified(network, clouds, precision="bfloat16") == [(expected[0][0], "bfloat16"), expected[1]]
    assert "failed a spot check" in caplog.text


def test_float32_takes_no_shortcut(pointnet, objects, monkeypatch):
    used = []
    with_shortcut(monkeypatch, lambda logits, clouds: used.append(len(clouds)) or logits)
    Classifier(pointnet, precision="float32")(objects.points)
    assert not used
    Classifier(pointnet)(objects.points)
    assert used


def test_the_audit_depends_on_no_batch_size_and_no_other_object(pointnet, objects):
    def records(data, **options):
        sweep = wc.sweep(pointnet, data, "rotation-xyz", [0.2, 0.5], samples=200, precision="bfloat16", **options)
        return [(record["votes"], record["precision"]) for record in sweep.records()]

    together = records(objects)
    assert together == records(objects, batch_size=7) and together[4:6] == records(objects.subset([2]))


def test_the_host_works_on_one_group_while_another_votes_and_the_results_are_the_same(pointnet, objects, monkeypatch):
    def certificates(classifier):
        levels = [wc.smoothing_for("twisting", sigma) for sigma in (0.5, 1)]
        return list(certify_clouds(classifier, levels, Procedure(samples=100), objects.clouds, objects.indices))

    monkeypatch.setattr(groups, "_MOST_OBJECTS", 1)
    overlapped, both = Classifier(pointnet, "cpu"), threading.Barrier(2)
    # A request ends only once the other group has one too.
    overlapped.groups_at_once, overlapped.on_votes = 2, lambda count: both.wait(60)
    assert certificates(overlapped) == certificates(Classifier(pointnet, "cpu"))


def test_the_callers_autocast_reaches_no_noise():
    rotation, cloud = wc.smoothing_for("rotation-xyz", 0.3), torch.randn(50, 3)
    smoothed = wc.SmoothedClassifier(
        Rule(lambda clouds: (clouds.norm(dim=2) - cloud.norm(dim=1)).amax(1) > 1e-4), rotation
    )
    draws = rotation.draw(np.random.default_rng(0), 5)
    expected = rotation.apply(cloud, draws)
    with torch.autocast("cpu"):
        assert smoothed.certify(cloud, 100).votes == {0: 100} and torch.equal(rotation.apply(cloud, draws), expected)
