"""The statistical procedures, each for one object. They see only draws and votes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from warpcert.certification.certificate import Certificate, Procedure
from warpcert.certification.voting import Poll
from warpcert.smoothing import Bounds, Extent, Smoothing
from warpcert.smoothing.confidence import class_wins, exceeds, upper_bound
from warpcert.smoothing.noise import Draws

SELECTION, ESTIMATION = 0, 1
#: Draws come in blocks of this many, each with its own seed, so that memory does not grow with the samples.
BLOCK = 1024
#: A yes-or-no question is given up once the answer is no at this level. Giving up never makes a certificate wrong.
_FUTILITY = 0.002


def _blocks(seed: int, index: int, phase: int, samples: int) -> Iterator[tuple[np.random.Generator, int]]:
    for block, start in enumerate(range(0, samples, BLOCK)):
        yield (
            np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(index, phase, block))),
            min(BLOCK, samples - start),
        )


def _counted(votes: np.ndarray) -> Counter[int]:
    return Counter({label: count for label, count in enumerate(np.bincount(votes).tolist()) if count})


def _leader(votes: Counter[int]) -> int:
    return max(sorted(votes), key=votes.__getitem__)


def rival_votes(votes: dict[int, int], candidate: int) -> int:
    return max((count for label, count in votes.items() if label != candidate), default=0)


def _tally(
    smoothings: Sequence[Smoothing], seed: int, index: int, phase: int, samples: int
) -> Poll[tuple[list[Counter[int]], np.ndarray]]:
    """Each σ's votes from `samples` independent draws of its own noise, and how many of them were new."""
    tallies, evaluations = [Counter[int]() for _ in smoothings], np.zeros(len(smoothings), np.int64)
    for generator, count in _blocks(seed, index, phase, samples):
        values, keys = smoothings[0].draw(generator, count)
        new_rows, new_values = [np.arange(count)], [values.copy()]
        for old, new in pairwise(smoothings):
            new_rows.append(new.law.move(generator, values, old.scales, new.scales))
            new_values.append(values[new_rows[-1]])
        answers = yield Draws(np.concatenate(new_values), keys[np.concatenate(new_rows)])
        votes = np.empty(count, np.int64)
        for tally, rows in zip(tallies, new_rows):
            votes[rows], answers = answers[: len(rows)], answers[len(rows) :]
            tally += _counted(votes)
        evaluations += [len(rows) for rows in new_rows]
    return tallies, evaluations


def certify(
    smoothings: Sequence[Smoothing], procedure: Procedure, index: int, extent: Extent
) -> Poll[list[Certificate]]:
    """A certificate for each σ."""
    if procedure.share and not procedure.radius:
        return (yield from _fixed(smoothings, procedure, index, extent))
    certificates = []
    for smoothing in smoothings:
        if procedure.radius:
            certificates.append((yield from _sequential(smoothing, procedure.radius, procedure, index, extent)))
        else:
            certificates += yield from _fixed([smoothing], procedure, index, extent)
    return certificates


def _fixed(
    smoothings: Sequence[Smoothing], procedure: Procedure, index: int, extent: Extent
) -> Poll[list[Certificate]]:
    selections, selecting = yield from _tally(smoothings, procedure.seed, index, SELECTION, procedure.selection_samples)
    tallies, estimating = yield from _tally(smoothings, procedure.seed, index, ESTIMATION, procedure.samples)
    certificates = []
    for smoothing, selection, votes, cost in zip(smoothings, selections, tallies, selecting + estimating):
        candidate = _leader(selection)
        bounds = smoothing.bounds(votes[candidate], rival_votes(votes, candidate), procedure.samples, procedure.alpha)
        certificates.append(Certificate(smoothing, procedure, candidate, dict(votes), bounds, extent, int(cost)))
    return certificates


def _sequential(
    smoothing: Smoothing, radius: Sequence[float], procedure: Procedure, index: int, extent: Extent
) -> Poll[Certificate]:
    """Reads fresh draws in a fixed order, never shared ones, until the anytime-valid test says yes or hope is gone."""
    selecting = procedure.selection_samples
    [selection], _ = yield from _tally([smoothing], procedure.seed, index, SELECTION, selecting)
    candidate, needed = _leader(selection), smoothing.needed_probability(radius, extent)
    votes, proved = Counter[int](), False
    for draws in _looks(smoothing, procedure, index):
        votes += _counted((yield draws))
        seen, agreeing = votes.total(), votes[candidate]
        if proved := exceeds(needed, agreeing, seen, procedure.alpha):
            break
        best_case = agreeing + procedure.samples - seen
        if upper_bound(agreeing, seen, _FUTILITY) < needed or not exceeds(
            needed, best_case, procedure.samples, procedure.alpha
        ):
            break
    bounds = Bounds.from_top(needed if proved else 0.0)
    return Certificate(smoothing, procedure, candidate, dict(votes), bounds, extent, selecting + votes.total())


def _looks(smoothing: Smoothing, procedure: Procedure, index: int) -> Iterator[Draws]:
    """The estimation draws in pieces that grow by an eighth, whatever the batch size."""
    seen = 0
    for generator, count in _blocks(procedure.seed, index, ESTIMATION, procedure.samples):
        values, keys = smoothing.draw(generator, count)
        while len(keys):
            size = min(max(16, seen // 8), len(keys))
            yield Draws(values[:size], keys[:size])
            values, keys, seen = values[size:], keys[size:], seen + size


def predict(smoothing: Smoothing, samples: int, alpha: float) -> Poll[int | None]:
    """The smoothed class, or None. The noise is fresh: an attacker who knew it could aim at it."""
    secret = np.random.default_rng().bytes(16)
    [votes], _ = yield from _tally([smoothing], int.from_bytes(secret), 0, ESTIMATION, samples)
    leader = _leader(votes)
    return leader if class_wins(votes[leader], rival_votes(votes, leader), alpha) else None
