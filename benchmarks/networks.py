"""Evaluations a second, beside the baseline; and whether the votes stay those of plain float32."""

import copy
from functools import partial
from itertools import cycle

import numpy as np
import torch

import warpcert as wc
from benchmarks.baseline import Baseline
from benchmarks.common import timed
from warpcert.certification.groups import certify_clouds
from warpcert.certification.procedure import Procedure
from warpcert.inference import Classifier
from warpcert.ops.devices import true_float32
from warpcert.progress import Progress
from warpcert.training.trainer import Trainer

SMOOTHING = wc.smoothing_for("twisting", 0.8)
HEAVY = ("pointnet-tnet", "pointnet2", "dgcnn", "curvenet")
#: An object's, in `votes`.
DRAWS = 1000
_NOISES = ("twisting", "rotation-xyz", "translation", "affine", "gaussian-noise", "tapering", "scaling", "rotation-z")


def baseline_rate(module, cloud, device):
    """Noise, forward pass and counting, in batches of 128. The best batch in some seconds."""
    module, cloud, generator = copy.deepcopy(module).to(device), cloud.to(device), np.random.default_rng(0)

    def batch():
        with torch.no_grad(), true_float32(device):
            return module(SMOOTHING.apply(cloud, SMOOTHING.draw(generator, 128))).argmax(1).bincount().cpu()

    seconds = []
    while sum(seconds) < 3 or (len(seconds) < 2 and sum(seconds) < 10):
        seconds.append(timed(batch)[0])
    return 128 / min(seconds)


def certificate_rate(classifier, data):
    """Whole certificates: the better of two runs, after one object to warm up."""

    def run(part):
        return list(certify_clouds(classifier, [SMOOTHING], Procedure(), part.clouds, part.indices))

    run(data.subset([0]))
    return 1100 * len(data) / min(timed(lambda: run(data))[0] for _ in range(2))


def networks(inputs):
    scale = 1 if inputs.device.type == "cpu" else 100
    cases = [("pointnet", 1024, 10, "auto"), ("pointnet", 1024, 4, "float32"), ("pointnet", 64, 60, "auto")]
    yield "network", "points", "precision", "baseline/s", "warpcert/s", "ratio"
    for name, points, objects, precision in cases + [(name, 1024, 1, "auto") for name in HEAVY]:
        network = inputs.published(64) if points == 64 else inputs.full_size(name)
        data = inputs.data(points, objects * scale)
        classifier = Classifier(network, inputs.device, precision=precision)
        slow, fast = baseline_rate(Baseline(network), data[0][0], inputs.device), certificate_rate(classifier, data)
        yield name, points, precision, f"{slow:,.0f}", f"{fast:,.0f}", f"{fast / slow:.1f}×"


def differing_votes(classifier, data):
    """Each object under one noise, at the largest σ of its grid, and under an audit of its own."""
    generator, differing = np.random.default_rng(0), 0
    for cloud, name in zip(data.points.to(classifier.device), cycle(_NOISES)):
        smoothing = wc.smoothing_for(name, wc.sigma_grid(name)[-1])
        noisy = smoothing.apply(cloud, smoothing.draw(generator, DRAWS))
        differing += int((classifier(noisy) != classifier.plain_logits(noisy).argmax(1)).sum())
    return differing


def _votes(inputs, cases):
    yield "network", "points", "votes", "differ from plain float32"
    for name, network, points, objects in cases:
        differing = differing_votes(Classifier(network, inputs.device), inputs.data(points, objects))
        yield name, points, f"{objects * DRAWS:,}", differing


def votes(inputs):
    cases = [("published pointnet", inputs.published(64), 64, 100), ("pointnet", wc.load_model("pointnet"), 128, 100)]
    return _votes(inputs, [*cases, ("published pointnet", inputs.published(1024), 1024, 24)])


def other_votes(inputs):
    cases = [(name, inputs.full_size(name), 128, 16) for name in ("pointnet-aligned", "pointnet-tnet")]
    return _votes(inputs, cases + [(name, wc.load_model(name), 128, 16) for name in HEAVY[1:]])


def training(inputs):
    """One step of 128 clouds. Ours also samples the points and runs Muon; the baseline runs Adam."""
    yield "PointNet training step, points", "baseline ms", "warpcert ms", "ratio"
    for points in (64, 128, 1024):
        data = inputs.data(1024, 1100, "train")
        network = inputs.published(64).to(inputs.device).train()
        network.card = wc.load_model("pointnet", points=points).card
        baseline, trainer = Baseline(network), Trainer(network, data, None, wc.Recipe(), inputs.device)
        adam, clouds = torch.optim.Adam(baseline.parameters()), trainer.examples.clouds[:128, :points]

        def plain_step(baseline=baseline, adam=adam, clouds=clouds, labels=trainer.examples.labels[:128]):
            adam.zero_grad()
            torch.nn.functional.cross_entropy(baseline(clouds), labels).backward()
            adam.step()

        slow = min(timed(plain_step)[0] for _ in range(3))
        with Progress("Training", 3 * trainer.steps) as progress:
            fast = min(timed(partial(trainer._epoch, epoch, progress))[0] for epoch in range(3)) / trainer.steps
        yield points, f"{1000 * slow:,.1f}", f"{1000 * fast:,.1f}", f"{slow / fast:.1f}×"
