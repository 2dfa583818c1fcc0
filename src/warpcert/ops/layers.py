"""Shared layers in their plain, trainable form. Channels come last. `fused.py` has the inference form."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warpcert.ops.linear import activate
from warpcert.ops.neighbours import gather, neighbour_max
from warpcert.ops.pooling import max_of_products, winners

Norm = Literal["before", "after", "none"]
Pooling = Literal["max", "mean", "both"]


class Layer(nn.Module):
    """Linear, then batch norm before or after a leaky ReLU, then dropout."""

    def __init__(self, inputs: int, outputs: int, bias: bool, norm: Norm, slope: float, dropout: float) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias)
        self.norm = None if norm == "none" else nn.BatchNorm1d(outputs)
        self.norm_last, self.slope, self.dropout = norm == "after", slope, dropout

    def forward(self, rows: Tensor) -> Tensor:
        return self.finish(self.linear(rows))

    def normalise(self, values: Tensor) -> Tensor:
        return values if self.norm is None else self.norm(values.flatten(0, -2)).view(values.shape)

    def finish(self, values: Tensor) -> Tensor:
        """All that follows the linear part. It is monotone in each channel, so a max-pool may come first."""
        if self.norm_last:
            values = self.normalise(activate(values, self.slope))
        else:
            values = activate(self.normalise(values), self.slope)
        return F.dropout(values, self.dropout, self.training)

    def direction(self) -> Tensor:
        """+1 for the channels in which `finish` rises, −1 where it falls."""
        if self.norm is None:
            return torch.ones_like(self.linear.weight[:, 0])
        return torch.ones_like(self.norm.weight).copysign(self.norm.weight.detach())

    def add_bias(self, values: Tensor) -> Tensor:
        return values if self.linear.bias is None else values + self.linear.bias

    def pooled(self, rows: Tensor) -> Tensor:
        """`self(rows).amax(-2)`. In training, batch norm takes its statistics from the pooled values."""
        sign = self.direction()
        return self.finish(self.add_bias(sign * max_of_products(rows, sign[:, None] * self.linear.weight)))


class MLP(nn.Module):
    """Layers applied to every row alike.

    `logits` appends a bare linear layer of that width, and `last_slope` overrides the last activation.
    `precise` keeps the fast path in float32, for outputs that a discrete choice depends on.
    """

    def __init__(
        self,
        widths: Sequence[int],
        *,
        bias: bool | Sequence[bool] = True,
        norm: Norm = "before",
        slope: float = 0.0,
        last_slope: float | None = None,
        dropout: float = 0.0,
        logits: int | None = None,
        precise: bool = False,
    ) -> None:
        super().__init__()
        biases = [bias] * len(widths) if isinstance(bias, bool) else bias
        self.layers = [Layer(*shape, biased, norm, slope, dropout) for shape, biased in zip(pairwise(widths), biases)]
        if last_slope is not None:
            self.layers[-1].slope = last_slope
        if logits is not None:
            self.layers.append(Layer(widths[-1], logits, True, "none", 1.0, 0.0))
        for position, layer in enumerate(self.layers):
            self.add_module(str(position), layer)
        self.precise = precise

    def forward(self, rows: Tensor, pooling: Pooling | None = None) -> Tensor:
        """With `pooling`, reduce over the second-last axis; `both` gives the maxima, then the means."""
        return _run(self.layers, rows, pooling)


class EdgeMLP(nn.Module):
    """An MLP on the edges from each centre i to its neighbours j, pooled over the neighbours.

    An edge is `[features_j, x_j − x_i]`, followed by `x_i` where the first layer is wide enough to take it.
    `residual` adds `r_j − r_i` before the first activation.
    """

    def __init__(self, mlp: MLP, pooling: Pooling = "max") -> None:
        super().__init__()
        self.mlp, self.pooling = mlp, pooling

    def forward(
        self, x: Tensor, centres: Tensor, index: Tensor, features: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        first, *rest = self.mlp.layers
        sources = x if features is None else torch.cat([features, x], -1)
        source_weight, target_weight = split_edge_weight(first.linear.weight, sources.shape[-1], x.shape[-1])
        targets = first.add_bias(F.linear(centres, target_weight))
        if not rest:
            sign = first.direction()
            return first.finish(sign * neighbour_max(F.linear(sources, sign[:, None] * source_weight), index) + targets)
        sources = F.linear(sources, source_weight)
        edges = gather(sources, index) + targets.to(sources.dtype)[:, :, None]
        if residual is None:
            return _run(rest, first.finish(edges), self.pooling)
        residual = residual.to(edges.dtype)
        edges = first.normalise(edges) + (gather(residual, index) - residual[:, :, None])
        return _run(rest, activate(edges, first.slope), self.pooling)


def split_edge_weight(weight: Tensor, sources: int, coordinates: int) -> tuple[Tensor, Tensor]:
    """A layer on edges is one product per neighbour plus one per centre: return the weights of the two."""
    on_offset, on_centre = weight[:, sources - coordinates : sources], weight[:, sources:]
    return weight[:, :sources], on_centre - on_offset if on_centre.numel() else -on_offset


def _run(layers: Sequence[Layer], rows: Tensor, pooling: Pooling | None) -> Tensor:
    for layer in layers[:-1]:
        rows = layer(rows)
    if pooling == "max":
        return layers[-1].pooled(rows)
    rows = layers[-1](rows)
    if pooling == "both":
        return torch.cat([rows.gather(1, winners(rows)[:, None])[:, 0], rows.mean(-2)], -1)
    return rows.sum(-2) / rows.shape[-2] if pooling else rows
