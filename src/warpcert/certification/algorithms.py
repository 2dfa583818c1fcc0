"""The statistical procedures: CERTIFY and PREDICT of Cohen, Rosenfeld and Kolter (2019), and their early stops.

Each runs on a group of objects at once, and sees only counts of votes. `sampling.py` draws the noise.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from warpcert.certification.certificate import Certificate, Prediction
from warpcert.certification.procedure import Procedure
from warpcert.certification.sampling import BLOCK, ESTIMATION, SELECTION, Sampler
from warpcert.errors import WarpcertError
from warpcert.smoothing.confidence import Bounds, class_wins, exceeds, rival_votes, upper_bound
from warpcert.smoothing.edits import with_edits
from warpcert.smoothing.smoothing import Smoothing

#: A yes-or-no question is given up once the answer is no at this level. Giving up never makes a certificate wrong.
_FUTILITY = 0.002
_FIRST_LOOK = 16


def certify(sampler: Sampler, smoothings: Sequence[Smoothing], procedure: Procedure) -> list[list[Certificate]]:
    """For each object and σ: guess the class from a few draws, and bound its probability on many fresh ones."""
    selection = sampler.count_votes(smoothings, SELECTION, procedure.selection_samples)
    estimation = sampler.count_votes(smoothings, ESTIMATION, procedure.samples)
    evaluations = selection.evaluations + estimation.evaluations

    def certificate(cloud: int, level: int) -> Certificate:
        smoothing = smoothings[level]
        candidate = int(selection.votes[cloud, level].argmax())
        votes = _by_class(estimation.votes[cloud, level])
        bounds = smoothing.bounds(
            votes.get(candidate, 0), rival_votes(votes, candidate), procedure.samples, procedure.alpha
        )
        cost = int(evaluations[cloud, level])
        return Certificate(smoothing, procedure, candidate, votes, bounds, sampler.extents[cloud], cost)

    return [[certificate(cloud, level) for level in range(len(smoothings))] for cloud in sampler.objects]


def certify_radius(sampler: Sampler, smoothing: Smoothing, procedure: Procedure) -> list[Certificate]:
    """Guess the class, then read fresh draws in order until its probability is proved high enough, or hope is gone."""
    assert procedure.radius
    alpha, most = procedure.alpha, procedure.samples
    candidates = sampler.count_votes([smoothing], SELECTION, procedure.selection_samples).votes[:, 0].argmax(1)
    region = with_edits(smoothing.region, procedure.edits)
    needed = {extent: region.needed_probability(procedure.radius, extent) for extent in set(sampler.extents)}
    poll, certificates = sampler.start_poll(smoothing, most), {}
    for seen in _looks_an_eighth_apart(most):
        undecided = [cloud for cloud in sampler.objects if cloud not in certificates]
        for cloud, votes in zip(undecided, poll.votes_after(seen, undecided)):
            candidate, extent = int(candidates[cloud]), sampler.extents[cloud]
            threshold, agreeing = needed[extent], int(votes[candidate])
            proved = exceeds(threshold, agreeing, seen, alpha)
            if proved or _is_hopeless(threshold, agreeing, seen, procedure):
                bounds, cost = Bounds.from_top(threshold if proved else 0.0), procedure.selection_samples + seen
                certificates[cloud] = Certificate(
                    smoothing, procedure, candidate, _by_class(votes), bounds, extent, cost
                )
        if len(certificates) == len(sampler.objects):
            break
    return [certificates[cloud] for cloud in sampler.objects]


def _is_hopeless(threshold: float, agreeing: int, seen: int, procedure: Procedure) -> bool:
    best_case = agreeing + procedure.samples - seen
    unlikely = upper_bound(agreeing, seen, _FUTILITY) < threshold
    return unlikely or not exceeds(threshold, best_case, procedure.samples, procedure.alpha)


def _looks_an_eighth_apart(samples: int) -> Iterator[int]:
    """The test is valid however often it is asked. Asking at fixed counts keeps results apart from batch sizes."""
    seen = 0
    while seen < samples:
        seen = min(seen + max(_FIRST_LOOK, seen // 8), (seen // BLOCK + 1) * BLOCK, samples)
        yield seen


def predict(sampler: Sampler, smoothing: Smoothing, procedure: Procedure) -> list[Prediction]:
    """Answer as soon as the top class beats the runner-up in a binomial test. The looks share α equally."""
    looks = prediction_looks(procedure)
    poll, predictions = sampler.start_poll(smoothing, procedure.samples), dict[int, Prediction]()
    undecided = list(sampler.objects)
    for seen in looks:
        for cloud, counts in zip(undecided, poll.votes_after(seen, undecided)):
            leader, votes = int(counts.argmax()), _by_class(counts)
            decided = class_wins(votes[leader], rival_votes(votes, leader), procedure.alpha / len(looks))
            predictions[cloud] = Prediction(leader if decided else None, votes)
        undecided = [cloud for cloud in undecided if predictions[cloud].prediction is None]
        if not undecided:
            break
    return [predictions[cloud] for cloud in sampler.objects]


def prediction_looks(procedure: Procedure) -> list[int]:
    """16, 32, 64, ... and all the samples, without the looks at which not even a unanimous vote would decide."""
    samples, alpha = procedure.samples, procedure.alpha
    if not class_wins(samples, 0, alpha):
        least = math.ceil(math.log2(2 / alpha))
        raise WarpcertError(f"{samples} samples cannot decide anything at α = {alpha:g}; at least {least} are needed")
    early = [_FIRST_LOOK << power for power in range(32) if _FIRST_LOOK << power < samples]
    return [*(seen for seen in early if class_wins(seen, 0, alpha / (len(early) + 1))), samples]


def _by_class(counts: np.ndarray) -> dict[int, int]:
    return {label: count for label, count in enumerate(counts.tolist()) if count}
