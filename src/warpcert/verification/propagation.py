"""Lower bounds on a PointNet's margins over boxes of parameters, rounding included.

Every neuron has a value at each corner of the box. Inside the box it is the multilinear interpolation of those,
give or take a tracked error. docs/derivations.md gives the argument for each step.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from warpcert.errors import look_up
from warpcert.models.folded import Folded, FoldedPointNet
from warpcert.ops.linear import activate, product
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
        if not self.symbols.shape[1]:
            return self.radius
        return self.radius + self.symbols.abs().sum(1, keepdim=True)

    @classmethod
    def between(cls, lower: Tensor, upper: Tensor) -> "Enclosure":
        return cls((upper + lower) / 2, lower[:, :0], (upper - lower) / 2)


class Affine:
    """A layer with its batch norm folded in, in one floating-point type."""

    def __init__(self, layer: Folded, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.slope = dtype, layer.slope
        self.weight, self.bias = layer.weight.to(device, dtype), layer.bias.to(device, dtype)
        self.size, self.bias_size = self.weight.abs(), layer.terms.to(device, dtype)
        self._folding = layer.roundoffs * torch.finfo(torch.float64).eps
        self.transposed = self.weight.T.contiguous()

    def rounding(self, terms: int) -> float:
        """A sum of n products errs by n roundoffs at most; 32 more cover folding, casts and the steps around it."""
        return 1.01 * ((terms + 32) * torch.finfo(self.dtype).eps + self._folding) / 2

    def __call__(self, x: Enclosure) -> Enclosure:
        x = Enclosure._make(part.to(self.dtype) for part in x)
        rounding = self.rounding(self.weight.shape[1])
        radius = x.radius.add(x.corners.abs().amax(1, keepdim=True) + 2 * x.slack(), alpha=rounding)
        return Enclosure(
            product(x.corners, self.weight, self.bias),
            product(x.symbols, self.weight),
            product(radius, self.size, self.bias_size * rounding + _TINY),
        )


def _line_under(active: Tensor, slope: float) -> Tensor:
    """The slope of the side of a leaky ReLU that was chosen. Either side's line lies under the whole function."""
    return active.clamp(min=slope) if slope else active


def _relu(x: Enclosure, slope: float, new_symbols: int) -> Enclosure:
    """A leaky ReLU is one of its two lines, chosen once for the box, plus a gap. The largest gaps become symbols."""
    if slope == 1:
        return x
    active = (x.corners.sum(1, keepdim=True) > 0).to(x.corners.dtype)
    half_gap = torch.addcmul(x.slack(), x.corners, 1 - 2 * active).relu_().mul_((1 - slope) / 2)
    widest, line = half_gap.amax(1, keepdim=True), _line_under(active, slope)
    symbols = [x.symbols * line]
    for _ in range(new_symbols):
        largest = widest.max(-1, keepdim=True)
        symbols.append(torch.zeros_like(widest).scatter_(-1, largest.indices, largest.values))
        widest -= symbols[-1]
    return Enclosure(half_gap.addcmul_(x.corners, line), torch.cat(symbols, 1), widest.addcmul_(x.radius, line))


def _relu_between(x: Enclosure, slope: float) -> Enclosure:
    """The same on each corner's own interval: tighter, at the price of a radius for each corner."""
    active = (x.corners.sum(1, keepdim=True) > 0).to(x.corners.dtype)
    lower = (x.corners - x.radius) * _line_under(active, slope)
    return Enclosure.between(lower, activate(x.corners + x.radius, slope, in_place=True))


class Bounder:
    def __init__(self, network: FoldedPointNet, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self._pool = look_up("pooling for verify", network.pooling, {"max": self._max_pool, "mean": self._mean_pool})
        # Rounding in the first layers is amplified most, and they cost little, so they are always float64.
        self.shared = [Affine(layer, torch.float64, device) for layer in network.shared[:-2]]
        self.shared += [Affine(layer, dtype, device) for layer in network.shared[-2:]]
        self.head = [Affine(layer, dtype, device) for layer in network.head]

    def features(self, corners: Tensor, radius: Tensor) -> Enclosure:
        """From clouds at the corners (boxes, corners, points, 3), give or take `radius`, to the pooled features."""
        radius = radius[:, None]
        one_for_each_axis = radius * torch.eye(3, device=radius.device)[:, None]
        x = Enclosure(corners, symbols=one_for_each_axis, radius=0 * radius)
        lowers, uppers = [], []
        # Narrow layers take many boxes at once, to spare calls; the widest takes few, to stay in cache.
        for block in _tiles(x, 256):
            for tile in _tiles(self._narrow(block), 1024):
                lower, upper = self._pool(_without_symbols(self.shared[-1](tile)))
                lowers.append(lower)
                uppers.append(upper)
        return Enclosure.between(torch.cat(lowers), torch.cat(uppers))

    def _narrow(self, x: Enclosure) -> Enclosure:
        for layer in self.shared[:-1]:
            # After the last of these, a gap meets one layer only, and has nothing to cancel against.
            x = _relu(layer(x), layer.slope, 0 if layer is self.shared[-2] else _NEW_SYMBOLS)
        return x

    def _mean_pool(self, x: Enclosure) -> tuple[Tensor, Tensor]:
        values, _, radius = _relu_between(x, self.shared[-1].slope)
        rounding = self.shared[-1].rounding(2 * values.shape[2])
        slack = (radius + (values.abs() + radius) * rounding).mean(2)
        return values.mean(2) - slack, values.mean(2) + slack

    def _max_pool(self, x: Enclosure) -> tuple[Tensor, Tensor]:
        # The maximum is at least either line at any one point, so long as all corners take the same.
        score = x.corners.sum(1, keepdim=True)
        best = winners(score[:, 0])[:, None, None]
        at_best = x.corners.gather(2, best.expand(-1, x.corners.shape[1], -1, -1))
        active, slope = (score.gather(2, best) > 0).to(score.dtype), self.shared[-1].slope
        lower = (at_best - x.radius.gather(2, best)) * _line_under(active, slope)
        return lower[:, :, 0], activate(x.corners.add_(x.radius).amax(2), slope, in_place=True)

    def margins(self, features: Enclosure, labels: Tensor, pairs: Tensor) -> Tensor:
        """For each (box, rival) in `pairs`, a lower bound at each corner on the label's logit minus the rival's.

        The margin is carried backward through the head as a linear function, so that errors can cancel.
        """
        inputs, activations = [features], []
        for layer in self.head[:-1]:
            activations.append(layer(inputs[-1]))
            inputs.append(_relu_between(activations[-1], layer.slope))
        boxes, rivals = pairs.unbind(1)
        slopes = torch.zeros(len(pairs), len(self.head[-1].bias), dtype=self.dtype, device=pairs.device)
        slopes.scatter_(1, labels[boxes, None], 1.0).scatter_(1, rivals[:, None], -1.0)
        offset = slopes.new_full((len(pairs),), -_TINY)
        for depth in reversed(range(len(self.head))):
            layer, x = self.head[depth], inputs[depth]
            size = product((x.corners.abs() + x.radius).amax(1), layer.size, layer.bias_size)
            rounding = layer.rounding(2 * sum(layer.weight.shape))
            offset += slopes @ layer.bias - _dot(slopes.abs(), size[boxes]) * rounding
            slopes = product(slopes, layer.transposed)
            if depth:
                slopes, lift = _relax(slopes, activations[depth - 1], boxes, self.head[depth - 1].slope)
                offset += lift
        # Pairs go back into a table by box, so that the features need not be copied for each.
        boxes = boxes.contiguous()
        slot = torch.arange(len(pairs), device=pairs.device) - torch.searchsorted(boxes, boxes)
        table = slopes.new_zeros(len(labels), int(slot.max()) + 1, slopes.shape[1])
        table[boxes, slot] = slopes
        least = table @ features.corners.mT - table.abs() @ features.radius.mT
        return least[boxes, slot] + offset[:, None]


def _without_symbols(x: Enclosure) -> Enclosure:
    """The symbols go into the radius. This overwrites `x`."""
    radius = x.radius.add_(x.symbols.abs_().sum(1, keepdim=True))
    return Enclosure(x.corners, x.symbols[:, :0], radius)


def _tiles(x: Enclosure, width: int) -> list[Enclosure]:
    _, corners, points, _ = x.corners.shape
    boxes = max(1, _TILE_VALUES.get(x.corners.device.type, 2**24) // (corners * points * width))
    return [
        Enclosure._make(tile) for tile in zip(x.corners.split(boxes), x.symbols.split(boxes), x.radius.split(boxes))
    ]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def _relax(slopes: Tensor, before: Enclosure, boxes: Tensor, leak: float) -> tuple[Tensor, Tensor]:
    """Replace ReLU by a line below it where the slope is positive, and by its chord where it is negative.

    A leaky ReLU is `leak` times its input, plus 1 − `leak` times a ReLU.
    """
    low = (before.corners - before.radius).amin(1).clamp_(max=0)
    high = (before.corners + before.radius).amax(1).relu_()
    chord = high / (high - low)
    lift = torch.maximum(-low * chord, high * (1 - chord))
    falling = slopes.clamp(max=0)
    mostly_active = (high > -low)[boxes]
    relaxed = (slopes - falling) * mostly_active + falling * chord[boxes]
    if leak:
        relaxed = leak * slopes + (1 - leak) * relaxed
    return relaxed, (1 - leak) * _dot(falling, lift[boxes])
