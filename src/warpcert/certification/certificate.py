"""What was proved, and what was predicted."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from warpcert.certification.procedure import MAX_SAMPLES, Procedure
from warpcert.errors import WarpcertError
from warpcert.smoothing.confidence import Bounds, exceeds
from warpcert.smoothing.edits import MostEdits, most_edits, with_edits
from warpcert.smoothing.regions import Extent, Region
from warpcert.smoothing.smoothing import Smoothing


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
    #: Draws that this certificate added, selection included. The audit evaluates a few of them twice.
    evaluations: int
    #: The lowest that its votes were cast in, under the audit.
    precision: str = "float32"
    #: How the cloud was taken from its scan. `load_cloud(..., frame=...)` does the same to a deformed scan.
    frame: Any = field(default=None, compare=False, repr=False)

    @cached_property
    def radius(self) -> float:
        return self._region.radius(self.bounds, self.extent)

    @property
    def _region(self) -> Region:
        return with_edits(self.smoothing.region, self.procedure.edits)

    @property
    def most_edits(self) -> MostEdits | None:
        """For a whole scan, how many points may be `added`, `deleted` or `moved`: each by itself, undeformed."""
        if not self.smoothing.whole_scan:
            return None
        return most_edits(self.bounds, self.extent) if self.certified else MostEdits(0, 0, 0)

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
        names = [part.name for part in self.smoothing.deformation.components]
        return dict(zip(names, self._region.part_radii(self.bounds, self.extent)))

    @property
    def scan_radius(self) -> float | None:
        """For translation and point noise, the radius in the scan's own units."""
        deformation = self.smoothing.deformation
        if self.frame is None or deformation.unit != "length":
            return None
        if self.smoothing.whole_scan:
            return self.radius
        return self.frame.scan_length(self.radius, any(noise.sums_points for noise in self.smoothing.noises))

    def covers(self, parameters: Any, added: int = 0, deleted: int = 0) -> bool:
        """Is this deformation inside the certified set?

        Args:
            parameters: All of the deformation's parameters, or one size for each of its parts, in the radius's norm.
                An angle may be written as `10deg`.
            added: For a whole scan, points added anywhere at the same time.
            deleted: For a whole scan, points deleted at the same time.
        """
        return self.smoothing.covers(parameters, self.bounds, self.extent, self.smoothing.checked_edits(added, deleted))

    def __repr__(self) -> str:
        radius = math.floor(self.radius * 1e5) / 1e5
        claim = f"prediction={self.prediction}, radius={radius}, guarantee={self.guarantee!r}"
        return f"Certificate({self.smoothing.deformation.name}, {claim}, alpha={self.procedure.alpha})"


class Prediction(NamedTuple):
    #: None if the vote is too close to call.
    prediction: int | None
    votes: dict[int, int]
    precision: str = "float32"


def check_can_certify(smoothing: Smoothing, procedure: Procedure, extent: Extent) -> None:
    """Refuse settings under which even a unanimous vote would prove nothing, for a flat cloud of this size."""
    asked, region = procedure.radius, with_edits(smoothing.region, procedure.edits)
    flat = extent._replace(height=0.0, near_top=0.0)
    needed = region.needed_probability(asked, flat) if asked else 0.5

    def enough(samples: int) -> bool:
        if asked:
            return needed < 1 and exceeds(needed, samples, samples, procedure.alpha)
        bounds = smoothing.bounds(samples, 0, samples, procedure.alpha)
        return region.radius(bounds, flat) > 0

    if enough(procedure.samples):
        return
    goal = f"that radius with σ = {'+'.join(f'{sigma:g}' for sigma in smoothing.sigmas)}" if asked else "anything"
    if any(procedure.edits) and not enough(MAX_SAMPLES):
        raise WarpcertError(
            f"no number of samples certifies {goal} with those edits: too many draws of {extent.points:,} points from "
            f"{extent.scan_points:,} would take an edited one. Ask for less, or use a model with fewer --points"
        )
    if not enough(MAX_SAMPLES):
        raise WarpcertError(f"no number of samples certifies {goal}; use a larger σ or a smaller radius")
    least = bisect_left(range(MAX_SAMPLES), True, lo=procedure.samples, key=enough)
    raise WarpcertError(
        f"{procedure.samples:,} samples cannot certify {goal} at α = {procedure.alpha:g}; at least {least:,} are needed"
    )
