"""What the verifier is asked, and what it answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from warpcert import assumptions
from warpcert.deformations import Deformation, deformation_for
from warpcert.errors import WarpcertError, require_between, whole_number
from warpcert.units import number, pieces
from warpcert.verification.derivatives import derivative_bounds

MAX_PARAMETERS = 4
DEFAULT_BUDGET = 20_000
DEFAULT_TOLERANCE = 0.001
Range = tuple[float, float]


def _unmoved(x: Any, y: Any, z: Any, zero: Any) -> tuple[Any, Any, Any]:
    return x + zero, y, z


#: Stands in where jitter is asked for alone. Its one parameter stays at zero, and is never shown.
STILL = Deformation("jitter", _unmoved, ("unused",), unit="length")


@dataclass(frozen=True)
class Question:
    deformation: Deformation
    #: One for each parameter.
    ranges: tuple[Range, ...]
    #: Set to enclose the robust radius within this; None to stop at the first counterexample.
    tolerance: float | None
    #: The most boxes to bound for one object.
    budget: int
    #: How far every point may also move, after the deformation.
    jitter: float = 0.0

    @classmethod
    def of(
        cls,
        deformation: str | Deformation | None,
        bound: Any = None,
        tolerance: float | str = DEFAULT_TOLERANCE,
        budget: int = DEFAULT_BUDGET,
        jitter: float | str | None = None,
    ) -> "Question":
        budget, moved = whole_number("budget", budget, 1, 10**7), 0.0 if jitter is None else number(jitter, "length")
        require_between("jitter", moved, 0, 1000)
        if deformation is None:
            if not moved or bound is not None:
                raise WarpcertError("verify needs a deformation, or else a positive jitter and no bound")
            return cls(STILL, (), None, budget, moved)
        deformation = deformation_for(deformation)
        if deformation.per_point or len(deformation.parameters) > MAX_PARAMETERS:
            raise WarpcertError(
                f"verify takes at most {MAX_PARAMETERS} parameters, and {deformation.name} has more; use certify"
            )
        derivative_bounds(deformation, torch.ones(1, 1, 3), torch.ones(1, len(deformation.parameters)))  # Or refuses.
        assumptions.check_deformation(deformation, [0.1])
        if bound is not None:
            return cls(deformation, _ranges(deformation, bound), None, budget, moved)
        require_between("tolerance", number(tolerance), 1e-5, 1)
        limit = math.pi if deformation.unit == "rad" else 1.0
        return cls(deformation, _ranges(deformation, limit), number(tolerance), budget, moved)


def _ranges(deformation: Deformation, bound: Any) -> tuple[Range, ...]:
    """One range for all parameters, one for each, or one for each part. A range is b, (low, high) or `low:high`."""
    owners = [part for part in deformation.components for _ in part.parameters]
    given = pieces(bound)
    # A tuple of two numbers is a range. So is a list of two where there is one parameter, since TOML has no tuples.
    is_pair = len(given) == 2 and not isinstance(bound, str) and all(len(_ends(item)) == 1 for item in given)
    if is_pair and (isinstance(bound, tuple) or len(owners) == 1):
        given = [given]
    if len(given) == 1:
        given *= len(owners)
    elif len(given) == len(deformation.parts):
        given = [item for item, part in zip(given, deformation.parts) for _ in part.parameters]
    if len(given) != len(owners):
        raise WarpcertError(
            f"{deformation.name} takes one bound, or one for each of {', '.join(deformation.parameters)}"
        )
    return tuple(map(_range, given, owners))


def _ends(item: Any) -> list[Any]:
    return item.split(":") if isinstance(item, str) else pieces(item)


def _range(item: Any, part: Deformation) -> Range:
    ends = [number(end, part.unit) for end in _ends(item)]
    if len(ends) == 1:
        ends.insert(0, -ends[0])
    if len(ends) != 2 or not -1000 <= ends[0] <= ends[1] <= 1000:
        raise WarpcertError(f"{item!r} is not a range; write a positive bound such as 15deg, or low:high, up to 1000")
    if part.rotation and max(map(abs, ends)) > 2 * math.pi + 1e-3:
        raise WarpcertError(f"{item!r} is in radians, and more than a full turn; for degrees write it like 15deg")
    return ends[0], ends[1]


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
    #: Under jitter, how the counterexample then moves each point: (points, 3), each no longer than the jitter.
    counterexample_moves: Tensor | None = field(default=None, compare=False, repr=False)

    @property
    def counterexample_bound(self) -> float | None:
        """The robust radius lies between `proved_bound` and this."""
        return None if self.counterexample is None else float(np.abs(self.counterexample).max(initial=0))

    @property
    def proved_ranges(self) -> list[Range] | None:
        clipped = [(max(low, -self.proved_bound), min(high, self.proved_bound)) for low, high in self.ranges]
        nearest = max((max(low, -high, 0.0) for low, high in self.ranges), default=0.0)
        return clipped if self.status == "proved" or self.proved_bound > nearest else None
