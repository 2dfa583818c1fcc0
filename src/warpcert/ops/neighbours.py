"""Sampling and neighbour search. Ties go to the lower index, so a cloud's result never depends on its batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpcert.errors import WarpcertError
from warpcert.ops.devices import kernels
from warpcert.ops.linear import product

_PAIRS_AT_ONCE = {"cpu": 2**18, "cuda": 2**27}


def gather(values: Tensor, index: Tensor) -> Tensor:
    """Rows of `values` (batch, points, channels) at `index` (batch, ...)."""
    return values.flatten(0, 1).index_select(0, across_clouds(index, values.shape[1]).flatten()).view(*index.shape, -1)


def across_clouds(index: Tensor, points: int) -> Tensor:
    """Indices into each cloud, as indices into all the batch's points."""
    return (index.flatten(1) + points * torch.arange(len(index), device=index.device)[:, None]).view(index.shape)


def farthest_points(points: Tensor, count: int) -> Tensor:
    """Indices (batch, count) of a farthest-point sample that starts at point 0."""
    return kernels(points.device).farthest_points(points.detach().float().mT.contiguous(), count).to(points.device)


def nearest_neighbours(points: Tensor, count: int) -> Tensor:
    """Indices (batch, points, count) of each point's nearest points, nearest first, itself included."""
    if points.shape[1] < count:
        raise WarpcertError(f"this network needs at least {count} points, and the cloud has {points.shape[1]}")
    return _select(kernels(points.device).nearest, points, points, count)


def ball_query(points: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    """Indices (batch, centres, count) of the first points within `radius`, padded with the first of them."""
    return _select(kernels(points.device).within, points, centres, count, radius**2)


def neighbour_max(values: Tensor, index: Tensor) -> Tensor:
    """`gather(values, index).amax(2)`, without building the gathered tensor."""
    backend = kernels(values.device)
    if backend.can_read(values) and not values.requires_grad:
        return backend.neighbour_max(values.contiguous(), index.contiguous())
    if values.is_cpu and backend.can_read(values):
        return values.gather(1, backend.neighbour_winners(values.detach().contiguous(), index.contiguous()))
    return gather(values, index).amax(2)


def _select(kernel: Callable[..., Tensor], points: Tensor, centres: Tensor, *options: float) -> Tensor:
    """Run a kernel on inner products, a cache-sized block at a time.

    Distances are |p|² − 2 p·c + |c|², as upstream computes them, so that near ties round the same way.
    """
    points, centres = points.detach().float(), centres.detach().float()
    size = points.shape[1]
    rows = max(1, _PAIRS_AT_ONCE.get(points.device.type, 2**24) // size)
    clouds = max(1, rows // centres.shape[1])
    found = []
    with torch.autocast(points.device.type, enabled=False):
        tensors = points, centres, points.square().sum(-1), centres.square().sum(-1)
        for some_points, some_centres, point_norms, centre_norms in zip(*(part.split(clouds) for part in tensors)):
            for block, norms in zip(some_centres.split(rows, 1), centre_norms.split(rows, 1)):
                inner = product(block, some_points[0]) if clouds == 1 else block @ some_points.mT
                found.append(kernel(inner, point_norms, norms.contiguous(), *options).flatten(0, 1))
    return torch.cat(found).view(*centres.shape[:2], -1).to(points.device)
