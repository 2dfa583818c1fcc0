"""Whole scans: what holds, what it costs, and how the points in a draw trade accuracy for tolerance."""

import re

import numpy as np

import warpcert as wc
from benchmarks.common import timed
from benchmarks.robust import share_certified, validation_objects

ASKED = {"radius": ["10deg", 0.002], "added": 1, "deleted": 1}
#: By the points in a draw.
JITTER_NOISE = {32: 0.03, 64: 0.04, 128: 0.05, 256: 0.06}


def robust_scan():
    model = wc.load_model("robust-scan")
    noise = model.card.noise
    return wc.SmoothedClassifier(model, wc.smoothing_for(noise.deformation, noise.sigma, whole_scan=True))


def share_text(model, data, samples, **asked):
    try:
        return f"{share_certified(model, data, samples=samples, **asked).share:.1%}"
    except wc.WarpcertError as error:
        if not re.search("samples (certifies|cannot certify)", str(error)):
            raise
        return "out of reach"  # Even for a unanimous vote.


def scan_accuracy(inputs):
    data, model = inputs.data(1024, None), wc.load_model("robust-scan")
    yield "samples, at most", "certified", "seconds"
    for samples in (1000, 10_000):
        seconds, share = timed(lambda: share_text(model, data, samples, **ASKED))  # noqa: B023
        yield f"{samples:,}", share, f"{seconds:.0f}"


def scan_sizes(inputs):
    """Each k is trained alike and briefly, and scored on the objects that training holds out."""
    data = inputs.data(1024, None, "train")
    held_out = validation_objects(data)
    yield "k", "σ of jitter", "10°, 0.002, 1 added, 1 deleted", "5 added", "10 deleted and 10°"
    for points, sigma in JITTER_NOISE.items():
        smoothing = wc.smoothing_for("rotation-xyz+jitter", [0.1, sigma], whole_scan=True)
        recipe = wc.Recipe(epochs=10, consistency=4, turn=False)
        model = wc.train("pointnet", data, smoothing, points=points, recipe=recipe)
        questions = ASKED, {"radius": [1e-9, 1e-9], "added": 5}, {"radius": ["10deg", 1e-9], "deleted": 10}
        yield points, sigma, *(share_text(model, held_out, 2000, **asked) for asked in questions)


def scan_costs(inputs):
    smoothed, generator = robust_scan(), np.random.default_rng(0)
    clouds = inputs.data(1024, 500).points.numpy()
    yield "measure", "value"
    for size in (10_000, 1_000_000, 10_000_000):
        scan = wc.load_scan(clouds[0][generator.integers(1024, size=size)] + generator.normal(0, 0.003, (size, 3)))
        seconds = min(timed(lambda: smoothed.certify(scan, 10_000))[0] for _ in range(5))  # noqa: B023
        yield f"10,100 draws from {size:,} points", f"{seconds:.3f} s"
    polls = list(smoothed.poll_all(clouds))
    used = np.array([sum(poll.votes.values()) for poll in polls])
    clear = [smoothed.certify(cloud).p_lower > 0.9 for cloud in clouds]
    yield f"evaluations of predict, on the {sum(clear)} of 500 objects with pA over 0.9", f"{used[clear].mean():.1f}"
    yield "the same on all 500", f"{used.mean():.1f}"


def scan_halves(inputs):
    """Two disjoint halves of a scan stand for two scans of one object, which no certificate covers."""
    data = wc.load_dataset(inputs.modelnet.parent / "dense.h5", up="y", whole_scan=True)
    smoothed, generator = robust_scan(), np.random.default_rng(0)
    halves = [np.array_split(generator.permutation(cloud.whole), 2) for cloud in data.clouds]
    pairs = [list(smoothed.predict_all(pair)) for pair in halves]
    yield "objects", "same class", "one or both abstain", "different classes"
    abstained = sum(None in pair for pair in pairs)
    same = sum(first == second for first, second in pairs if first is not None)
    yield len(pairs), same, abstained, len(pairs) - same - abstained
