"""Points added to a scan and deleted from it, together with a deformation. A moved point is one of each."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from warpcert.smoothing.confidence import Bounds, boundary
from warpcert.smoothing.regions import Extent, Region


class Edits(NamedTuple):
    added: int = 0
    deleted: int = 0

    def leave_a_lead(self, lead: Callable[[Bounds], float], bounds: Bounds, extent: Extent) -> bool:
        """Only a draw that takes common points alone is known. `lead` is what the deformation leaves among those."""
        common = extent.scan_points - self.deleted
        if common < 1:
            return False
        before = (common / extent.scan_points) ** extent.points
        after = (common / (common + self.added)) ** extent.points
        if bounds.top - 1 + before <= bounds.rival:
            return False
        among_common = Bounds((bounds.top - 1 + before) / before, bounds.rival / before)
        return after * lead(among_common) > 1 - after


NO_EDITS = Edits()


class MostEdits(NamedTuple):
    """Each holds by itself, with no deformation."""

    added: int
    deleted: int
    moved: int


@lru_cache(2**14)
def most_edits(bounds: Bounds, extent: Extent) -> MostEdits:
    def most(edits: Callable[[int], Edits]) -> int:
        def fails(count: int) -> bool:
            return not edits(count).leave_a_lead(lambda own: own.top - own.rival, bounds, extent)

        return max(0, bisect_left(range(extent.scan_points + 1), True, key=fails) - 1)

    return MostEdits(
        added=most(lambda count: Edits(added=count)),
        deleted=most(lambda count: Edits(deleted=count)),
        moved=most(lambda count: Edits(count, count)),
    )


@dataclass(frozen=True)
class Edited(Region):
    """The part of a region that holds together with some edits."""

    region: Region
    edits: Edits
    depends_on_cloud = True

    def reaches(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> bool:
        return self.edits.leave_a_lead(lambda own: self.lead(sizes, own, extent), bounds, extent)

    def lead(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> float:
        """Among the draws that take common points alone."""
        return self.region.lead(sizes, bounds, extent)

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        def holds(radius: float) -> bool:
            return self.edits.leave_a_lead(lambda own: self.region.lead_in_ball(radius, own, extent), bounds, extent)

        return _largest(holds, self.region.radius(bounds, extent))

    def part_radii(self, bounds: Bounds, extent: Extent) -> list[float]:
        unedited = self.region.part_radii(bounds, extent)

        def along(part: int) -> Callable[[float], bool]:
            others = range(len(unedited))
            return lambda size: self.reaches([size if own == part else 0.0 for own in others], bounds, extent)

        return [_largest(along(part), radius) for part, radius in enumerate(unedited)]


def _largest(holds: Callable[[float], bool], most: float) -> float:
    return most if holds(most) else boundary(holds, 0.0, most)


def with_edits(region: Region, edits: Edits) -> Region:
    return Edited(region, edits) if any(edits) else region
