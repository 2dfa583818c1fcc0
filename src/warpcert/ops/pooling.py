"""A linear layer followed by a max-pool, with a sparse backward pass on the CPU."""

from typing import Any

import torch
from torch import Tensor

from warpcert.ops.devices import cpu_kernels
from warpcert.ops.linear import product

_TILE_VALUES = 2**20


def winners(values: Tensor) -> Tensor:
    """`values.argmax(1)` for (groups, rows, channels), which PyTorch does not vectorise on the CPU."""
    if not values.is_cpu or values.dtype == torch.float64:
        return values.max(1).indices
    everyone = torch.arange(values.shape[1]).repeat(len(values), 1, 1)
    return cpu_kernels().neighbour_winners(values.detach().contiguous(), everyone)[:, 0]


def max_of_products(rows: Tensor, weight: Tensor) -> Tensor:
    """`(rows @ weight.T).amax(-2)`."""
    if rows.is_cpu and rows.dtype != torch.float64 and weight.requires_grad:
        return _SparseMax.apply(rows.flatten(0, -3).contiguous(), weight).unflatten(0, rows.shape[:-2])
    return (rows @ weight.T).amax(-2)


class _SparseMax(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        size, cast = rows.shape[1], weight.to(rows.dtype)
        maxima, chosen = [], []
        for tile in rows.detach().split(max(1, _TILE_VALUES // (size * len(weight)))):
            values = product(tile, cast.detach())
            chosen.append(winners(values))
            maxima.append(values.gather(1, chosen[-1][:, None]))
        context.save_for_backward(rows, weight, torch.cat(chosen))
        return torch.cat(maxima)[:, 0].float()

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor, Tensor]:
        tensors = (tensor.detach().contiguous() for tensor in (*context.saved_tensors, *upstream))
        return cpu_kernels().pooled_gradients(*tensors)
