"""Lower bounds on a PointNet's margins over boxes of parameters, rounding included.

Every neuron has a value at each corner of the box. Inside the box it is the multilinear interpolation of those,
give or take a tracked error. docs/derivations.md gives the argument for each step.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from warpcert.models.pointnet import PointNet
from warpcert.ops import Layer
from warpcert.ops.fused import fold, norm_as_affine
from warpcert.ops.linear import product
from warpcert.ops.pooling import winners

#: Covers underflow, in either type.
_TINY = 1e-30
_TILE_VALUES = {"cpu": 2**19, "cuda": 2**25}
#: How many of a point's ReLU gaps become symbols in each layer.
_NEW_SYMBOLS = 2


class Enclosure(NamedTuple):
    """Values `interpolation(corners) + Σ εₖ symbols[k] ± radius`, for some |εₖ| ≤ 1 that a point's neurons share.

    Axis 1 runs over the corners and the symbols. An error kept as a symbol can cancel in later layers; one in the
    radius only grows.
    """

    corners: Tensor
    symbols: Tensor
    radius: Tensor

    def slack(self) -> Tensor:
        return self.radius + self.symbols.abs().sum(1, keepdim=True) if self.symbols.shape[1] else self.radius

    @classmethod
    def between(cls, lower: Tensor, upper: Tensor) -> "Enclosure":
        return cls((upper + lower) / 2, lower[:, :0], (upper - lower) / 2)


class Affine:
    """A layer with its batch norm folded in, in one floating-point type."""

    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        weight, bias = fold(layer)
        mean, scale, shift = norm_as_affine(layer)
        # The folded bias may be a small difference of large terms, so its error scales with those.
        terms = (layer.add_bias(torch.zeros_like(mean)).detach().abs() + mean.abs()) * scale.abs() + shift.abs()
        self.dtype, self.weight, self.bias, self.bias_size = dtype, weight.to(dtype), bias.to(dtype), terms.to(dtype)
        self.size, self.transposed = self.weight.abs(), self.weight.T.contiguous()

    def rounding(self, terms: int) -> float:
        """A sum of n products errs by n roundoffs at most; 32 more cover folding, casts and the steps around it."""
        return 1.01 * (terms + 32) * torch.finfo(self.dtype).eps / 2

    def __call__(self, x: Enclosure) -> Enclosure:
        x = Enclosure(*(part.to(self.dtype) for part in x))
        rounding = self.rounding(self.weight.shape[1])
        radius = x.radius.add(x.corners.abs().amax(1, keepdim=True) + 2 * x.slack(), alpha=rounding)
        return Enclosure(
            product(x.corners, self.weight, self.bias),
            product(x.symbols, self.weight),
            product(radius, self.size, self.bias_size * rounding + _TINY),
        )


def _relu(x: Enclosure, new_symbols: int) -> Enclosure:
    """ReLU is the neuron itself or zero, chosen once for the box, plus a gap. The largest gaps become symbols."""
    active = (x.corners.sum(1, keepdim=True) > 0).to(x.corners.dtype)
    half_gap = torch.addcmul(x.slack(), x.corners, 1 - 2 * active).relu_().mul_(0.5)
    widest = half_gap.amax(1, keepdim=True)
    symbols = [x.symbols * active]
    for _ in range(new_symbols):
        largest = widest.max(-1, keepdim=True)
        symbols.append(torch.zeros_like(widest).scatter_(-1, largest.indices, largest.values))
        widest -= symbols[-1]
    return Enclosure(half_gap.addcmul_(x.corners, active), torch.cat(symbols, 1), widest.addcmul_(x.radius, active))


def _relu_between(x: Enclosure) -> Enclosure:
    """ReLU on each corner's own interval: tighter, at the price of a radius for each corner."""
    lower = (x.corners - x.radius) * (x.corners.sum(1, keepdim=True) > 0)
    return Enclosure.between(lower, (x.corners + x.radius).relu_())


class Bounder:
    def __init__(self, network: PointNet, dtype: torch.dtype) -> None:
        self.dtype, self.pooling, shared = dtype, network.pooling, network.shared.layers
        # Rounding in the first layers is amplified most, and they cost little, so they are always float64.
        self.shared = [Affine(layer, dtype if layer in shared[-2:] else torch.float64) for layer in shared]
        self.head = [Affine(layer, dtype) for layer in network.head.layers]

    def features(self, corners: Tensor, radius: Tensor) -> Enclosure:
        """From clouds at the corners (boxes, corners, points, 3), give or take `radius`, to the pooled features."""
        x = Enclosure(corners, radius[:, None] * torch.eye(3, device=radius.device)[:, None], 0 * radius[:, None])
        # Narrow layers take many boxes at once, to spare calls; the widest takes few, to stay in cache.
        bounds = [
            self._pool(self.shared[-1](tile)) for part in _tiles(x, 256) for tile in _tiles(self._narrow(part), 1024)
        ]
        return Enclosure.between(*map(torch.cat, zip(*bounds)))

    def _narrow(self, x: Enclosure) -> Enclosure:
        for layer in self.shared[:-1]:
            # After the last of these, a gap meets one layer only, and has nothing to cancel against.
            x = _relu(layer(x), 0 if layer is self.shared[-2] else _NEW_SYMBOLS)
        return x

    def _pool(self, x: Enclosure) -> tuple[Tensor, Tensor]:
        x = Enclosure(x.corners, x.symbols[:, :0], x.radius.add_(x.symbols.abs_().sum(1, keepdim=True)))
        if self.pooling == "mean":
            values, _, radius = _relu_between(x)
            slack = (radius + (values.abs() + radius) * self.shared[-1].rounding(2 * values.shape[2])).mean(2)
            return values.mean(2) - slack, values.mean(2) + slack
        # The maximum is at least any one point's value, or zero, so long as all corners take the same.
        score = x.corners.sum(1, keepdim=True)
        best = winners(score[:, 0])[:, None, None]
        lower = (x.corners.gather(2, best.expand(-1, x.corners.shape[1], -1, -1)) - x.radius.gather(2, best)) * (
            score.gather(2, best) > 0
        )
        return lower[:, :, 0], x.corners.add_(x.radius).amax(2).relu_()

    def margins(self, features: Enclosure, labels: Tensor, pairs: Tensor) -> Tensor:
        """For each (box, rival) in `pairs`, a lower bound at each corner on the label's logit minus the rival's.

        The margin is carried backward through the head as a linear function, so that errors can cancel.
        """
        inputs, activations = [features], []
        for layer in self.head[:-1]:
            activations.append(layer(inputs[-1]))
            inputs.append(_relu_between(activations[-1]))
        boxes, rivals = pairs.unbind(1)
        slopes = torch.zeros(len(pairs), len(self.head[-1].bias), dtype=self.dtype, device=pairs.device)
        slopes.scatter_(1, labels[boxes, None], 1.0).scatter_(1, rivals[:, None], -1.0)
        offset = slopes.new_full((len(pairs),), -_TINY)
        for layer, x, before in zip(self.head[::-1], inputs[::-1], [*activations[::-1], None]):
            size = product((x.corners.abs() + x.radius).amax(1), layer.size, layer.bias_size)
            offset += slopes @ layer.bias - _dot(slopes.abs(), size[boxes]) * layer.rounding(
                2 * sum(layer.weight.shape)
            )
            slopes = product(slopes, layer.transposed)
            if before is not None:
                slopes, lift = _relax(slopes, before, boxes)
                offset += lift
        # Pairs go back into a table by box, so that the features need not be copied for each.
        slot = torch.arange(len(pairs), device=pairs.device) - torch.searchsorted(
            boxes.contiguous(), boxes.contiguous()
        )
        table = slopes.new_zeros(len(labels), int(slot.max()) + 1, slopes.shape[1]).index_put_((boxes, slot), slopes)
        return (table @ features.corners.mT - table.abs() @ features.radius.mT)[boxes, slot] + offset[:, None]


def _tiles(x: Enclosure, width: int) -> list[Enclosure]:
    boxes = max(1, _TILE_VALUES.get(x.corners.device.type, 2**24) // (x.corners[0, ..., 0].numel() * width))
    return [Enclosure(*parts) for parts in zip(*(part.split(boxes) for part in x))]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def _relax(slopes: Tensor, before: Enclosure, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Replace ReLU by a line below it where the slope is positive, and by its chord where it is negative."""
    low = (before.corners - before.radius).amin(1).clamp_(max=0)
    high = (before.corners + before.radius).amax(1).relu_()
    chord = high / (high - low)
    lift = torch.maximum(-low * chord, high * (1 - chord))
    falling = slopes.clamp(max=0)
    return (slopes - falling) * (high > -low)[boxes] + falling * chord[boxes], _dot(falling, lift[boxes])
