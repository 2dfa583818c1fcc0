import copy
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import warpcert as wc
from warpcert.models import ARCHITECTURES, model_hash
from warpcert.training import trainer
from warpcert.training.examples import Examples
from warpcert.training.losses import training_loss
from warpcert.training.trainer import Trainer

QUICK = wc.Recipe(epochs=3, batch_size=8, validation=0.25)


@pytest.fixture(scope="module")
def data(objects):
    return wc.load_dataset((objects.points[[0, 1, 2, 3] * 12], objects.classes * 12))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_learns(name, objects):
    """Batch norm needs batches of some size, or its statistics in training are not those of the data."""
    data = wc.load_dataset((objects.points[[0, 1, 2, 3] * 80], objects.classes * 80))
    points, epochs = (64, 6) if name == "pointnet2" else (24, 2)  # At 24 points it has only three centres left.
    network = wc.train(name, data, points=points, recipe=wc.Recipe(epochs=epochs, learning_rate=0.001, stretch=0))
    assert network.card.training["validation_accuracy"] >= 0.75 and not network.training
    assert (network.card.points, network.card.classes) == (points, ("bottle", "chair", "cone", "table"))


def examples_of(rows, count, features=None, normalize=True, **recipe):
    """`count` versions of one object, each with its points in the object's order. The last column numbers them."""
    numbered = np.column_stack([rows, np.arange(len(rows))])
    data = wc.load_dataset((numbered[None], [0]), features=features or "intensity", normalize=normalize)
    examples = Examples(data, len(rows), None, wc.Recipe(stretch=0, **recipe), torch.device("cpu"))
    [(clouds, _)] = examples.batches(np.zeros((1, count), int), np.random.default_rng(0))
    original = data.points[0]
    return original[original[:, -1].argsort()].numpy(), clouds[:, clouds[0, :, -1].argsort()].numpy()


@pytest.mark.parametrize("turn", [True, False])
@pytest.mark.parametrize("mirror", [True, False])
def test_objects_are_turned_and_mirrored_about_the_vertical_unless_that_is_turned_off(objects, turn, mirror):
    options = {name: False for name, wanted in (("turn", turn), ("mirror", mirror)) if not wanted}
    original, clouds = examples_of(objects.points[0], 800, **options)
    maps = np.linalg.pinv(original[:, :3]) @ clouds[..., :3]
    assert maps @ maps.transpose(0, 2, 1) == pytest.approx(np.tile(np.eye(3), (800, 1, 1)), abs=1e-4)
    assert maps[:, 2, 2] == pytest.approx(1, abs=1e-4)
    assert np.mean(np.linalg.det(maps) < 0) == pytest.approx(0.5 * mirror, abs=0.06)
    eighths = np.round(np.arctan2(maps[:, 0, 1], maps[:, 0, 0]) * 4 / np.pi).astype(int) % 8
    expected = [1 / 8] * 8 if turn else [1 - mirror / 2, 0, 0, 0, mirror / 2, 0, 0, 0]
    assert np.bincount(eighths, minlength=8) / 800 == pytest.approx(expected, abs=0.05)


def test_an_object_that_is_not_normalised_turns_where_it_stands_with_its_normals():
    normals = torch.nn.functional.normalize(torch.randn(32, 3), dim=1).numpy()
    centre = np.array([40, -7, 3])
    rows = np.hstack([centre + normals - normals.mean(0), normals])
    _, clouds = examples_of(rows, 20, "normals,intensity", normalize=False)
    assert clouds[..., :3] - centre == pytest.approx(clouds[..., 3:6] - clouds[..., 3:6].mean(1)[:, None], abs=1e-4)
    assert clouds[:, 0, 0].std() > 0.1


def test_classes_that_differ_by_heading_are_learnt_with_turning_off_and_the_last_line_is_the_saved_model(cli, objects):
    chair = objects.points[0]
    np.savez("set.npz", data=torch.stack([chair, chair[:, [1, 0, 2]]] * 128), label=["north", "east"] * 128)
    outcome = cli("train set.npz --points 32 --epochs 3 --no-turn --no-mirror --out own.safetensors")
    assert wc.load_model("own.safetensors").card.training["validation_accuracy"] == 1
    assert outcome.err.splitlines()[-2].endswith("validation accuracy 100.0%")
    assert cli("train set.npz --points 32 --epochs 1 --limit 8 --out any.safetensors").code == 0
    assert wc.load_model("any.safetensors").card.training.items() >= {("turn", True), ("mirror", True)}


def test_training_draws_fresh_noise_from_the_sampler_that_certifies(data, monkeypatch):
    smoothing, drawn = wc.smoothing_for("tapering", 0.3), []
    apply = type(smoothing).apply
    monkeypatch.setattr(
        type(smoothing), "apply", lambda self, clouds, draws: drawn.append(draws.values) or apply(self, clouds, draws)
    )
    wc.train("pointnet", data, smoothing, points=16, recipe=replace(QUICK, consistency=2, validation=0))
    draws = np.concatenate(drawn)
    assert len(np.unique(draws, axis=0)) == len(draws) == 3 * 48 * 2 + 8 * trainer._SETTLING_BATCHES


class OnDeviceOnly(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors = [own for own in tree_leaves((arguments, options)) if isinstance(own, torch.Tensor)]
        assert not any(own.is_cpu and own.ndim for own in tensors), function
        return function(*arguments, **options or {})


@pytest.mark.parametrize("up", ["z", "y"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_step_neither_reads_its_data_nor_copies_from_the_host(name, up, monkeypatch):
    """A CUDA graph can do neither. Tensors on the meta device have no data to read."""
    monkeypatch.setattr(torch, "autocast", lambda *arguments, **options: nullcontext())
    network = ARCHITECTURES[name].for_training(4, 32, 6).to("meta")
    network.card = replace(network.card, up=up, features=("normals",))
    clouds, labels = torch.empty(4, 32, 6, device="meta"), torch.empty(4, dtype=torch.int64, device="meta")
    with OnDeviceOnly():
        training_loss(network(clouds), labels, 2, 1.0).backward()
    assert all(parameter.grad is not None for parameter in network.head.parameters())


def test_the_consistency_loss_is_the_divergence_from_the_mean():
    logits, labels = torch.tensor([[0.8, 0.2], [0.4, 0.6]]).log(), torch.tensor([0, 0])
    divergence = (
        0.6 * np.log(0.6 / 0.8) + 0.4 * np.log(0.4 / 0.2) + 0.6 * np.log(0.6 / 0.4) + 0.4 * np.log(0.4 / 0.6)
    ) / 2
    assert float(training_loss(logits, labels, 2, 3) - training_loss(logits, labels, 2, 0)) == pytest.approx(
        3 * divergence, abs=1e-6
    )


def test_a_stopped_run_resumes_to_the_same_weights(data, monkeypatch):
    whole, step, steps = wc.train("pointnet", data, points=16, recipe=QUICK), Trainer._step, []

    def counted(*arguments):
        steps.append(None)
        if len(steps) == 22:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Trainer, "_step", counted)
    monkeypatch.setattr(trainer, "_SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(KeyboardInterrupt):
        wc.train("pointnet", data, points=16, recipe=QUICK, out="model.safetensors")
    with pytest.raises(wc.WarpcertError, match="other data or settings"):
        wc.train("pointnet", data, points=16, recipe=replace(QUICK, seed=1), out="model.safetensors")
    wc.train("pointnet", data, points=16, recipe=QUICK, out="model.safetensors")
    assert model_hash(wc.load_model("model.safetensors")) == model_hash(whole)
    assert len(steps) == 22 + 9 and not Path("model.safetensors.resume").exists()


def test_fine_tuning_starts_from_the_models_own_function(data, pointnet):
    network = copy.deepcopy(pointnet)
    network.card = replace(network.card, points=32)
    Trainer(network, data, None, QUICK, torch.device("cpu"))._begin(None)
    assert model_hash(network) != model_hash(pointnet)
    torch.testing.assert_close(network(data.points), pointnet(data.points), atol=1e-3, rtol=0)


def test_fine_tuning_on_other_classes_gets_new_logits_and_leaves_the_original(objects, pointnet):
    before, data = model_hash(pointnet), wc.load_dataset((objects.points[[0, 2] * 12], ["seat", "flask"] * 12))
    tuned = wc.train(pointnet, data, recipe=QUICK)
    assert tuned(objects.points[[0, 2]]).argmax(1).tolist() == [1, 0] and tuned.card.classes == ("flask", "seat")
    assert model_hash(pointnet) == before


def test_a_trained_model_certifies_with_no_other_flag(cli, objects):
    np.savez("set.npz", data=objects.points[[0, 1, 2, 3] * 8], label=objects.classes * 8)
    noise = "--deformation twisting+rotation-z --sigma 0.5+20deg"
    assert cli(f"train set.npz {noise} --points 16 --epochs 5 --learning-rate 0.003 --out model.safetensors").code == 0
    outcome = cli("certify set.npz --model model.safetensors --limit 2 --json")
    assert [(r["class_name"], r["points"], r["sigma"][0]) for r in outcome.records] == [
        ("chair", 16, 0.5),
        ("table", 16, 0.5),
    ]
    assert "this noise differs" not in outcome.err
    assert "this noise differs" in cli("certify set.npz --model model.safetensors --limit 2 --sigma 0.1+0.1").err
    assert "go together" in cli("train set.npz --sigma 1 --out other.safetensors").error
    assert "did you mean 'dgcnn'" in cli("train set.npz --architecture dgcn --out other.safetensors").error
