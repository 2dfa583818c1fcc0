"""What bounds on the class probabilities certify. docs/derivations.md proves each region."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from warpcert.smoothing.confidence import Bounds, boundary

#: Tapering's noise: its Taylor terms, how fast their scales fall, and the scale of the noise on each point.
TAYLOR_TERMS = 24
DECAY = 0.8
REMAINDER_NOISE = 0.001
_CELLS = 2048
_WEIGHTS = np.geomspace(1e-4, 20, 512)


class Extent(NamedTuple):
    """All that a region depends on in a cloud."""

    points: int
    #: The largest |z|.
    height: float
    #: The sum of (|z| / height) ^ (2K + 2): about how many points are near that height.
    near_top: float
    #: For a whole scan, how many points it has. Each draw takes `points` of them.
    scan_points: int = 0

    @classmethod
    def of_scan(cls, points: int, scan: tuple[int, float, float], framed: bool) -> "Extent":
        """From a frame's facts about its scan. A draw may take all its points at the top."""
        scan_points, own_height, framed_height = scan
        return cls(points, framed_height if framed else own_height, points, scan_points)

    @classmethod
    def of(cls, points: np.ndarray) -> "Extent":
        heights = np.abs(points[:, 2], dtype=np.float64)
        top = float(heights.max())
        return cls(len(points), top, float(((heights / (top or 1)) ** (2 * TAYLOR_TERMS + 2)).sum()))


class Region(ABC):
    """A set of deformations, given by a size for each part, that grows with the top class's lead."""

    #: What a run calls it.
    name: ClassVar[str]
    depends_on_cloud: ClassVar[bool] = False

    def radius(self, bounds: Bounds, extent: Extent) -> float:
        """Every deformation smaller than this is certified. Zero means abstain."""
        return _earned(self, bounds, self._relevant(extent)) if bounds.top > bounds.rival else 0.0

    @abstractmethod
    def earned(self, bounds: Bounds, extent: Extent) -> float:
        """The radius, given that the top class leads."""

    @abstractmethod
    def lead(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> float:
        """The least that the top class's probability exceeds a rival's by, after a deformation up to these sizes."""

    def lead_in_ball(self, radius: float, bounds: Bounds, extent: Extent) -> float:
        return self.lead([radius], bounds, extent)

    def part_radii(self, bounds: Bounds, extent: Extent) -> list[float]:
        """Each part's radius while the others are zero."""
        return [self.radius(bounds, extent)]

    def reaches(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> bool:
        """Are all deformations up to these sizes certified?"""
        return sizes[0] < self.radius(bounds, extent)

    def needed_probability(self, sizes: Sequence[float], extent: Extent) -> float:
        """The least top-class probability that certifies these sizes; 1 if none does."""
        return _needed_probability(self, tuple(sizes), self._relevant(extent))

    def _relevant(self, extent: Extent) -> Any:
        """Nothing where the cloud makes no difference: objects then share answers, and reading it by mistake fails."""
        return extent if self.depends_on_cloud else None


@lru_cache(2**16)
def _earned(region: Region, bounds: Bounds, extent: Extent) -> float:
    return region.earned(bounds, extent)


@lru_cache(2**10)
def _needed_probability(region: Region, sizes: tuple[float, ...], extent: Extent) -> float:
    return boundary(lambda top: top < 1 and region.reaches(sizes, Bounds.from_top(top), extent), 1.0, 0.5)


@dataclass(frozen=True)
class OnePart(Region):
    sigma: float


class Circle(OnePart):
    """Rotations, of which a radius of π is all."""

    def reaches(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> bool:
        radius = self.radius(bounds, extent)
        return sizes[0] < radius or radius == math.pi


def gaussian_budget(bounds: Bounds) -> float:
    """How far, in standard deviations, Gaussian noise can be shifted before a rival may tie."""
    return float(ndtri(bounds.top) - ndtri(bounds.rival)) / 2


def gaussian_lead(shift: float, bounds: Bounds) -> float:
    return float(ndtr(ndtri(bounds.top) - shift) - ndtr(ndtri(bounds.rival) + shift))


class Ball(OnePart):
    """The deformation shifts Gaussian noise, by its own parameters unless a subclass says otherwise."""

    name = "ball"

    def shift(self, size: float, extent: Extent) -> float:
        """How many standard deviations a deformation of this size moves the noise by, at most."""
        return size / self.sigma

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        return self.sigma * gaussian_budget(bounds)

    def lead(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> float:
        return gaussian_lead(self.shift(sizes[0], extent), bounds)

    def convex(self) -> "Ball":
        """A region inside this one whose squared shift is convex in the squared size."""
        return self


class PointBalls(Ball):
    """Every point moves by up to a distance, which shifts the noise on each of them."""

    name = "point-balls"
    depends_on_cloud = True

    def shift(self, size: float, extent: Extent) -> float:
        return size * math.sqrt(extent.points) / self.sigma

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        return super().earned(bounds, extent) / math.sqrt(extent.points)


class Free(Ball):
    """Normalising each draw undoes the deformation, so any size holds. Its radius is still that of its noise."""

    name = "free"

    def shift(self, size: float, extent: Extent) -> float:
        return 0.0

    def reaches(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> bool:
        return bounds.top > bounds.rival


class Cap(Circle, Ball):
    """Rotations about any axis: one by θ shifts a Gaussian quaternion by 2 sin(θ/4)."""

    name = "cap"

    def shift(self, size: float, extent: Extent) -> float:
        return 2 * math.sin(min(size, math.pi) / 4) / self.sigma

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        shift = self.sigma * gaussian_budget(bounds)
        return math.pi if shift > math.sqrt(2) else min(4 * math.asin(shift / 2), math.nextafter(math.pi, 0))

    def convex(self) -> Ball:
        return Ball(2 * self.sigma)  # 2 sin(θ/4) ≤ θ/2.


def _sum_of_powers(base: float, count: int) -> float:
    """From the first power to this one, in a form that stays accurate where `base` is near 1."""
    if base in (0, 1):
        return base * count
    return base * math.expm1(count * math.log(base)) / (base - 1)


class Taper(Ball):
    """Tapers up to a slope c, which adds log(1 + cz) to the noise's profile."""

    name = "taper"
    depends_on_cloud = True

    def shift(self, size: float, extent: Extent) -> float:
        tip = size * extent.height
        if max(size, tip) >= 1:
            return math.inf
        series = _sum_of_powers((size / DECAY) ** 2, TAYLOR_TERMS) * (DECAY / self.sigma) ** 2
        remainder = tip ** (TAYLOR_TERMS + 1) / ((TAYLOR_TERMS + 1) * (1 - tip) * REMAINDER_NOISE)
        return math.sqrt(series + extent.near_top * remainder**2)

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        budget = gaussian_budget(bounds)
        return boundary(lambda slope: self.shift(slope, extent) < budget, 0.0, 1.0)

    def reaches(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> bool:
        return self.shift(sizes[0], extent) < gaussian_budget(bounds)


class Diamond(OnePart):
    """The deformation shifts uniform noise, which moves no probability by more than ‖δ‖₁ / 2σ."""

    name = "diamond"

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        return self.sigma * (bounds.top - bounds.rival)

    def lead(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> float:
        return bounds.top - bounds.rival - sizes[0] / self.sigma


class Arc(Circle, Diamond):
    """Uniform noise on one angle. Wide noise overlaps itself around the circle, and can then certify every angle."""

    name = "arc"

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        radius = super().earned(bounds, extent)
        return math.pi if radius > 2 * (math.pi - self.sigma) else radius

    def lead(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> float:
        return super().lead([min(sizes[0], 2 * (math.pi - self.sigma))], bounds, extent)


class AffineBall(OnePart):
    """Affine maps, which reshape the noise as well as shift it. Two bounds hold on the same votes."""

    name = "affine-ball"

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        return max(self.path_radius(bounds), self.divergence_radius(bounds))

    def lead(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> float:
        if sizes[0] >= 1 or bounds.top <= bounds.rival:
            return -1.0
        return max(self.path_lead(sizes[0], bounds), self.divergence_lead(sizes[0], bounds))

    def path_radius(self, bounds: Bounds) -> float:
        """From the fastest that a class probability can change along the straight path to the attack."""
        return -math.expm1(-float(self._crossings(bounds)[1].sum()) / 2)

    def path_lead(self, size: float, bounds: Bounds) -> float:
        """Each class moves by whole cells, rounded towards the other."""
        (edges, lengths), path = self._crossings(bounds), -math.log1p(-size)
        fallen, risen = (np.searchsorted(np.cumsum(np.append(0, own)), path) for own in (lengths[::-1], lengths))
        return float(edges[_CELLS - fallen] - edges[risen]) if max(fallen, risen) <= _CELLS else -1.0

    def _crossings(self, bounds: Bounds) -> tuple[np.ndarray, np.ndarray]:
        """Cells of probability between the two bounds, and the least length of path that crosses each."""
        edges = ndtr(np.linspace(ndtri(bounds.rival), ndtri(bounds.top), _CELLS + 1))
        # 1 / slope is convex, so the midpoint rule errs on the safe side.
        mass = (edges[1:] + edges[:-1]) / 2
        variance = mass * (1 - mass)
        density = np.exp(-(ndtri(mass) ** 2) / 2) / math.sqrt(2 * math.pi)
        linear = np.minimum(density, np.sqrt(variance / (1 + 6 * self.sigma**2)))
        slope = linear / self.sigma + np.sqrt(6 * np.maximum(variance - linear**2, 0))
        return edges, np.diff(edges) / slope

    def divergence(self, size: float) -> float:
        """The most that a map of this size moves the noise by, in Kullback-Leibler divergence."""
        return size**2 / (2 * self.sigma**2) + 3 * (size**2 / 2 - size - math.log1p(-size))

    def divergence_radius(self, bounds: Bounds) -> float:
        """From the least divergence at which a rival can tie."""
        needed = -math.log1p(-((math.sqrt(bounds.top) - math.sqrt(bounds.rival)) ** 2))
        return boundary(lambda size: self.divergence(size) < needed, 0.0, 1.0)

    def divergence_lead(self, size: float, bounds: Bounds) -> float:
        """Donsker and Varadhan's bound holds at every weight, so the best of a few is safe."""
        moment = np.log1p(bounds.top * np.expm1(-_WEIGHTS) + bounds.rival * np.expm1(_WEIGHTS))
        return -float(((self.divergence(size) + moment) / _WEIGHTS).min())


@dataclass(frozen=True)
class Joint(Region):
    """Each part shifts a Gaussian noise of its own, so the shifts add in squares."""

    parts: tuple[Ball, ...]
    depends_on_cloud = True

    def shift(self, sizes: Sequence[float], extent: Extent) -> float:
        return math.hypot(*(part.shift(size, extent) for part, size in zip(self.parts, sizes)))

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        """An ℓ2 ball in the region. With convex parts, the largest one touches the edge on a part's axis."""
        costly = [part for part in self.parts if not isinstance(part, Free)] or self.parts
        return min(part.convex().radius(bounds, extent) for part in costly)

    def lead(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> float:
        return gaussian_lead(self.shift(sizes, extent), bounds)

    def lead_in_ball(self, radius: float, bounds: Bounds, extent: Extent) -> float:
        return gaussian_lead(max(part.convex().shift(radius, extent) for part in self.parts), bounds)

    def part_radii(self, bounds: Bounds, extent: Extent) -> list[float]:
        return [part.radius(bounds, extent) for part in self.parts]

    def reaches(self, sizes: Sequence[float], bounds: Bounds, extent: Extent) -> bool:
        return self.shift(sizes, extent) < gaussian_budget(bounds)


_ALL = (Ball, PointBalls, Free, Cap, Taper, Diamond, Arc, AffineBall)
REGIONS: dict[str, type[OnePart]] = {region.name: region for region in _ALL}


def region_of(names: Sequence[str], sigmas: Sequence[float]) -> Region:
    """From the name and the σ of each part's region."""
    parts = [REGIONS[name](sigma) for name, sigma in zip(names, sigmas, strict=True)]
    if len(parts) == 1:
        return parts[0]
    balls = tuple(part for part in parts if isinstance(part, Ball))
    assert len(balls) == len(parts), "only Gaussian shifts compose"
    return Joint(balls)
