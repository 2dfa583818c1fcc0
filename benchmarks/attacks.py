"""How near attacks come to the truth, what they cost, and how far they lie above the certificates."""

import time

import numpy as np

import warpcert as wc
from benchmarks.common import COMPOSITION
from warpcert.deformations import DEFORMATIONS

COMPOSITIONS = [COMPOSITION, "rotation-xyz+jitter"]
OBJECTS = 20
#: Under wider noise about z the smoothed class hardly depends on the angle, and there is nothing to find.
WIDEST_TURN = 0.5


def cpu_timed(function, *arguments):
    started = time.process_time()
    result = function(*arguments)
    return time.process_time() - started, result


def attack_exact(inputs):
    """Against the proved bound, which lies under the exact radius and so is harder to meet."""
    network, data = inputs.published(64), inputs.data(64, 100)
    yield "rotation", "objects", "within 5%", "within 1%", "largest ratio", "evaluations an object"
    for name in ("rotation-x", "rotation-y"):
        ratios, evaluations = [], []
        for cloud in data.clouds:
            verdict = wc.verify(network, cloud, name, tolerance=1e-4, device=inputs.device)
            found = wc.attack(network, cloud, name, device=inputs.device)
            assert found.size >= verdict.proved_bound
            both_hold = verdict.status == "proved" and found.size == np.inf
            ratios.append(1.0 if both_hold else found.size / verdict.proved_bound)
            evaluations.append(found.evaluations)
        within = [f"{np.mean(np.array(ratios) <= limit):.0%}" for limit in (1.05, 1.01)]
        yield name, len(ratios), *within, f"{max(ratios):.3f}", f"{np.mean(evaluations):.0f}"


def _certified(smoothed, objects, labels):
    """Each object that is certified with its label, its certificate, and the time that this took."""
    smoothed.certify(objects[0], samples=100)  # Compiles the kernels.
    timings = [cpu_timed(smoothed.certify, own) for own in objects]
    return [(own, *timing) for own, timing, label in zip(objects, timings, labels) if timing[1].prediction == label]


def _median_ratio(radii, finds):
    ratios = [radius / found.size for radius, found in zip(radii, finds) if found.size < np.inf]
    return len(ratios), f"{np.median(ratios):.2f}" if ratios else ""


def attack_smoothed(inputs):
    """Each deformation's σ is the one of its default grid with the largest mean radius on training objects."""
    network, data, tuning = wc.load_model("pointnet", points=64), inputs.data(64, OBJECTS), inputs.data(64, 10, "train")
    yield (
        "deformation",
        "σ",
        "certified",
        "changed",
        "certified ÷ attacked",
        "inside",
        "mean cost",
        "most",
        "in CPU time",
    )
    for name in [*DEFORMATIONS, *COMPOSITIONS]:
        grid = [sigma for sigma in wc.sigma_grid(name) if name != "rotation-z" or sigma[0] < WIDEST_TURN]
        sigma = wc.sweep(
            network, tuning, name, grid, samples=200, selection_samples=20, device=inputs.device
        ).best_sigma
        smoothed = wc.SmoothedClassifier(network, wc.smoothing_for(name, sigma), device=inputs.device)
        clouds, seconds, certificates = zip(*_certified(smoothed, data.clouds, data.labels))
        spent, finds = zip(*(cpu_timed(wc.attack, smoothed, cloud) for cloud in clouds))
        inside = sum(found.size < np.inf and own.covers(found.parameters) for own, found in zip(certificates, finds))
        costs = [found.evaluations / own.evaluations for own, found in zip(certificates, finds)]
        yield (
            name,
            "+".join(f"{part:.3g}" for part in sigma),
            len(clouds),
            *_median_ratio([own.radius for own in certificates], finds),
            inside,
            *(f"{cost:.1f}" for cost in (np.mean(costs), max(costs), sum(spent) / sum(seconds))),
        )


def attack_edits(inputs):
    """Whole scans of 1,024 points, of which each draw takes 64, with no other noise."""
    network, data = wc.load_model("pointnet", points=64), inputs.data(1024, OBJECTS)
    smoothing = wc.smoothing_for("translation", 0.1, whole_scan=True)
    smoothed = wc.SmoothedClassifier(network, smoothing, device=inputs.device)
    scans, _, certificates = zip(*_certified(smoothed, list(data.points), data.labels))
    yield "points", "certified", "changed", "certified ÷ attacked", "inside"
    for edit in ("added", "deleted", "moved"):
        finds = [wc.attack(smoothed, scan, edit=edit) for scan in scans]
        most = [getattr(own.most_edits, edit) for own in certificates]
        yield edit, len(scans), *_median_ratio(most, finds), sum(found.size <= own for own, found in zip(most, finds))
