"""Keeps the votes those of the user's network, however a shortcut errs on the job at hand.

For each object:

1. The first draws to reach a shortcut go through the reference too. That shows how far it moves a margin.
2. A shortcut is trusted only with margins several times the largest move seen. Closer draws go to the next backend,
   or straight to the reference if they are a handful.
3. One trusted draw in 64, chosen by its key, is redone by the reference. On a flip, or a move near the tolerance, the
   object has failed, and all its votes must be cast again without the fastest shortcut.

All of that depends on the object and its draws alone, not on what shares their batches.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from warpcert.inference.backends import Backend

CALIBRATION_DRAWS = 16
#: A power of two.
SPOT_CHECK = 64
#: So few draws do not repay the calibration of a slower shortcut.
_HANDFUL = 2 * CALIBRATION_DRAWS
_SAFETY = 4.0
_NEAR_TOLERANCE = 0.75
#: A move is measured between the leading class and its nearest rivals: the others cannot take the lead.
_CONTENDERS = 4


class Request(NamedTuple):
    """Draws to vote on. Each object's are together, in their order."""

    owners: np.ndarray
    keys: np.ndarray
    #: The logits of some rows, by some backend. The noisy clouds are made there, a batch at a time.
    logits: Callable[[Backend, np.ndarray], np.ndarray]


class Audit:
    def __init__(self, backends: Sequence[Backend], objects: int) -> None:
        """`backends` run from the fastest to the reference."""
        *self.shortcuts, self.reference = backends
        #: (shortcuts, objects): the draws that each was measured on, and the margin that it is trusted with.
        self.calibrated = np.zeros((len(self.shortcuts), objects), np.int64)
        self.tolerances = np.zeros((len(self.shortcuts), objects))
        self.failed = np.zeros(objects, bool)

    def votes(self, request: Request) -> np.ndarray:
        votes, waiting = np.full(len(request.keys), -1), np.arange(len(request.keys))
        for rung, shortcut in enumerate(self.shortcuts):
            if len(waiting) and self.calibrated[rung].min() < CALIBRATION_DRAWS:
                self._calibrate(rung, request, waiting, votes)
            self._take_shortcut(shortcut, self._trusted_margins(rung), request, waiting[votes[waiting] < 0], votes)
            waiting = waiting[votes[waiting] < 0]
        if len(waiting):
            votes[waiting] = request.logits(self.reference, waiting).argmax(1)
        return votes

    def precision(self, owner: int) -> str:
        """Of the fastest backend that this object's votes may have come from."""
        usable = [own for own, tolerance in zip(self.shortcuts, self.tolerances[:, owner]) if tolerance < np.inf]
        return [*usable, self.reference][0].precision

    def _trusted_margins(self, rung: int) -> np.ndarray:
        return np.where(self.calibrated[rung] < CALIBRATION_DRAWS, np.inf, self.tolerances[rung])

    def _calibrate(self, rung: int, request: Request, waiting: np.ndarray, votes: np.ndarray) -> None:
        shortcut, tolerances = self.shortcuts[rung], self.tolerances[rung]
        rows = waiting[self._calibration_rows(rung, request.owners[waiting])]
        if not len(rows):
            return
        exact, owners = request.logits(self.reference, rows), request.owners[rows]
        votes[rows], leads = _leaders(exact)
        # Float32's own rounding may choose another neighbour on a later draw, though it did on none of these.
        share = max(self.reference.network.rounding_tolerance, shortcut.least_tolerance)
        least = share * np.abs(np.nan_to_num(exact, neginf=0)).max(1)
        np.maximum.at(tolerances, owners, np.maximum(_SAFETY * _moves(request.logits(shortcut, rows), exact), least))
        # Where even the clearest draw is too close to call, the shortcut is wrong or saves nothing.
        clearest = np.zeros(len(tolerances))
        np.maximum.at(clearest, owners, leads)
        hopeless = owners[clearest[owners] < tolerances[owners]]
        tolerances[hopeless] = np.inf
        if len(hopeless) and rung == 0:  # A later one is given nothing but close draws.
            shortcut.report_drop("is too coarse for some objects")

    def _calibration_rows(self, rung: int, owners: np.ndarray) -> np.ndarray:
        """Spread over each object's rows, since a sweep's are ordered by σ."""
        chosen = [np.empty(0, np.int64)]
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        for owner, start, count in zip(owners[starts].tolist(), starts.tolist(), np.diff(starts, append=len(owners))):
            wanted = min(count, CALIBRATION_DRAWS - self.calibrated[rung, owner])
            if wanted and (rung == 0 or count > _HANDFUL):
                chosen.append(start + count - 1 - np.arange(wanted) * count // wanted)
                self.calibrated[rung, owner] += wanted
        return np.concatenate(chosen)

    def _take_shortcut(
        self, shortcut: Backend, tolerances: np.ndarray, request: Request, waiting: np.ndarray, votes: np.ndarray
    ) -> None:
        rows = waiting[np.isfinite(tolerances)[request.owners[waiting]]]
        if not len(rows):
            return
        fast, tolerance = request.logits(shortcut, rows), tolerances[request.owners[rows]]
        leaders, leads = _leaders(fast)
        trusted = leads > tolerance
        votes[rows] = np.where(trusted, leaders, -1)
        # A block's keys count up in their high bits.
        checked = np.flatnonzero(trusted & ((request.keys[rows] >> 32) & (SPOT_CHECK - 1) == 0))
        if len(checked):
            exact = request.logits(self.reference, rows[checked])
            flipped = exact.argmax(1) != votes[rows[checked]]
            suspect = flipped | (_moves(fast[checked], exact) > _NEAR_TOLERANCE * tolerance[checked])
            self.failed[request.owners[rows[checked][suspect]]] = True
            if suspect.any():
                shortcut.report_drop("failed a spot check on some objects")


def _leaders(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The top class, and its margin: zero where a logit has overflowed. NumPy's `argmax` is faster than its `max`."""
    flat, leaders = logits.flatten(), logits.argmax(1)
    starts = np.arange(0, logits.size, logits.shape[1])
    first = flat[starts + leaders]
    flat[starts + leaders] = -np.inf
    second = flat[starts + flat.reshape(logits.shape).argmax(1)]
    with np.errstate(invalid="ignore"):
        return leaders, np.where(np.isfinite(first), first - second, 0)


def _moves(fast: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """For each cloud, the most that the shortcut moved the leader's margin over a contender or over its own choice."""
    contenders = np.column_stack([np.argsort(-exact, 1)[:, :_CONTENDERS], fast.argmax(1)])
    with np.errstate(invalid="ignore"):
        errors = np.take_along_axis(np.where(fast == exact, 0, fast - exact), contenders, 1)
        return np.nan_to_num(np.abs(errors - errors[:, :1]).max(1), nan=np.inf, posinf=np.inf)
