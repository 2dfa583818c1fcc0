"""Which of a tensor's elements belong to which cloud, point and channel.

A tensor's elements, in row-major order, count through a list of factors, as a number counts through its digits. A
reshape keeps that order, and so the list. The points may be split into several factors, since a pool takes them in any
order; the clouds and the channels may not.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from warpcert.checkpoints.graph.chain import Unreadable

Role = Literal["clouds", "points", "channels"]


class Factor(NamedTuple):
    role: Role
    size: int


Factors = tuple[Factor, ...]


def joined(axes: Iterable[Iterable[Factor]]) -> Factors:
    """Without factors of one, and with neighbouring points as one factor."""
    factors: list[Factor] = []
    for factor in (factor for axis in axes for factor in axis if factor.size > 1):
        if factors and factors[-1].role == factor.role == "points":
            factor = Factor("points", factors.pop().size * factor.size)
        factors.append(factor)
    return tuple(factors)


def by_axis(factors: Factors, shape: Sequence[int]) -> list[Factors]:
    """The factors that make up each axis."""
    waiting, axes = list(factors), []
    for size in shape:
        axis = []
        while size > 1:
            role, own = waiting.pop(0)
            if role == "points" and own > size and own % size == 0:
                waiting.insert(0, Factor(role, own // size))
                own = size
            if size % own:
                raise Unreadable("after a reshape that mixes clouds, points and channels")
            axis.append(Factor(role, own))
            size //= own
        axes.append(tuple(axis))
    return axes
