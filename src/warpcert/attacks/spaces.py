"""Where a search looks. Every change is a direction and a size, so one search serves deformations and point edits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from warpcert.attacks.changes import Edit
from warpcert.deformations import Deformation
from warpcert.features import Features
from warpcert.smoothing.noises import LogProfile, Noise

#: Up to this many parameters, a search needs no gradients.
FEW = 4
#: No search goes farther than this, in object radii or plain numbers; half a turn ends a rotation, and two a twist.
_FARTHEST = 4.0
_POINTS_AT_ONCE = 2**20
#: At most this many points stand for a large scan.
_SAMPLE = 4096
_ORDERS = {"l1": 1.0, "box": math.inf}


class Space(ABC):
    dimensions: int
    #: The sizes that are searched.
    smallest: float
    largest: float
    differentiable = False

    def __init__(self, points: Tensor) -> None:
        self.points, self.sample = points, points[:: len(points) // _SAMPLE + 1].contiguous()
        self.centre = self.sample[:, :3].mean(0)
        self.radius = float((self.sample[:, :3] - self.centre).norm(dim=1).max()) or 1.0

    def random(self, generator: np.random.Generator, count: int) -> Tensor:
        return self.unit(torch.from_numpy(generator.standard_normal((count, self.dimensions))))

    def starts(self, generator: np.random.Generator, count: int) -> Tensor:
        return self.random(generator, count)

    def unit(self, directions: Tensor) -> Tensor:
        return directions

    @abstractmethod
    def clouds(self, directions: Tensor, sizes: Tensor, choices: np.ndarray | None) -> Iterator[Tensor]:
        """In batches (changes, draws, points, channels): the rows that each draw's `choices` fall on, or all."""


class Edits(Space):
    """A direction is a place to add at, a place to delete around, or both. A size is a number of points."""

    smallest = 1.0

    def __init__(self, points: Tensor, kind: str) -> None:
        super().__init__(points)
        self.adds, self.deletes = kind != "deleted", kind != "added"
        self.dimensions = 3 * (self.adds + self.deletes)
        self.largest = float(len(points) - self.deletes)

    def edit(self, direction: Tensor, size: float) -> Edit:
        """Outliers do most harm, so places to add at are spread from inside the object to far outside it."""
        count, at, near = math.ceil(size - 1e-9), direction[:3] * direction[:3].square().sum(), direction[-3:]
        places = [tuple((self.centre + self.radius * place).tolist()) for place in (at, near)]
        adding, deleting = (count, places[0]), (count, places[1])
        return Edit(*(adding if self.adds else (0, ())), *(deleting if self.deletes else (0, ())))

    def clouds(self, directions: Tensor, sizes: Tensor, choices: np.ndarray | None) -> Iterator[Tensor]:
        for direction, size in zip(directions, sizes.tolist()):
            edit = self.edit(direction, size)
            yield (edit(self.points)[None] if choices is None else self._drawn(edit, choices))[None]

    def _drawn(self, edit: Edit, choices: np.ndarray) -> Tensor:
        """The sample is edited in proportion, so the cost does not grow with a scan. One row stands for all added."""
        kept, deleted = len(self.points) - edit.deleted, edit.deleted * len(self.sample) // len(self.points)
        edited = edit._replace(added=min(edit.added, 1), deleted=deleted)(self.sample)
        rows = choices * (kept + edit.added) * ((len(self.sample) - deleted) / kept)
        return edited[torch.from_numpy(rows).long().clamp(max=len(edited) - 1)]


class Measure(NamedTuple):
    """How one part of a deformation is searched."""

    norm: str
    #: Which of its parameters move.
    used: tuple[bool, ...]
    #: Its size at a direction's unit length.
    reach: float = 1.0

    @classmethod
    def of(cls, noise: Noise, normalises: bool) -> "Measure":
        part = noise.deformation
        used = [place < len(part.parameters) - part.undone * normalises for place in range(len(part.parameters))]
        # This noise measures the slope alone, which b sets by itself.
        return cls(noise.norm, (False, True) if isinstance(noise, LogProfile) else tuple(used))


@dataclass(frozen=True)
class Shape:
    """The set of parameters whose size is 1."""

    measures: Sequence[Measure]
    #: The parts' sizes add in squares; otherwise the largest counts.
    is_round: bool = True
    #: Parameters are kept inside these, from the first on.
    ranges: Sequence[tuple[float, float]] = ()


class Deformations(Space):
    """A direction has a number for each parameter that moves, and is of length 1 in its `Shape`."""

    differentiable = True

    def __init__(
        self, points: Tensor, deformation: Deformation, shape: Shape, largest: float | None, features: Features
    ) -> None:
        super().__init__(points)
        self.deformation, self.shape, self.features = deformation, shape, features
        pairs = zip(deformation.components, shape.measures, strict=True)
        self.parts = [(part, measure, len(points) if part.per_point else 1) for part, measure in pairs]
        self.used = torch.cat([torch.tensor(own.used).repeat(copies) for _, own, copies in self.parts])
        self.widths = [sum(own.used) * copies for _, own, copies in self.parts]
        self.dimensions = sum(self.widths)
        ends = [self._end(part, own) / own.reach for part, own, _ in self.parts if any(own.used)] or [1.0]
        self.largest = largest or max(ends)
        self.smallest = min(*ends, self.largest) / 1000

    def _end(self, part: Deformation, measure: Measure) -> float:
        if part.unit == "rad":
            return math.pi if part.rotation else 4 * math.pi
        in_all = math.sqrt(len(self.points)) if part.per_point and measure.norm == "l2" else 1.0
        return _FARTHEST * (self.radius * in_all if part.unit == "length" else 1.0)

    def starts(self, generator: np.random.Generator, count: int) -> Tensor:
        """Each parameter alone, both ways and alike for all points, and then random directions."""
        blocks = [torch.eye(sum(own.used), dtype=torch.float64).repeat(1, copies) for _, own, copies in self.parts]
        axes = self.unit(torch.block_diag(*blocks))
        others = 0 if self.dimensions == 1 else max(0, count - 2 * len(axes))
        return torch.cat([axes, -axes, self.random(generator, others)])

    def _by_part(self, directions: Tensor) -> list[tuple[Tensor, str]]:
        pieces = zip(directions.split(self.widths, 1), self.shape.measures)
        return [(piece, measure.norm) for piece, measure in pieces if piece.shape[1]]

    def unit(self, directions: Tensor) -> Tensor:
        lengths = torch.stack([_length(*own) for own in self._by_part(directions)], 1)
        total = lengths.norm(dim=1) if self.shape.is_round else lengths.amax(1)
        return directions / total.clamp(min=1e-300)[:, None]

    def steepest(self, slopes: Tensor) -> Tensor:
        """The directions that gain most from these gradients."""
        best = [(_steepest(slope, norm), slope) for slope, norm in self._by_part(slopes)]
        if self.shape.is_round:
            return self.unit(torch.cat([own * (own * slope).sum(1, keepdim=True) for own, slope in best], 1))
        return torch.cat([own for own, _ in best], 1)

    def parameters(self, directions: Tensor, sizes: Tensor) -> Tensor:
        reaches = directions.new_tensor([own.reach for own in self.shape.measures])
        moving = directions * sizes[:, None] * reaches.repeat_interleave(torch.tensor(self.widths))
        parameters = moving.new_zeros(len(moving), len(self.used)).masked_scatter(self.used, moving)
        if not self.shape.ranges:
            return parameters
        low, high = parameters.new_tensor(self.shape.ranges).T
        return torch.cat([parameters[:, : len(low)].clamp(low, high), parameters[:, len(low) :]], 1)

    def clouds(self, directions: Tensor, sizes: Tensor, choices: np.ndarray | None) -> Iterator[Tensor]:
        """Only the rows that are taken are deformed, so the cost does not grow with a scan."""
        count = len(self.points)
        rows = torch.arange(count)[None] if choices is None else torch.from_numpy(choices * count).long()
        clean, batch = self.points[rows], max(1, _POINTS_AT_ONCE // rows.numel())
        for parameters in self.parameters(directions, sizes).split(batch):
            pieces = parameters.split([part.size(count) for part, _, _ in self.parts], 1)
            taken = [
                piece.unflatten(1, (copies, -1))[:, rows if part.per_point else 0 * rows[:, :1]].flatten(2)
                for piece, (part, _, copies) in zip(pieces, self.parts)
            ]
            clouds = self.deformation(clean.expand(len(parameters), *clean.shape), torch.cat(taken, 2), self.features)
            # A user's function may be undefined far out, and nothing is found there.
            yield clouds.where(clouds.float().isfinite().flatten(2).all(2)[..., None, None], clean)


def _length(values: Tensor, norm: str) -> Tensor:
    if norm == "each":
        return values.unflatten(1, (-1, 3)).norm(dim=2).amax(1)
    return torch.linalg.vector_norm(values, _ORDERS.get(norm, 2.0), 1)


def _steepest(slopes: Tensor, norm: str) -> Tensor:
    if norm == "each":
        return nn.functional.normalize(slopes.unflatten(1, (-1, 3)), dim=2, eps=1e-300).flatten(1)
    return slopes.sign() if norm == "box" else slopes / _length(slopes, norm).clamp(min=1e-300)[:, None]
