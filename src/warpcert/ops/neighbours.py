"""Sampling and neighbour search. Ties go to the lower index, so a cloud's result never depends on its batch."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from warpcert.errors import WarpcertError
from warpcert.ops import kernels, reference
from warpcert.ops.fallback import is_reference_only, is_tracing
from warpcert.ops.linear import product
from warpcert.ops.tiles import map_tiles, tile_size


def farthest_points(points: Tensor, count: int) -> Tensor:
    """Indices (batch, count) of a farthest-point sample that starts at point 0."""
    return kernels.run(reference.farthest_points, points.detach().float().mT.contiguous(), count)


def nearest_neighbours(points: Tensor, count: int) -> Tensor:
    """Indices (batch, points, count) of each point's nearest points, nearest first, itself included."""
    if points.shape[1] < count:
        raise WarpcertError(f"this network needs at least {count} points, and the cloud has {points.shape[1]}")
    return _search(reference.nearest, points, points, count)


def ball_query(points: Tensor, centres: Tensor, radius: float, count: int) -> Tensor:
    """Indices (batch, centres, count) of the first points within `radius`, padded with the first of them."""
    return _search(reference.within, points, centres, count, radius**2)


def neighbour_max(values: Tensor, index: Tensor) -> Tensor:
    """`gather(values, index).amax(2)`, without building the whole gathered tensor."""
    if not values.requires_grad:
        return kernels.run(reference.neighbour_max, values.contiguous(), index.contiguous())

    def from_winners(cpu: ModuleType) -> Tensor | None:
        winners = cpu.neighbour_winners(values.detach().contiguous(), index.contiguous())
        return None if winners is None else values.gather(1, winners)

    return kernels.numba_or(values.device, from_winners, lambda: reference.gather(values, index).amax(2))


def _search(select: Callable[..., Tensor], points: Tensor, centres: Tensor, *options: float) -> Tensor:
    """Select from inner products, a tile at a time: several small clouds, or some of a large one's centres.

    Distances are |p|² − 2 p·c + |c|², as upstream computes them, so that near ties round the same way.
    """
    points, centres = points.detach().float(), centres.detach().float()
    centres_at_once = tile_size(points.device, points.shape[1], cpu_values=2**18)
    clouds_at_once = max(1, centres_at_once // centres.shape[1])
    if points.is_cpu and is_reference_only():  # The references make many calls for each tile.
        centres_at_once *= 4

    def in_clouds(points: Tensor, centres: Tensor, point_norms: Tensor, centre_norms: Tensor) -> Tensor:
        if clouds_at_once > 1 or is_tracing():
            return kernels.run(select, centres @ points.mT, point_norms, centre_norms, *options)

        def in_one_cloud(centres: Tensor, centre_norms: Tensor) -> Tensor:
            inner = product(centres[None], points[0])
            return kernels.run(select, inner, point_norms, centre_norms[None], *options)[0]

        return map_tiles(in_one_cloud, centres_at_once, centres[0], centre_norms[0])[None]

    with torch.autocast(points.device.type, enabled=False):
        point_norms, centre_norms = points.square().sum(-1), centres.square().sum(-1)
        return map_tiles(in_clouds, clouds_at_once, points, centres, point_norms, centre_norms).contiguous()
