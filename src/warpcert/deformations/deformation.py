"""A deformation is pure geometry: points and parameters in, points out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from warpcert.errors import WarpcertError

#: `(x, y, z, *parameters) -> (x, y, z)`, written with arithmetic that broadcasts.
Geometry = Callable[..., tuple[Any, Any, Any]]
Unit = Literal["rad", "length", "ratio"]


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

    def size(self, points: int) -> int:
        """How many parameters deform a cloud of this many points."""
        return len(self.parameters) * (points if self.per_point else 1)

    def __call__(self, points: Any, parameters: Any) -> Tensor:
        """Deform `points` (..., N, 3) by `parameters` (..., size). The leading axes broadcast."""
        points = torch.as_tensor(points)
        points = points if points.is_floating_point() else points.double()
        parameters = torch.atleast_1d(torch.as_tensor(parameters, dtype=points.dtype, device=points.device))
        if parameters.shape[-1] != (size := self.size(points.shape[-2])):
            raise WarpcertError(f"{self.name} takes {size} parameters, not {parameters.shape[-1]}")
        values = parameters.unflatten(-1, (-1, len(self.parameters))).unbind(-1)
        return torch.stack(torch.broadcast_tensors(*self.geometry(*points.unbind(-1), *values)), -1)

    def signature(self) -> str:
        """A digest of what it does to one cloud, so that a changed function is not taken for the old one."""
        steps = torch.arange(1, 13, dtype=torch.float64)
        moved = self(steps.sin().view(4, 3), 0.3 * torch.arange(1, self.size(4) + 1, dtype=torch.float64).cos())
        return f"{float(moved.flatten() @ steps.sqrt()):.8g}"

    def check_additive(self) -> None:
        """Refuse a deformation whose parameters do not add, trying small and large ones on seeded clouds."""
        generator = torch.Generator().manual_seed(0)
        draw = partial(torch.randn, generator=generator, dtype=torch.float64)
        for scale in (0.0, 0.01, 0.3, 1.0, 3.0):
            points = draw(64, 16, 3)
            first, second = scale * draw(2, 64, self.size(16))
            stepwise, at_once = self(self(points, first), second), self(points, first + second)
            if not torch.allclose(stepwise, at_once if scale else points, rtol=1e-9, atol=1e-9):
                fault = "δ then ε differs from δ + ε" if scale else "zero parameters move the points"
                raise WarpcertError(f"{self.name} is declared additive, but {fault}")


def compose(parts: Sequence[Deformation]) -> Deformation:
    """The parts applied in order. The parameters are theirs, one part after another."""
    names = [part.name for part in parts]
    if len(set(names)) < len(names) or any(part.per_point for part in parts):
        raise WarpcertError(f"cannot compose {'+'.join(names)}: a part is repeated or has parameters per point")
    parameters = tuple(f"{part.name} {name}" for part in parts for name in part.parameters)
    unit: Unit = "rad" if all(part.unit == "rad" for part in parts) else "ratio"
    return Deformation("+".join(names), partial(_in_order, tuple(parts)), parameters, unit, parts=tuple(parts))


def _in_order(parts: Sequence[Deformation], x: Any, y: Any, z: Any, *values: Any) -> tuple[Any, Any, Any]:
    for part in parts:
        count = len(part.parameters)
        (x, y, z), values = part.geometry(x, y, z, *values[:count]), values[count:]
    return x, y, z
