"""One object's search: the boxes of parameters that are still open, nearest to zero first."""

from typing import NamedTuple

import numpy as np

#: A bound's shortfall grows with about the third power of a box's width. Assuming more cuts too coarsely at worst,
#: which costs one more round; assuming less multiplies the boxes.
_GROWTH = 4
_MOST_PIECES = 16


class Boxes(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    #: (boxes, classes): the rivals that no enclosing box has ruled out.
    rivals: np.ndarray
    #: Float32 is too coarse for this box.
    exact: np.ndarray

    def rows(self, chosen: np.ndarray | slice) -> "Boxes":
        return Boxes._make(column[chosen] for column in self)

    @classmethod
    def joined(cls, parts: list["Boxes"]) -> "Boxes":
        return cls._make(np.concatenate(columns) for columns in zip(*parts))

    def distances(self) -> np.ndarray:
        """Of each box's nearest point from zero, by the largest parameter."""
        return np.maximum(self.low, -self.high).max(1).clip(min=0)

    def within(self, reach: float) -> "Boxes":
        near = self.rows(self.distances() <= reach)
        return near._replace(low=near.low.clip(min=-reach), high=near.high.clip(max=reach))

    def split(self, shortfall: np.ndarray, sensitivity: np.ndarray) -> tuple["Boxes", np.ndarray]:
        """Cut each box into as many pieces as should prove it, along the axes that move the points most.

        `shortfall` is what the bound lost, over the true margin. Also returns each piece's parent.
        """
        cuts = _cuts((self.high - self.low) * sensitivity, shortfall)
        counts = cuts.prod(1)
        parents = np.repeat(np.arange(len(counts)), counts)
        # A piece's number among its siblings, written with a digit for each axis, is its place on that axis.
        number = np.arange(len(parents)) - np.repeat(counts.cumsum() - counts, counts)
        pieces, cuts = self.rows(parents), cuts[parents]
        place = number[:, None] // (cuts.cumprod(1) // cuts) % cuts

        def edge(step: np.ndarray) -> np.ndarray:  # Neighbours compute their common edge alike, so no gap opens.
            inner = np.minimum(pieces.low + (pieces.high - pieces.low) * (step / cuts), pieces.high)
            return np.where(step == cuts, pieces.high, inner)

        return pieces._replace(low=edge(place), high=edge(place + 1)), parents


def _cuts(motion: np.ndarray, shortfall: np.ndarray) -> np.ndarray:
    """Into how many pieces to cut each box along each axis, given how far that axis moves the points."""
    allowed = motion.sum(1) / np.maximum(shortfall, 1.1) ** (1 / _GROWTH)
    cuts = np.ones(motion.shape, np.int64)
    while True:
        remaining = motion / cuts
        needy = (remaining.sum(1) > allowed) & (cuts.prod(1) < _MOST_PIECES)
        if not needy.any():
            return cuts
        cuts[needy, remaining[needy].argmax(1)] += 1
