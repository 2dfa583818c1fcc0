"""How features follow a deformation: colour and intensity stay with their point, and a normal n goes to J⁻ᵀn."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpcert.features import NORMALS, Features, columns_of

#: Takes coordinates (..., N, 3) to where a deformation, or its noise, puts them.
Motion = Callable[[Tensor], Tensor]
_STEP = 2.0**-20


def carried(clouds: Tensor, features: Features, move: Motion, *, affine: bool, per_point: bool) -> Tensor:
    """The clouds, with all their columns, after a motion."""
    if not features:
        return move(clouds)
    points = clouds[..., :3]
    moved = move(points)
    columns = {feature: clouds[..., own] for feature, own in columns_of(features).items()}
    if NORMALS in features and not per_point:  # Noise on each point has no derivative, and leaves normals be.
        columns[NORMALS] = _turned(columns[NORMALS], _jacobian(points, move, affine))
    return torch.cat([moved, *(own.expand(*moved.shape[:-1], -1) for own in columns.values())], -1)


def _jacobian(points: Tensor, move: Motion, affine: bool) -> list[Tensor]:
    """Its three columns at each point."""
    axes = torch.eye(4, 3, dtype=points.dtype, device=points.device)
    if affine:  # Its images of the axes and the origin settle it.
        images = move(axes)
        return list((images[..., :3, :] - images[..., 3:, :]).split(1, -2))
    if torch.compiler.is_exporting():  # Derivatives cannot be exported. A deployed scan is in float64.
        return [(move(points + _STEP * axis) - move(points - _STEP * axis)) / (2 * _STEP) for axis in axes[:3]]
    with torch.inference_mode(False):
        points = points.clone()
        return [torch.func.jvp(move, (points,), (axis.expand_as(points).clone(),))[1] for axis in axes[:3]]


def _turned(normals: Tensor, jacobian: list[Tensor]) -> Tensor:
    """J⁻ᵀ is the matrix of cofactors over the determinant. A normal keeps its length."""
    a, b, c = jacobian
    cofactors = [torch.linalg.cross(*pair) for pair in ((b, c), (c, a), (a, b))]
    turned = sum(cofactor * normals[..., axis, None] for axis, cofactor in enumerate(cofactors))
    turned = turned * (a * cofactors[0]).sum(-1, keepdim=True).sign()
    lengths = [torch.linalg.vector_norm(own, dim=-1, keepdim=True) for own in (normals, turned)]
    return turned * (lengths[0] / lengths[1].clamp(min=1e-30))
