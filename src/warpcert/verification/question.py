"""What the verifier is asked, and what it answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from warpcert.deformations import Deformation, deformation_for
from warpcert.errors import WarpcertError, require_between
from warpcert.naming import number, pieces
from warpcert.verification.derivatives import derivative_bounds

MAX_PARAMETERS = 4
DEFAULT_BUDGET = 20_000
DEFAULT_TOLERANCE = 0.001
Range = tuple[float, float]


@dataclass(frozen=True)
class Question:
    deformation: Deformation
    #: One for each parameter.
    ranges: tuple[Range, ...]
    #: Set to enclose the robust radius within this; None to stop at the first counterexample.
    tolerance: float | None
    #: The most boxes to bound for one object.
    budget: int

    @classmethod
    def of(
        cls,
        deformation: str | Deformation,
        bound: Any = None,
        tolerance: float | str = DEFAULT_TOLERANCE,
        budget: int = DEFAULT_BUDGET,
    ) -> "Question":
        deformation = deformation_for(deformation)
        if deformation.per_point or len(deformation.parameters) > MAX_PARAMETERS:
            raise WarpcertError(
                f"verify takes at most {MAX_PARAMETERS} parameters, and {deformation.name} has more; use certify"
            )
        derivative_bounds(deformation, torch.ones(1, 1, 3), torch.ones(1, len(deformation.parameters)))  # Or refuses.
        require_between("budget", budget, 1, 10**7)
        if bound is not None:
            return cls(deformation, _ranges(deformation, bound), None, budget)
        require_between("tolerance", number(tolerance), 1e-5, 1)
        limit = math.pi if deformation.unit == "rad" else 1.0
        return cls(deformation, _ranges(deformation, limit), number(tolerance), budget)


def _ranges(deformation: Deformation, bound: Any) -> tuple[Range, ...]:
    """One range for all parameters, one for each, or one for each part. A range is b, (low, high) or `low:high`."""
    count = len(deformation.parameters)
    given = pieces(bound)
    if count == 1 and len(given) == 2 and not isinstance(bound, str):
        given = [given]
    ranges = [_range(item) for item in given]
    if len(ranges) == 1:
        return tuple(ranges * count)
    if len(ranges) == len(deformation.parts):
        return tuple(own for own, part in zip(ranges, deformation.parts) for _ in part.parameters)
    if len(ranges) != count:
        raise WarpcertError(
            f"{deformation.name} takes one bound, or one for each of {', '.join(deformation.parameters)}"
        )
    return tuple(ranges)


def _range(item: Any) -> Range:
    ends = [number(end) for end in (item.split(":") if isinstance(item, str) else pieces(item))]
    low, high = (-ends[0], ends[0]) if len(ends) == 1 else ends[:2]
    if len(ends) > 2 or not -1000 <= low <= high <= 1000:
        raise WarpcertError(f"{item!r} is not a range; write a positive bound such as 15deg, or low:high, up to 1000")
    return low, high


@dataclass(frozen=True)
class Verdict:
    """Whether the network's `prediction`, right or wrong, holds over the ranges."""

    status: Literal["proved", "refuted", "unknown"]
    prediction: int
    ranges: Sequence[Range]
    #: The prediction holds wherever, inside the ranges, every parameter is smaller than this.
    proved_bound: float
    #: Parameters at which the network gives another class, that class, and the cloud there.
    counterexample: list[float] | None
    counterexample_class: int | None
    boxes: int
    counterexample_points: Tensor | None = field(default=None, compare=False, repr=False)

    @property
    def counterexample_bound(self) -> float | None:
        """The robust radius lies between `proved_bound` and this."""
        return None if self.counterexample is None else float(np.abs(self.counterexample).max())

    @property
    def proved_ranges(self) -> list[Range] | None:
        clipped = [(max(low, -self.proved_bound), min(high, self.proved_bound)) for low, high in self.ranges]
        nearest = max(max(low, -high, 0.0) for low, high in self.ranges)
        return clipped if self.status == "proved" or self.proved_bound > nearest else None
