"""Shared layers in their plain, trainable form. Channels come last. `fused.py` has the inference form."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warpcert.ops.fallback import is_reference_only, is_tracing
from warpcert.ops.linear import Linear, activate, linear
from warpcert.ops.neighbours import neighbour_max
from warpcert.ops.pooling import Pooling, max_of_products, pool, require_pooling
from warpcert.ops.reference import across_clouds, gather, rows_at
from warpcert.ops.tiles import map_tiles, tile_size

Norm = Literal["before", "after", "none"]


class Layer(nn.Module):
    """Linear, then batch norm before or after a leaky ReLU, then dropout."""

    def __init__(self, inputs: int, outputs: int, bias: bool, norm: Norm, slope: float, dropout: float) -> None:
        super().__init__()
        self.linear = Linear(inputs, outputs, bias)
        self.norm = None if norm == "none" else nn.BatchNorm1d(outputs)
        self.norm_last, self.slope, self.dropout = norm == "after", slope, dropout

    def forward(self, rows: Tensor) -> Tensor:
        return self.finish(self.linear(rows))

    def normalise(self, values: Tensor) -> Tensor:
        return values if self.norm is None else self.norm(values.flatten(0, -2)).view(values.shape)

    def finish(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        """All that follows the linear part. It is monotone in each channel, so a max-pool may come first.

        `residual` is added just before the activation.
        """
        before = values
        if not self.norm_last:
            values = self.normalise(values)
        if residual is not None:
            values = values + residual
        values = activate(values, self.slope, in_place=values is not before and not torch.is_grad_enabled())
        if self.norm_last:
            values = self.normalise(values)
        return F.dropout(values, self.dropout, self.training)

    def direction(self) -> Tensor:
        """+1 for the channels in which `finish` rises, −1 where it falls."""
        if self.norm is None:
            return torch.ones_like(self.linear.weight[:, 0])
        return 1 - 2 * (self.norm.weight < 0).to(self.norm.weight.dtype)

    def add_bias(self, values: Tensor) -> Tensor:
        return values if self.linear.bias is None else values + self.linear.bias

    def pooled(self, rows: Tensor, pooling: Pooling) -> Tensor:
        """`pool(self(rows), pooling)`. In training, batch norm takes its statistics from the maxima of a max-pool."""
        if pooling != "max":
            return _in_tiles(self, lambda tile: pool(self(tile), pooling), rows, self.linear.out_features)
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
        self.layers = [
            Layer(inputs, outputs, bias=biased, norm=norm, slope=slope, dropout=dropout)
            for (inputs, outputs), biased in zip(pairwise(widths), biases)
        ]
        if last_slope is not None:
            self.layers[-1].slope = last_slope
        if logits is not None:
            self.layers.append(Layer(widths[-1], logits, bias=True, norm="none", slope=1.0, dropout=0.0))
        for position, layer in enumerate(self.layers):
            self.add_module(str(position), layer)
        self.precise = precise

    def forward(self, rows: Tensor, pooling: Pooling | None = None) -> Tensor:
        """With `pooling`, reduce over the second-last axis; `both` gives the maxima, then the means."""
        if pooling is None:
            return through(self.layers, rows)
        require_pooling(pooling)
        # The narrow layers take many clouds at once, to spare calls; the widest cuts them into tiles again.
        width = self.layers[-1].linear.in_features
        return _in_tiles(self, lambda tile: _pooled(self.layers, tile, pooling), rows, width)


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
        require_pooling(self.pooling)
        first = self.mlp.layers[0]
        sources = x if features is None else torch.cat([features, x], -1)
        source_weight, target_weight = split_edge_weight(first.linear.weight, sources.shape[-1], x.shape[-1])
        targets = first.add_bias(linear(centres, target_weight))
        if len(self.mlp.layers) == 1 and self.pooling == "max" and residual is None:
            sign = first.direction()
            maxima = neighbour_max(linear(sources, sign[:, None] * source_weight), index)
            return first.finish(sign * maxima + targets)
        sources = linear(sources, source_weight)
        targets = targets.to(sources.dtype)
        if _is_tiled(self):
            return self._by_centres(sources, targets, index, residual)
        edges = gather(sources, index) + targets[:, :, None]
        if residual is not None:
            residual = residual.to(edges.dtype)
            residual = gather(residual, index) - residual[:, :, None]
        return self._pool_edges(edges, residual)

    def _by_centres(self, sources: Tensor, targets: Tensor, index: Tensor, residual: Tensor | None) -> Tensor:
        """The same, with the edges of only a tile of centres built at a time."""
        flat_index = across_clouds(index, sources.shape[1]).flatten(0, 1)
        sources, targets = sources.flatten(0, 1), targets.flatten(0, 1)
        residuals = None if residual is None else residual.flatten(0, 1)

        def around(centres: Tensor) -> Tensor:
            neighbours, own = rows_at(flat_index, centres), centres[:, None]
            edges = rows_at(sources, neighbours).add_(rows_at(targets, own))
            if residuals is None:
                return self._pool_edges(edges, None)
            return self._pool_edges(edges, rows_at(residuals, neighbours).sub_(rows_at(residuals, own)))

        size = tile_size(index.device, index.shape[2] * self.mlp.layers[-1].linear.out_features)
        pooled = map_tiles(around, size, torch.arange(len(flat_index), device=index.device))
        return pooled.unflatten(0, index.shape[:2])

    def _pool_edges(self, edges: Tensor, residual: Tensor | None) -> Tensor:
        """`edges` have been through the first layer's linear part."""
        first, *rest = self.mlp.layers
        edges = first.finish(edges, residual)
        return _pooled(rest, edges, self.pooling) if rest else pool(edges, self.pooling)


def split_edge_weight(weight: Tensor, sources: int, coordinates: int) -> tuple[Tensor, Tensor]:
    """A layer on edges is one product per neighbour plus one per centre: return the weights of the two."""
    on_offset, on_centre = weight[:, sources - coordinates : sources], weight[:, sources:]
    target_weight = on_centre - on_offset if on_centre.numel() else -on_offset
    return weight[:, :sources], target_weight


def through(layers: Sequence[Callable[[Tensor], Tensor]], rows: Tensor) -> Tensor:
    for layer in layers:
        rows = layer(rows)
    return rows


def _pooled(layers: Sequence[Layer], rows: Tensor, pooling: Pooling) -> Tensor:
    return layers[-1].pooled(through(layers[:-1], rows), pooling)


def _is_tiled(module: nn.Module) -> bool:
    """The reference is tiled for speed, except in training, where batch norm must see the whole batch."""
    return is_reference_only() and not is_tracing() and not any(part.training for part in module.modules())


def _in_tiles(module: nn.Module, function: Callable[[Tensor], Tensor], groups: Tensor, width: int) -> Tensor:
    """`function(groups)`, where `module` takes each row to `width` values."""
    if not _is_tiled(module):
        return function(groups)
    return map_tiles(function, tile_size(groups.device, groups.shape[1:-1].numel() * width), groups)
