"""Pools over rows, and a linear layer followed by a max-pool, with a sparse backward pass on the CPU."""

from types import ModuleType
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from warpcert.errors import look_up
from warpcert.ops import kernels, reference
from warpcert.ops.fallback import is_reference_only
from warpcert.ops.linear import linear, product
from warpcert.ops.tiles import map_tiles, tile_size

#: `both` gives the maxima, then the means.
Pooling = Literal["max", "mean", "both"]
_POOLINGS = dict.fromkeys(get_args(Pooling))


def require_pooling(pooling: str) -> None:
    look_up("pooling", pooling, _POOLINGS)


def pool(rows: Tensor, pooling: Pooling) -> Tensor:
    """Reduce the second-last axis."""
    if pooling == "max":
        return _maxima(rows)
    if pooling == "mean":
        return rows.sum(-2) / rows.shape[-2]  # The gradient of `mean` would be built at full size.
    return torch.cat([_maxima(rows), rows.mean(-2)], -1)


def _maxima(rows: Tensor) -> Tensor:
    if not rows.requires_grad:
        return rows.amax(-2)
    # The gradient of `gather` is cheaper than that of `amax`.
    groups = rows.flatten(0, -3)
    return groups.gather(1, winners(groups)[:, None])[:, 0].unflatten(0, rows.shape[:-2])


def winners(values: Tensor) -> Tensor:
    """`values.argmax(1)` for (groups, rows, channels), which PyTorch does not vectorise on the CPU."""

    def kernel(cpu: ModuleType) -> Tensor | None:
        everyone = torch.arange(values.shape[1]).repeat(len(values), 1, 1)
        found = cpu.neighbour_winners(values.detach().contiguous(), everyone)
        return None if found is None else found[:, 0]

    return kernels.numba_or(values.device, kernel, lambda: values.max(1).indices)


def max_of_products(rows: Tensor, weight: Tensor) -> Tensor:
    """`(rows @ weight.T).amax(-2)`."""
    groups = rows.flatten(0, -3)
    size = tile_size(rows.device, rows.shape[-2] * len(weight), cpu_values=2**20)
    if is_reference_only():
        maxima = map_tiles(lambda tile: linear(tile, weight).amax(1), size, groups)
    elif rows.is_cpu and rows.dtype != torch.float64 and weight.requires_grad:
        maxima = _SparseMax.apply(groups.contiguous(), weight, size)
    else:
        maxima = _maxima(groups @ weight.T)
    return maxima.view(*rows.shape[:-2], len(weight))


class _SparseMax(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, groups_at_once: int) -> Tensor:
        cast = weight.detach().to(rows.dtype)
        maxima, chosen = [], []
        for tile in rows.detach().split(groups_at_once):
            values = product(tile, cast)
            chosen.append(winners(values))
            maxima.append(values.gather(1, chosen[-1][:, None]))
        context.save_for_backward(rows, weight, torch.cat(chosen))
        return torch.cat(maxima)[:, 0].float()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weight, chosen = (tensor.detach().contiguous() for tensor in context.saved_tensors)
        upstream = gradients[0].detach().contiguous()
        d_rows, d_weight = kernels.numba_or(
            rows.device,
            lambda cpu: cpu.pooled_gradients(rows, weight, chosen, upstream),
            lambda: reference.pooled_gradients(rows, weight, chosen, upstream),
        )
        return d_rows, d_weight, None
