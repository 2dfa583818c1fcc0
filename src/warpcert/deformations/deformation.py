"""A deformation is pure geometry, with a declaration of what measures it and which noise certifies it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from warpcert.errors import WarpcertError
from warpcert.features import Features, GivenFeatures, checked_features, described, width_of
from warpcert.units import Unit, shared_unit

if TYPE_CHECKING:
    from torch import Tensor

#: `(x, y, z, *parameters) -> (x, y, z)`, written with arithmetic that broadcasts.
Geometry = Callable[..., tuple[Any, Any, Any]]


class Alone(NamedTuple):
    """The noise that certifies a deformation by itself, and the σ that are swept unless others are given."""

    noise: str
    grid: tuple[float, ...] = (0.1, 0.2, 0.3, 0.4, 0.6, 0.8)


class AsPart(NamedTuple):
    """How a deformation is certified together with others. They must share a family, and differ in their roles."""

    noise: str
    typical_sigma: float
    role: str
    families: frozenset[str]


@dataclass(frozen=True)
class Deformation:
    name: str
    geometry: Geometry
    parameters: tuple[str, ...]
    unit: Unit = "ratio"
    #: Deforming by δ and then by ε equals deforming by δ + ε.
    additive: bool = False
    #: Every point has parameters of its own.
    per_point: bool = False
    parts: tuple["Deformation", ...] = ()
    #: Its size is an angle of rotation, so that π covers all of it.
    rotation: bool = False
    #: What its size is measured in, where `unit` alone would mislead.
    measure: str = ""
    noise: Alone = Alone("gaussian")
    #: What 3DeformRS uses, where that differs.
    paper_noise: Alone | None = None
    as_part: AsPart | None = None
    #: It moves the same whatever the origin, up to a translation. Other deformations need an axis and a unit of height.
    needs_no_frame: bool = False
    #: Centring and scaling a cloud undo this many of its last parameters.
    undone: int = 0

    def size(self, points: int) -> int:
        """How many parameters deform a cloud of this many points."""
        return sum(len(part.parameters) * (points if part.per_point else 1) for part in self.components)

    def __call__(self, points: Any, parameters: Any, features: GivenFeatures = None) -> "Tensor":
        """Deform clouds. The leading axes broadcast, and gradients flow to both arguments.

        Args:
            points: (..., N, 3), as a tensor or an array.
            parameters: (..., size), with angles in radians.
            features: What the columns after the third are. Normals turn with the surface, and the others stay.
        """
        import torch  # Not at the top: reading a run needs the declarations, and no PyTorch.

        points, features = torch.as_tensor(points), checked_features(features)
        if points.shape[-1] != width_of(features):
            raise WarpcertError(f"a cloud has shape {described(features)}, not {tuple(points.shape[-2:])}")
        points = points if points.is_floating_point() else points.double()
        parameters = torch.atleast_1d(torch.as_tensor(parameters, dtype=points.dtype, device=points.device))
        size = self.size(points.shape[-2])
        if parameters.shape[-1] != size:
            raise WarpcertError(f"{self.name} takes {size} parameters, not {parameters.shape[-1]}")
        if self.parts:
            for part, own in zip(
                self.parts, parameters.split([part.size(points.shape[-2]) for part in self.parts], -1)
            ):
                points = part(points, own, features)
            return points
        if features:
            return self.carry(points, features, lambda coordinates: self(coordinates, parameters))
        values = parameters.unflatten(-1, (-1, len(self.parameters))).unbind(-1)
        # Copies, since a user's function may change its arguments in place.
        arguments = [argument.clone() for argument in (*points.unbind(-1), *values)]
        return torch.stack(torch.broadcast_tensors(*self.geometry(*arguments)), -1)

    def carry(self, clouds: "Tensor", features: Features, move: Callable[["Tensor"], "Tensor"]) -> "Tensor":
        """Apply a motion of this kind, such as its noise, to clouds whose features must follow."""
        from warpcert.deformations.normals import carried

        return carried(clouds, features, move, affine=self.needs_no_frame, per_point=self.per_point)

    def behaviour(self) -> tuple[float, ...]:
        """Digests of what it does, near and far, so that a changed function is not taken for the old one."""
        steps = np.arange(1.0, 13)
        cloud, parameters = np.sin(steps).reshape(4, 3), 0.3 * np.cos(np.arange(1.0, self.size(4) + 1))
        scales = [(1, 1), (1, -1), (1, 0.03), (1, 20), (1, -20), (1, 1000), (1000, 1)]
        moved = [self(size * cloud, reach * parameters).nan_to_num(0, 0, 0).numpy() for size, reach in scales]
        return tuple(float(points.ravel() @ np.sqrt(steps)) for points in moved)

    @property
    def components(self) -> tuple["Deformation", ...]:
        """The parts of a composition, or else itself."""
        return self.parts or (self,)


def compose(parts: Sequence[Deformation]) -> Deformation:
    """The parts applied in order. The parameters are theirs, one part after another."""
    names = [part.name for part in parts]
    if len(set(names)) < len(names):
        raise WarpcertError(f"cannot compose {'+'.join(names)}: a part is repeated")
    return Deformation(
        name="+".join(names),
        geometry=_InOrder(tuple(parts)),
        parameters=tuple(f"{part.name} {name}" for part in parts for name in part.parameters),
        unit=shared_unit(part.unit for part in parts),
        per_point=any(part.per_point for part in parts),
        parts=tuple(parts),
        needs_no_frame=all(part.needs_no_frame for part in parts),
    )


@dataclass(frozen=True)
class _InOrder:
    parts: tuple[Deformation, ...]

    def __call__(self, x: Any, y: Any, z: Any, *values: Any) -> tuple[Any, Any, Any]:
        for part in self.parts:
            count = len(part.parameters)
            x, y, z = part.geometry(x, y, z, *values[:count])
            values = values[count:]
        return x, y, z
