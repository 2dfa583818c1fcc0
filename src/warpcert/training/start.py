"""From a model or an architecture's name to a trained network with its card."""

import copy
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from warpcert.checkpoints.files import TRAINED_MODEL, save_model
from warpcert.data.cloud import DEFAULT_POINTS
from warpcert.data.dataset import Dataset
from warpcert.errors import WarpcertError, look_up, require_between, whole_number
from warpcert.features import Features, check_same, width_of
from warpcert.inference import Classifier
from warpcert.models import ARCHITECTURES, Card, Network, as_network
from warpcert.models.foreign import ForeignNetwork
from warpcert.ops.devices import choose_device
from warpcert.smoothing.smoothing import Smoothing
from warpcert.training.recipe import Recipe
from warpcert.training.trainer import Trainer


def train(
    model: str | nn.Module,
    data: Dataset,
    smoothing: Smoothing | None = None,
    *,
    points: int | None = None,
    recipe: Recipe | None = None,
    out: str | Path | None = None,
    device: str | torch.device | None = None,
) -> Network:
    """Train a network, and return it with its card.

    Args:
        model: An architecture's name, to start afresh, or a module, of which a copy is trained.
        data: Labelled objects, from `load_dataset`. The network takes their features too.
        smoothing: Train on this noise, drawn afresh at each step.
        points: How many each step samples from an object. Default: the model's, or else all.
        recipe: Epochs, learning rate and augmentation.
        out: Save the model here, never over a file that is not an earlier one. The same call then resumes.
        device: Where to train. Default: a GPU, if there is one.
    """
    recipe, device = recipe or Recipe(), choose_device(device)
    if not data.labelled or len(set(data.labels)) < 2:
        raise WarpcertError("training needs labelled objects of at least two classes")
    if recipe.consistency and smoothing is None:
        raise WarpcertError("the consistency loss compares draws of a noise; give a deformation and a σ")
    if out:
        TRAINED_MODEL.check(Path(out))
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(recipe.seed)
        smoothing = smoothing and _fitted(smoothing, model, points, data.features)
        if smoothing and smoothing.whole_scan:
            data = _as_scans(data, smoothing)
            points = data.size
        network, data = _starting_point(model, data, points)
        resume = Path(f"{out}.resume") if out else None
        Trainer(network.to(device), data, smoothing, recipe, device).run(resume)
    if out and resume:
        save_model(network, out)
        resume.unlink()
    return network.cpu().eval()


def _fitted(smoothing: Smoothing, model: str | nn.Module, points: int | None, features: Features) -> Smoothing:
    card = Card() if isinstance(model, str) else as_network(model).card
    return smoothing.fitted(points or card.points or DEFAULT_POINTS, card.normalization, features)


def _as_scans(data: Dataset, smoothing: Smoothing) -> Dataset:
    """A sample of an object is good enough to learn from."""
    assert smoothing.whole_scan and smoothing.whole_scan.points and smoothing.whole_scan.normalization
    return data.as_scans(smoothing.whole_scan.points, smoothing.whole_scan.normalization, complete=False)


def _starting_point(model: str | nn.Module, data: Dataset, points: int | None) -> tuple[Network, Dataset]:
    classes = len(data.classes) if data.classes else max(label or 0 for label in data.labels) + 1
    points = None if points is None else whole_number("points", points, 8, data.size)
    if isinstance(model, str):
        require_between("the number of classes", classes, 2, 100_000)
        network = look_up("architecture", model, ARCHITECTURES).for_training(
            classes, points or data.size, width_of(data.features)
        )
    else:
        network = copy.deepcopy(as_network(model)).float().requires_grad_()
        if network.card.features or network.channels:  # A module without a card takes what the data has.
            check_same(data.features, network.card.features)
    network.card = replace(network.card, features=data.features)
    size = points or min(network.card.points or data.size, data.size)
    require_between("points", size, 8, data.size)
    outputs = Classifier(network, "cpu", precision="float32").classes(size)
    try:
        data = data.adapted(network.card.normalization, network.card.classes)
    except WarpcertError:  # Other classes altogether: keep the features, learn new logits.
        if isinstance(network, ForeignNetwork):
            raise
        network, outputs = _with_new_logits(network, classes), classes
        data = data.adapted(network.card.normalization, None)
    if max(label or 0 for label in data.labels) >= outputs or len(data.classes or range(outputs)) != outputs:
        raise WarpcertError(f"the model has {outputs} outputs, and the data has {classes} classes")
    network.card = replace(
        network.card, points=size, normalization=data.normalization, classes=data.classes, layout=None
    )
    return network, data


def _with_new_logits(old: Network, classes: int) -> Network:
    new = type(old)(**{**old.settings, "classes": classes})
    logits = f"head.{len(list(new.get_submodule('head').children())) - 1}."
    new.load_state_dict({name: value for name, value in old.state_dict().items() if not name.startswith(logits)}, False)
    new.card = old.card
    return new
