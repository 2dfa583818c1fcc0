"""The inference form of `layers.py`: batch norm folded in, 16-bit products, activations kept in cache."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from warpcert.ops import devices
from warpcert.ops.layers import MLP, EdgeMLP, Layer, Pooling, split_edge_weight
from warpcert.ops.linear import FrozenLinear, activate
from warpcert.ops.neighbours import across_clouds, gather, neighbour_max

_CPU_TILE_VALUES = 2**19


def fuse(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A copy of `network` with every MLP in its inference form."""
    # deepcopy takes the modules in its memo as already copied.
    memo: dict[int, nn.Module] = {}
    inner = {id(module.mlp) for module in network.modules() if isinstance(module, EdgeMLP)}
    for module in network.modules():
        if isinstance(module, EdgeMLP):
            memo[id(module)] = FusedEdgeMLP(module, dtype)
        elif isinstance(module, MLP) and id(module) not in inner:
            memo[id(module)] = FusedMLP(module, dtype)
    return copy.deepcopy(network, memo)


def norm_as_affine(layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    """Batch norm is `(x − mean) · scale + shift`. Return the three in float64."""
    norm = layer.norm
    if norm is None or norm.running_mean is None or norm.running_var is None:
        zero = torch.zeros_like(layer.linear.weight[:, 0], dtype=torch.float64)
        return zero, zero + 1, zero
    scale = norm.weight.detach().double() / (norm.running_var.double() + norm.eps).sqrt()
    return norm.running_mean.double(), scale, norm.bias.detach().double()


def fold(layer: Layer) -> tuple[Tensor, Tensor]:
    """The float64 weight and bias of all that comes before the layer's activation."""
    weight = layer.linear.weight.detach().double()
    bias = layer.add_bias(weight.new_zeros(len(weight))).detach()
    if layer.norm_last:
        return weight, bias
    mean, scale, shift = norm_as_affine(layer)
    return weight * scale[:, None], (bias - mean) * scale + shift


class FusedMLP(nn.Module):
    def __init__(self, mlp: MLP, dtype: torch.dtype, on_edges: bool = False) -> None:
        super().__init__()
        self.dtype = torch.float32 if mlp.precise else dtype
        self.folded: list[tuple[Tensor, Tensor, float]] = []
        pending = None  # A batch norm that follows its activation folds into the next layer.
        for layer in mlp.layers:
            weight, bias = fold(layer)
            if pending:
                weight, bias = weight * pending[0], bias + weight @ pending[1]
            mean, scale, shift = norm_as_affine(layer)
            pending = (scale, shift - mean * scale) if layer.norm_last else None
            self.folded.append((weight, bias, layer.slope))
        # If the last one does, it runs after pooling, with the channels that it reverses negated until then.
        self.tail = None
        if pending:
            sign, (weight, bias, slope) = mlp.layers[-1].direction(), self.folded[-1]
            self.folded[-1] = (weight * sign[:, None], bias * sign, 1.0)
            self.tail = (sign, slope, pending[0].float(), pending[1].float())
        # Raw coordinates and logits need more digits than 16 bits hold, and cost little.
        self.layers = [
            FrozenLinear(
                weight,
                bias,
                slope,
                torch.float32 if weight.shape[1] < 16 or layer.norm is None and slope == 1 else self.dtype,
            )
            for (weight, bias, slope), layer in zip(self.folded, mlp.layers)
        ]
        self.chain = None
        if devices.has_triton(weight.device) and len(self.layers) > on_edges:
            self.chain = devices.kernels(weight.device).Chain.longest(
                self.layers[on_edges:], mlp.layers[0].slope, self.dtype
            )

    def forward(self, rows: Tensor, pooling: Pooling | None = None) -> Tensor:
        if pooling is None:
            return self.finish(_through(self.layers, rows))
        assert pooling == "max" or self.tail is None, "only a maximum commutes with an activation"
        if self.chain:
            return self.finish(self.chain(_through(self.layers[: -len(self.chain.layers)], rows), pooling))
        # The narrow layers take many clouds at once, to spare calls; the widest takes few, to stay in cache.
        *narrow, widest = self.layers
        tile = max(1, 2 * _CPU_TILE_VALUES // (rows.shape[1] * len(widest.bias))) if rows.is_cpu else len(rows)
        parts = (part for block in rows.split(4 * tile) for part in _through(narrow, block).split(tile))
        return self.finish(torch.cat([self.pool(widest(part), pooling) for part in parts]))

    def pool(self, rows: Tensor, pooling: Pooling) -> Tensor:
        if pooling == "both":
            return torch.cat([self.pool(rows, "max"), self.pool(rows, "mean")], -1)
        if pooling == "mean":
            return rows.mean(-2)
        if not rows.is_cpu or rows.dtype != torch.bfloat16:
            return rows.amax(-2)
        # Integer maxima are five times faster. Positive floats order like their bits, negative ones in reverse.
        bits = rows.view(torch.int16)
        best = bits.amax(-2)
        return (best.where(best >= 0, bits.amin(-2)) if self.layers[-1].slope else best).view(torch.bfloat16)

    def finish(self, values: Tensor) -> Tensor:
        if self.tail is None:
            return values.float()
        sign, slope, scale, shift = self.tail
        return activate(values * sign, slope) * scale + shift


class FusedEdgeMLP(nn.Module):
    def __init__(self, edges: EdgeMLP, dtype: torch.dtype) -> None:
        super().__init__()
        self.mlp, self.pooling = FusedMLP(edges.mlp, dtype, on_edges=True), edges.pooling
        self.halves: list[FrozenLinear] = []

    def forward(
        self, x: Tensor, centres: Tensor, index: Tensor, features: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        sources = x if features is None else torch.cat([features, x], -1)
        weight, bias, slope = self.mlp.folded[0]
        if not self.halves:
            # Float32, because the two products are large beside their sum.
            halves = split_edge_weight(weight, sources.shape[-1], x.shape[-1])
            self.halves = [
                FrozenLinear(half, offset, 1.0, torch.float32) for half, offset in zip(halves, (0 * bias, bias))
            ]
        sources, targets = self.halves[0](sources), self.halves[1](centres)
        if residual is not None:
            sources, targets = sources.add_(residual), targets.sub_(residual)
        rest = self.mlp.layers[1:]
        if not rest:
            pooled = activate(neighbour_max(sources, index).add_(targets), slope, in_place=True)
        elif self.mlp.chain and len(self.mlp.chain.layers) == len(rest):
            pooled = self.mlp.chain(sources, self.pooling, targets, across_clouds(index, sources.shape[1]))
        elif sources.is_cpu:
            pooled = self._in_tiles(sources, targets, index, slope)
        else:
            edges = activate(gather(sources, index) + targets[:, :, None], slope)
            pooled = self.mlp.pool(_through(rest, edges), self.pooling)
        return self.mlp.finish(pooled)

    def _in_tiles(self, sources: Tensor, targets: Tensor, index: Tensor, slope: float) -> Tensor:
        cpu, rest = devices.cpu_kernels(), self.mlp.layers[1:]
        flat_index = across_clouds(index, sources.shape[1]).flatten(0, 1)
        tile = max(1, _CPU_TILE_VALUES // (index.shape[2] * len(rest[-1].bias)))
        pooled = []
        for some_targets, some_index in zip(targets.flatten(0, 1).split(tile), flat_index.split(tile)):
            rows, ends = cpu.edge_rows(sources.flatten(0, 1), some_targets, some_index, slope, rest[0].weight.dtype)
            pooled.append(cpu.reduce_segments(_through(rest, rows), ends, self.pooling == "mean"))
        return torch.cat(pooled).unflatten(0, index.shape[:2])


def _through(layers: Sequence[FrozenLinear], rows: Tensor) -> Tensor:
    for layer in layers:
        rows = layer(rows)
    return rows
