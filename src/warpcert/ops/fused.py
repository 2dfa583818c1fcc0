"""The inference form of `layers.py`: batch norm folded in, 16-bit products, activations kept in cache."""

import copy
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpcert.ops.integers import IntegerLinear
from warpcert.ops.kernels import numba_or, triton_or
from warpcert.ops.layers import MLP, EdgeMLP, Layer, split_edge_weight, through
from warpcert.ops.linear import FrozenLinear, activate
from warpcert.ops.neighbours import neighbour_max
from warpcert.ops.pooling import Pooling, require_pooling
from warpcert.ops.reference import across_clouds, rows_at
from warpcert.ops.tiles import map_tiles, tile_size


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


def _exact(tensor: Tensor) -> Tensor:
    """In float64, and so on the CPU, since not every device has it."""
    return tensor.detach().cpu().double()


def norm_as_affine(layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    """Batch norm is `(x − mean) · scale + shift`. Return the three in float64, on the CPU."""
    norm = layer.norm
    if norm is None or norm.running_mean is None or norm.running_var is None:
        zero = torch.zeros(len(layer.linear.weight), dtype=torch.float64, device="cpu")
        return zero, zero + 1, zero
    scale = _exact(norm.weight) / (_exact(norm.running_var) + norm.eps).sqrt()
    return _exact(norm.running_mean), scale, _exact(norm.bias)


def own_bias(layer: Layer) -> Tensor:
    """The bias of the layer's linear part, or zeros, in float64 on the CPU."""
    return _exact(layer.add_bias(torch.zeros_like(layer.linear.weight[:, 0])))


def fold(layer: Layer) -> tuple[Tensor, Tensor]:
    """The weight and bias of all that comes before the layer's activation, in float64 on the CPU."""
    weight, bias = _exact(layer.linear.weight), own_bias(layer)
    if layer.norm_last:
        return weight, bias
    mean, scale, shift = norm_as_affine(layer)
    return weight * scale[:, None], (bias - mean) * scale + shift


def frozen(weight: Tensor, bias: Tensor, slope: float, dtype: torch.dtype, device: torch.device) -> FrozenLinear:
    if dtype != torch.int16:
        return FrozenLinear(weight, bias, slope, dtype, device)
    return (IntegerLinear if IntegerLinear.repays(weight) else FrozenLinear)(weight, bias, slope, torch.float32, device)


class _Tail(NamedTuple):
    """A last activation and the batch norm after it, put off until after a max-pool.

    Until then the channels that the batch norm reverses are negated, by `sign`.
    """

    sign: Tensor
    slope: float
    scale: Tensor
    shift: Tensor


class FusedMLP(nn.Module):
    def __init__(self, mlp: MLP, dtype: torch.dtype, on_edges: bool = False) -> None:
        """With `on_edges`, the caller applies the first layer."""
        super().__init__()
        dtype = torch.float32 if mlp.precise else dtype
        #: Of the values between layers.
        self.dtype = dtype if dtype.is_floating_point else torch.float32
        self.device = mlp.layers[0].linear.weight.device
        self.folded: list[tuple[Tensor, Tensor, float]] = []
        pending = None  # A batch norm that follows its activation folds into the next layer.
        for layer in mlp.layers:
            weight, bias = fold(layer)
            if pending:
                scale, shift = pending
                weight, bias = weight * scale, bias + weight @ shift
            mean, scale, shift = norm_as_affine(layer)
            pending = (scale, shift - mean * scale) if layer.norm_last else None
            self.folded.append((weight, bias, layer.slope))
        self.tail = None
        if pending:
            weight, bias, slope = self.folded[-1]
            sign = _exact(mlp.layers[-1].direction())
            self.folded[-1] = (weight * sign[:, None], bias * sign, 1.0)
            sign, scale, shift = (values.float().to(self.device) for values in (sign, *pending))
            self.tail = _Tail(sign, slope, scale, shift)
        self.layers = []
        for (weight, bias, slope), layer in zip(self.folded, mlp.layers):
            # Raw coordinates and logits need more digits than 16 bits hold, and cost little.
            takes_coordinates, gives_logits = weight.shape[1] < 16, layer.norm is None and slope == 1
            own_dtype = torch.float32 if takes_coordinates or gives_logits else dtype
            self.layers.append(frozen(weight, bias, slope, own_dtype, self.device))
        self._chainable = self.layers[1:] if on_edges else self.layers
        self._hidden_slope = mlp.layers[0].slope
        self._chain = None

    def chain(self, cuda: ModuleType) -> Any:
        """As many of the last layers as one Triton kernel can run, or None."""
        if self._chain is None:
            self._chain = cuda.Chain.longest(self._chainable, self._hidden_slope, self.dtype)
        return self._chain

    def pools_before_finishing(self, pooling: Pooling) -> bool:
        """Only a maximum commutes with an activation."""
        return pooling == "max" or self.tail is None

    def forward(self, rows: Tensor, pooling: Pooling | None = None) -> Tensor:
        if pooling is None:
            return self.finish(through(self.layers, rows))
        require_pooling(pooling)
        return triton_or(
            rows.device, lambda cuda: self._chained(cuda, rows, pooling), lambda: self._in_tiles(rows, pooling)
        )

    def _chained(self, cuda: ModuleType, rows: Tensor, pooling: Pooling) -> Tensor | None:
        chain = self.chain(cuda)
        if chain is None or not self.pools_before_finishing(pooling):
            return None
        return self.finish(chain(through(self.layers[: -len(chain.layers)], rows), pooling))

    def _in_tiles(self, rows: Tensor, pooling: Pooling) -> Tensor:
        """The narrow layers take many clouds at once, to spare calls; the widest takes few, to stay in cache."""
        *narrow, widest = self.layers
        size = tile_size(rows.device, rows.shape[1] * len(widest.bias), cpu_values=2**20)

        def in_block(block: Tensor) -> Tensor:
            return map_tiles(lambda tile: self.pool_and_finish(widest(tile), pooling), size, through(narrow, block))

        return map_tiles(in_block, 4 * size, rows)

    def pool_and_finish(self, rows: Tensor, pooling: Pooling) -> Tensor:
        if self.pools_before_finishing(pooling):
            return self.finish(self._pool(rows, pooling))
        return self._pool(self.finish(rows), pooling)

    def _pool(self, rows: Tensor, pooling: Pooling) -> Tensor:
        if pooling == "both":
            return torch.cat([self._pool(rows, "max"), self._pool(rows, "mean")], -1)
        if pooling == "mean":
            return rows.mean(-2)
        if not rows.is_cpu or rows.dtype != torch.bfloat16:
            return rows.amax(-2)
        # Integer maxima are five times faster. Positive floats order like their bits, negative ones in reverse.
        bits = rows.view(torch.int16)
        best = bits.amax(-2)
        if self.layers[-1].slope:
            best = best.where(best >= 0, bits.amin(-2))
        return best.view(torch.bfloat16)

    def finish(self, values: Tensor) -> Tensor:
        if self.tail is None:
            return values.float()
        return activate(values * self.tail.sign, self.tail.slope) * self.tail.scale + self.tail.shift


class FusedEdgeMLP(nn.Module):
    def __init__(self, edges: EdgeMLP, dtype: torch.dtype) -> None:
        super().__init__()
        self.mlp, self.pooling = FusedMLP(edges.mlp, dtype, on_edges=True), edges.pooling
        self.slope, self.rest = self.mlp.layers[0].slope, self.mlp.layers[1:]
        self.halves: list[FrozenLinear] = []
        # The two products are large beside their sum, so a 16-bit float has too few digits for them.
        self._halves_dtype = torch.float32 if dtype.is_floating_point or edges.mlp.precise else dtype

    def forward(
        self, x: Tensor, centres: Tensor, index: Tensor, features: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        require_pooling(self.pooling)
        sources = x if features is None else torch.cat([features, x], -1)
        if not self.halves:
            self.halves = self._split_first_layer(sources.shape[-1], x.shape[-1])
        sources, targets = self.halves[0](sources), self.halves[1](centres)
        if residual is not None:
            if self.mlp.tail and not self.rest:
                residual = residual * self.mlp.tail.sign
            sources, targets = sources.add_(residual), targets.sub_(residual)
        if not self.rest and self.pooling == "max":
            return self.mlp.finish(activate(neighbour_max(sources, index).add_(targets), self.slope, in_place=True))
        flat_index = across_clouds(index, sources.shape[1]).flatten(0, 1)
        return self._over_edges(sources.flatten(0, 1), targets.flatten(0, 1), flat_index).unflatten(0, index.shape[:2])

    def _split_first_layer(self, sources: int, coordinates: int) -> list[FrozenLinear]:
        weight, bias, _ = self.mlp.folded[0]
        source_weight, target_weight = split_edge_weight(weight, sources, coordinates)
        return [
            frozen(source_weight, torch.zeros_like(bias), 1.0, self._halves_dtype, self.mlp.device),
            frozen(target_weight, bias, 1.0, self._halves_dtype, self.mlp.device),
        ]

    def _over_edges(self, sources: Tensor, targets: Tensor, index: Tensor) -> Tensor:
        """Pool over `sources[index] + targets`, in which the clouds' points and centres are laid end to end."""
        size = tile_size(index.device, index.shape[1] * len(self.mlp.layers[-1].bias))
        has_kernels = self.rest and self.mlp.pools_before_finishing(self.pooling)

        def in_tile(targets: Tensor, index: Tensor) -> Tensor:
            if not has_kernels or self.pooling == "both":
                return self._reference(sources, targets, index)
            return numba_or(
                index.device,
                lambda cpu: self._in_segments(cpu, sources, targets, index),
                lambda: self._reference(sources, targets, index),
            )

        def chained(cuda: ModuleType) -> Tensor | None:
            chain = self.mlp.chain(cuda) if has_kernels else None
            if chain is None or len(chain.layers) < len(self.rest):
                return None
            return self.mlp.finish(chain(sources, self.pooling, targets, index))

        return triton_or(index.device, chained, lambda: map_tiles(in_tile, size, targets, index))

    def _reference(self, sources: Tensor, targets: Tensor, index: Tensor) -> Tensor:
        edges = activate(rows_at(sources, index).add_(targets[:, None]), self.slope, in_place=True)
        return self.mlp.pool_and_finish(through(self.rest, edges), self.pooling)

    def _in_segments(self, cpu: ModuleType, sources: Tensor, targets: Tensor, index: Tensor) -> Tensor | None:
        dtype, mean = self.rest[0].weight.dtype, self.pooling == "mean"
        if self.mlp.dtype not in cpu.READABLE:
            return None
        # A repeated edge changes a mean, but no maximum.
        rows, ends = cpu.edge_rows(sources, targets, index, slope=self.slope, skip_padding=not mean, dtype=dtype)
        return self.mlp.finish(cpu.reduce_segments(through(self.rest, rows), ends, mean))
