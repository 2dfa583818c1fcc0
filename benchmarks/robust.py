"""What trained models achieve: their accuracy whichever way an object faces, and what they certify."""

import math
from typing import NamedTuple

import numpy as np
import torch

import warpcert as wc
from warpcert.checkpoints import BUNDLED
from warpcert.inference import Classifier
from warpcert.training.trainer import held_out

SAMPLES = 10_000
_HEADINGS = 24
#: A model, the radius, the most samples, and σ where the best on validation objects is not the model's own.
_RANGES = [
    ("robust-twisting", "20deg", SAMPLES, None),
    ("robust-twisting", "180deg", SAMPLES, None),
    ("robust-rotation-xyz", "10deg", SAMPLES, None),
    ("robust-rotation-xyz", "180deg", SAMPLES, None),
    ("robust-tapering", "0.5", SAMPLES, None),
    ("robust-affine-nt", "0.2", 1000, None),
    ("robust-affine-nt", "0.2", SAMPLES, 0.135),
    ("robust-twisting-tapering-rotation-z", "20deg+0.2+20deg", SAMPLES, None),
]


class Score(NamedTuple):
    #: Of the objects, certified and correct.
    share: float
    #: Of the network, for the mean object.
    evaluations: float


def headings(inputs):
    """The plain networks. Every 15° is tried, each with its mirror image."""
    turn = wc.deformation_for("rotation-z")
    yield "model", "as stored", "worst of the 8 upright symmetries", f"worst of {2 * _HEADINGS} headings"
    for name in BUNDLED:
        network = wc.load_model(name)
        data, classify = inputs.data(network.card.points, None), Classifier(network, inputs.device)
        accuracies = np.array(
            [
                [
                    np.mean(classify(turn(clouds, 2 * math.pi * step / _HEADINGS)) == data.labels)
                    for step in range(_HEADINGS)
                ]
                for clouds in (data.points, data.points * torch.tensor([1, -1, 1]))
            ]
        )
        figures = accuracies[0, 0], accuracies[:, :: _HEADINGS // 4].min(), accuracies.min()
        yield f"`{name}`", *(f"{accuracy:.1%}" for accuracy in figures)


def share_certified(model, data, deformation=None, sigma=None, **options):
    sweep = wc.sweep(model, data, deformation, sigma and [sigma], **options)
    return Score(float(np.mean(sweep.radii > 0)), sweep.evaluations / len(data))


def validation_objects(training_split):
    return training_split.subset(held_out(training_split, wc.Recipe()))


def certified(inputs):
    yield "`--model`", "`--radius`", "`--samples`", "`--sigma`", "certified", "evaluations an object"
    for name, radius, samples, sigma in _RANGES:
        network = wc.load_model(name)
        data = inputs.data(network.card.points, None)
        share, evaluations = share_certified(
            network, data, None, sigma, radius=radius, samples=samples, device=inputs.device
        )
        yield f"`{name}`", radius, samples, sigma or "", f"{share:.1%}", f"{evaluations:,.0f}"


def robust(inputs):
    """Each model trained on a noise, and the published PointNet, under that same smoothing."""
    yield "model", "ACR", "published PointNet, 256 points", "ratio"
    for name in (name for name in BUNDLED if name.startswith("robust-") and name != "robust-scan"):
        network = wc.load_model(name)
        noise = network.card.noise
        ours, theirs = (
            wc.sweep(
                model, inputs.data(model.card.points, 100), noise.deformation, [noise.sigma], device=inputs.device
            ).acr
            for model in (network, inputs.published(256))
        )
        yield f"`{name}`", f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.1f}×" if theirs else "∞"
