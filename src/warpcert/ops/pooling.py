"""A linear layer followed by a max-pool, with a sparse backward pass on the CPU."""

from typing import Any

import torch
from torch import Tensor

from warpcert.ops.devices import kernels
from warpcert.ops.linear import product

_TILE_VALUES = 2**20


def max_of_products(rows: Tensor, weight: Tensor) -> Tensor:
    """`(rows @ weight.T).amax(-2)`."""
    if rows.is_cpu and rows.dtype != torch.float64 and weight.requires_grad:
        return _SparseMax.apply(rows.flatten(0, -3).contiguous(), weight).unflatten(0, rows.shape[:-2])
    return (rows @ weight.T).amax(-2)


class _SparseMax(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        size, cast = rows.shape[1], weight.to(rows.dtype)
        maxima, winners = [], []
        for tile in rows.detach().split(max(1, _TILE_VALUES // (size * len(weight)))):
            values = product(tile, cast.detach())
            everyone = torch.arange(size).repeat(len(tile), 1, 1)
            winners.append(kernels(rows.device).neighbour_winners(values, everyone))
            maxima.append(values.gather(1, winners[-1]))
        context.save_for_backward(rows, weight, torch.cat(winners)[:, 0])
        return torch.cat(maxima)[:, 0].float()

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor, Tensor]:
        tensors = (tensor.detach().contiguous() for tensor in (*context.saved_tensors, *upstream))
        return kernels(upstream[0].device).pooled_gradients(*tensors)
