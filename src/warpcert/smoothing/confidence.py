"""From votes to bounds on class probabilities. Each fails with probability at most α."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from scipy import special

#: The two-class bound spends this share of α on the rivals, and the rest on the top class.
RIVAL_SHARE = 0.1


class Bounds(NamedTuple):
    #: A lower bound on the top class's probability.
    top: float
    #: An upper bound on every other class's.
    rival: float

    @classmethod
    def from_top(cls, top: float) -> "Bounds":
        return cls(top, 1 - top)


def rival_votes(votes: Mapping[int, int], candidate: int) -> int:
    return max((count for label, count in votes.items() if label != candidate), default=0)


def lower_bound(votes: int, samples: int, alpha: float) -> float:
    """One-sided Clopper-Pearson."""
    return float(special.betaincinv(votes, samples - votes + 1, alpha)) if votes else 0.0


def upper_bound(votes: int, samples: int, alpha: float) -> float:
    return 1 - lower_bound(samples - votes, samples, alpha)


@lru_cache(2**16)
def bounds_from_votes(votes: int, rivals: int, samples: int, alpha: float, protocol: str) -> Bounds:
    """`rivals` is the largest other count. It is at least the likeliest rival's, so one bound covers them all."""
    if protocol == "paper":
        return Bounds.from_top(lower_bound(votes, samples, alpha))
    top = lower_bound(votes, samples, alpha * (1 - RIVAL_SHARE))
    return Bounds(top, min(upper_bound(rivals, samples, alpha * RIVAL_SHARE), 1 - top))


def exceeds(threshold: float, votes: int, samples: int, alpha: float) -> bool:
    """An anytime-valid test that the vote probability is above `threshold`: it may be asked after every draw.

    The likelihood ratio, mixed over Jeffreys' prior on (threshold, 1), is a supermartingale whenever the probability
    is at most the threshold. By Ville's inequality it then ever reaches 1/α with probability at most α.
    """
    if votes <= threshold * samples:
        return False
    misses = samples - votes
    mixture = _log_beta_tail(votes + 0.5, misses + 0.5, threshold) - _log_beta_tail(0.5, 0.5, threshold)
    return mixture - votes * math.log(threshold) - misses * math.log1p(-threshold) >= -math.log(alpha)


def _log_beta_tail(a: float, b: float, start: float) -> float:
    return float(special.betaln(a, b)) + math.log(special.betaincc(a, b, start))


def class_wins(votes: int, rivals: int, alpha: float) -> bool:
    """The two-sided binomial test between the top two counts (Cohen, Rosenfeld and Kolter, 2019)."""
    return bool(2 * special.bdtr(rivals, votes + rivals, 0.5) <= alpha)


def boundary(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """Bisect to where `holds` stops being true. The result is `inside` or a point where it was seen to hold."""
    for _ in range(44):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside
