"""Evaluations that are not needed, pruning under each smoothing, the choice of bound, and exact verification."""

from collections import Counter
from functools import partial

import numpy as np

import warpcert as wc
from benchmarks.common import COMPOSITION, timed
from warpcert.certification.procedure import Procedure
from warpcert.deformations import DEFORMATIONS
from warpcert.inference import Classifier
from warpcert.smoothing.confidence import bounds_from_votes
from warpcert.smoothing.regions import Extent
from warpcert.specs import DataSpec
from warpcert.tasks import Certify
from warpcert.tasks.noise import NoiseSpec
from warpcert.verification import Question, Verifier

PAPER_TEN = [name for name in DEFORMATIONS if name not in ("rotation-x", "rotation-y", "scaling", "jitter")]


def middle_smoothing(name):
    grid = wc.sigma_grid(name)
    return wc.smoothing_for(name, grid[len(grid) // 2])


def sharing(inputs):
    network, data, totals = inputs.published(64), inputs.data(64, 4), np.zeros(4)
    yield "the paper's grid for", "fewer evaluations", "less time"
    for name in PAPER_TEN:
        run = partial(wc.sweep, network, data, name, protocol="paper", device=inputs.device)
        (slow, apart), (fast, shared) = timed(partial(run, share=False)), timed(run)
        totals += (apart.evaluations, shared.evaluations, slow, fast)
        yield name, f"{apart.evaluations / shared.evaluations:.1f}×", f"{slow / fast:.1f}×"
    yield "all ten", f"{totals[0] / totals[1]:.2f}×", f"{totals[2] / totals[3]:.2f}×"


def stopping(inputs):
    """Asks for half the radius that a unanimous vote would earn."""
    network, data = inputs.published(64), inputs.data(64, 100)
    yield "deformation", "evaluations an object", "fewer than 1,100", "certified", "with all 1,100"
    for name in ("rotation-x", "rotation-z", "rotation-xyz", "translation", "twisting", "tapering", "affine"):
        smoothing = middle_smoothing(name)
        radius = smoothing.radius(smoothing.bounds(1000, 0, 1000, 0.001), Extent(64, 0.7, 1)) / 2
        run = partial(wc.sweep, network, data, name, [smoothing.sigma], device=inputs.device)
        early, fixed = run(radius=radius), run()
        mean = early.evaluations / len(data)
        yield (
            name,
            f"{mean:.0f}",
            f"{1100 / mean:.1f}×",
            f"{early.envelope(0)[0]:.0%}",
            f"{fixed.envelope(radius)[0]:.0%}",
        )


def smoothings(inputs):
    """At the largest σ of each grid, where the clouds reach the most voxels. Each case starts with no table."""
    network = inputs.published(1024)
    Classifier(network, inputs.device)(inputs.data(1024, 64).points)  # Compiles the kernels.
    cases = [(name, False) for name in [*DEFORMATIONS, COMPOSITION]]
    yield "PointNet at 1024 points", "unpruned/s", "pruned/s", "gain", "table MB"
    for name, whole_scan in [*cases, ("rotation-xyz", True), ("jitter", True)]:
        noise = NoiseSpec(name, wc.sigma_grid(name)[-1:], whole_scan=whole_scan)
        task = Certify.of(network.card, noise, Procedure())
        data, rates = DataSpec(inputs.modelnet, limit=10).load_for(network.card, task.whole_scan), []
        for pruned, some in ((False, data.subset([0, 1])), (True, data)):
            classifier = Classifier(network, inputs.device)
            classifier.pruning.wanted &= pruned
            classifier(data.points)  # Builds the unpruned layers; so few clouds get no table.
            rates.append(1100 * len(some) / timed(partial(task.run, classifier, some))[0])
        figures = *(f"{rate:,.0f}" for rate in rates), f"{rates[1] / rates[0]:.1f}×"
        yield name + ", whole scans" * whole_scan, *figures, f"{classifier.pruning.bytes_held() / 1e6:.0f}"


def bounds(inputs):
    """Both bounds on the same votes. The choice is made on training objects, so that the test split stays unseen."""
    network, data = inputs.published(64), inputs.data(64, 100, "train")
    yield "ACR over the default grid", "pB = 1 − pA", "two-class", "change"
    for name in ("rotation-x", "rotation-z", "rotation-xyz", "translation", "twisting", "tapering", "affine"):
        sweep = wc.sweep(network, data, name, device=inputs.device)
        levels, areas = [wc.smoothing_for(name, sigma) for sigma in sweep.sigmas], []
        for protocol in ("paper", "default"):
            radii = np.zeros(sweep.radii.shape)
            for row in sweep.jobs[0].rows.itertuples():
                points, label = data[row.object]
                found = bounds_from_votes(row.votes, row.rival_votes, row.samples, 0.001, protocol)
                radii[row.object, row.level] = levels[row.level].radius(found, Extent.of(points.numpy())) * (
                    row.candidate == label
                )
            areas.append(np.sort(radii, 0).max(1).mean())
        yield name, f"{areas[0]:.4f}", f"{areas[1]:.4f}", f"{areas[1] / areas[0] - 1:+.1%}"


def _verified(inputs, cases):
    yield "range", "points", "proved of correct", "unknown", "boxes", "seconds"
    for name, bound, points in cases:
        data, question = inputs.data(points, 100), Question.of(name, bound)
        verifier = Verifier(inputs.published(points), question, inputs.device)
        seconds, verdicts = timed(lambda: list(verifier.run(data.points)))  # noqa: B023
        right = Counter(verdict.status for verdict, label in zip(verdicts, data.labels) if verdict.prediction == label)
        unknown, boxes = (
            sum(verdict.status == "unknown" for verdict in verdicts),
            sum(verdict.boxes for verdict in verdicts),
        )
        proved = f"{right['proved']} of {right.total()}" if bound else ""
        yield f"{name} {bound or 'exact radius'}", points, proved, unknown, f"{boxes:,}", f"{seconds:.1f}"


def verify(inputs):
    cases = [(f"rotation-{axis}", f"{degrees}deg", 64) for axis in "xy" for degrees in (1, 5, 10, 15)]
    cases += [("rotation-z", f"{degrees}deg", 64) for degrees in (3, 20, 60)]
    return _verified(
        inputs, [*cases, ("rotation-x", None, 64), *(("rotation-z", "3deg", size) for size in (16, 256, 1024))]
    )


def verify_several(inputs):
    return _verified(
        inputs, [("rotation-xz", "5deg", 64), ("rotation-xyz", "2deg", 64), (COMPOSITION, "2deg,0.02,2deg", 64)]
    )
