"""What was asked, and what was proved."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from warpcert.errors import WarpcertError, require_between
from warpcert.smoothing import Bounds, Extent, Smoothing
from warpcert.smoothing.confidence import exceeds

MAX_SAMPLES = 10**9
#: A yes-or-no question needs only this many selection draws: it is lost anyway unless one class clearly leads.
_SEQUENTIAL_SELECTION = 24


@dataclass(frozen=True)
class Procedure:
    """How votes are drawn and judged. All of it is fixed before the first draw."""

    samples: int = 1000
    selection_samples: int = 100
    alpha: float = 0.001
    seed: int = 0
    #: Ask only whether this radius (one for each part of a composition) holds, and stop as soon as that is known.
    radius: tuple[float, ...] | None = None
    #: Reuse draws and their votes from one σ to the next.
    share: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.alpha < 1:
            raise WarpcertError(f"α must be between 0 and 1, not {self.alpha}")
        if not all(hasattr(count, "__index__") for count in (self.samples, self.selection_samples, self.seed)):
            raise WarpcertError("samples, selection samples and the seed must be whole numbers")
        require_between("samples", self.samples, 1, MAX_SAMPLES)
        require_between("selection samples", self.selection_samples, 1, MAX_SAMPLES)
        require_between("seed", self.seed, 0, 2**63)
        if self.radius:
            object.__setattr__(self, "selection_samples", min(self.selection_samples, _SEQUENTIAL_SELECTION))

    @property
    def stopping_rule(self) -> str:
        return "sequential" if self.radius else "fixed"

    def check_can_certify(self, smoothing: Smoothing) -> None:
        """Refuse settings under which even a unanimous vote would prove nothing."""
        # A flat cloud is the easiest one, so nothing is refused that some cloud could pass.
        threshold = smoothing.needed_probability(self.radius, Extent(1, 0.0, 0.0)) if self.radius else 0.5

        def enough(samples: int) -> bool:
            if self.radius:
                return threshold < 1 and exceeds(threshold, samples, samples, self.alpha)
            bounds = smoothing.bounds(samples, 0, samples, self.alpha)
            return bounds.top > bounds.rival

        if enough(self.samples):
            return
        goal = (
            f"that radius with σ = {'+'.join(f'{sigma:g}' for sigma in smoothing.sigmas)}"
            if self.radius
            else "anything"
        )
        if not enough(MAX_SAMPLES):
            raise WarpcertError(f"no number of samples certifies {goal}; use a larger σ or a smaller radius")
        needed = bisect_left(range(MAX_SAMPLES), True, lo=self.samples, key=enough)
        raise WarpcertError(
            f"{self.samples:,} samples cannot certify {goal} at α = {self.alpha:g}; at least {needed:,} are needed"
        )


@dataclass(frozen=True)
class Certificate:
    """With probability at least 1 − α, the smoothed classifier gives `prediction` for every deformation it `covers`."""

    smoothing: Smoothing
    procedure: Procedure
    #: The class that the selection draws chose, and the votes for each class among the fresh draws that followed.
    candidate: int
    votes: dict[int, int]
    bounds: Bounds
    extent: Extent
    #: Network evaluations that this certificate added, selection included.
    evaluations: int
    #: How the cloud was taken from its scan. `load_cloud(..., frame=...)` does the same to a deformed scan.
    frame: Any = field(default=None, compare=False, repr=False)

    @cached_property
    def radius(self) -> float:
        return self.smoothing.radius(self.bounds, self.extent)

    @property
    def certified(self) -> bool:
        """Whether anything was proved; if a radius was asked for, whether that was."""
        return self.radius > 0

    @property
    def prediction(self) -> int | None:
        return self.candidate if self.certified else None

    @property
    def guarantee(self) -> str:
        return self.smoothing.guarantee

    @property
    def p_lower(self) -> float:
        return self.bounds.top

    @property
    def samples(self) -> int:
        return sum(self.votes.values())

    @property
    def part_radii(self) -> dict[str, float]:
        """The radius of each part of a composition while the others are zero."""
        return self.smoothing.part_radii(self.bounds, self.extent)

    @property
    def scan_radius(self) -> float | None:
        """For translation and point noise, the radius in the scan's own units."""
        deformation = self.smoothing.deformation
        if self.frame is None or deformation.unit != "length":
            return None
        return self.frame.scan_length(self.radius, deformation.per_point)

    def covers(self, parameters: Any) -> bool:
        """Is the deformation with these parameters inside the certified set?"""
        return self.smoothing.covers(parameters, self.bounds, self.extent)

    def __repr__(self) -> str:
        claim = (
            f"prediction={self.prediction}, radius={math.floor(self.radius * 1e5) / 1e5}, guarantee={self.guarantee!r}"
        )
        return f"Certificate({self.smoothing.deformation.name}, {claim}, alpha={self.procedure.alpha})"
