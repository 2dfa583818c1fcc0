"""Lower bounds on a PointNet's margins over boxes of parameters, rounding included.

Every neuron has a value at each corner of the box. Inside the box it is the multilinear interpolation of those,
give or take a tracked error. docs/derivations.md gives the argument for each step.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpcert.errors import look_up
from warpcert.models.folded import Folded, FoldedPointNet
from warpcert.ops.fallback import kernel_or_reference
from warpcert.ops.linear import activate, product
from warpcert.ops.pooling import winners

#: Covers underflow, in either type.
_TINY = 1e-30
#: Corners times points that are bounded at once: enough to spare calls, few enough to stay in cache.
_TILE_ROWS = {"cpu": 2**10, "cuda": 2**15}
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
        #: What rounding adds to a neuron's radius: this share of its terms' sizes, and an allowance for its bias.
        self.roundoff = self.rounding(self.weight.shape[1])
        self.allowance = self.bias_size * self.roundoff + _TINY

    @cached_property
    def by_input(self) -> tuple[np.ndarray, ...]:
        return _arrays(self.transposed, self.size.T, self.bias, self.allowance)

    @cached_property
    def by_output(self) -> tuple[np.ndarray, ...]:
        return _arrays(self.weight, self.bias, self.allowance)

    def rounding(self, terms: int) -> float:
        """A sum of n products errs by n roundoffs at most; 32 more cover folding, casts and the steps around it."""
        return 1.01 * ((terms + 32) * torch.finfo(self.dtype).eps + self._folding) / 2

    def __call__(self, x: Enclosure) -> Enclosure:
        x = Enclosure._make(part.to(self.dtype) for part in x)
        radius = x.radius.add(x.corners.abs().amax(1, keepdim=True) + 2 * x.slack(), alpha=self.roundoff)
        return Enclosure(
            product(x.corners, self.weight, self.bias),
            product(x.symbols, self.weight),
            product(radius, self.size, self.allowance),
        )


def _arrays(*tensors: Tensor) -> tuple[np.ndarray, ...]:
    return tuple(tensor.contiguous().numpy() for tensor in tensors)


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
        *narrow, widest = network.shared
        # Rounding in the first layers is amplified most, and they cost little, so they are always float64.
        self.narrow = [Affine(layer, torch.float64, device) for layer in narrow]
        # After the last of these, a gap meets one layer only, and has nothing to cancel against.
        self.new_symbols = [_NEW_SYMBOLS] * (len(narrow) - 1) + [0]
        self.widest = Affine(widest, dtype, device)
        self.head = [Affine(layer, dtype, device) for layer in network.head]

    def features(self, corners: Tensor, radius: Tensor) -> Enclosure:
        """From clouds at the corners (boxes, corners, points, 3), give or take `radius`, to the pooled features."""
        radius = radius[:, None]
        one_for_each_axis = radius * torch.eye(3, device=radius.device)[:, None]
        x = Enclosure(corners, symbols=one_for_each_axis, radius=0 * radius)
        lowers, uppers = zip(*map(self._pool, _tiles(x)))
        return Enclosure.between(torch.cat(lowers), torch.cat(uppers))

    def _shared(self, x: Enclosure) -> Enclosure:
        """All of those layers, but for the last activation. The symbols end in the radius."""
        for layer, new_symbols in zip(self.narrow, self.new_symbols):
            x = _relu(layer(x), layer.slope, new_symbols)
        corners, symbols, radius = self.widest(x)
        return Enclosure(corners, symbols[:, :0], radius.add_(symbols.abs_().sum(1, keepdim=True)))

    def _mean_pool(self, x: Enclosure) -> tuple[Tensor, Tensor]:
        values, _, radius = _relu_between(self._shared(x), self.widest.slope)
        rounding = self.widest.rounding(2 * values.shape[2])
        slack = (radius + (values.abs() + radius) * rounding).mean(2)
        return values.mean(2) - slack, values.mean(2) + slack

    def _max_pool(self, x: Enclosure) -> tuple[Tensor, Tensor]:
        """The maximum is at least either line at any one point, so long as all corners take the same."""
        at_best, radius, upper = kernel_or_reference("Numba", lambda: self._contenders(x), lambda: self._everyone(x))
        active, slope = (at_best.sum(1, keepdim=True) > 0).to(upper.dtype), self.widest.slope
        return (at_best - radius) * _line_under(active, slope), activate(upper, slope)

    def _everyone(self, x: Enclosure) -> tuple[Tensor, ...]:
        """Each channel's corners and radius at its best point, and the highest upper bound at each corner."""
        corners, _, radius = self._shared(x)
        best = winners(corners.sum(1))[:, None, None]
        at_best = corners.gather(2, best.expand(-1, corners.shape[1], -1, -1))
        return at_best[:, :, 0], radius.gather(2, best)[:, :, 0], corners.add_(radius).amax(2)

    def _contenders(self, x: Enclosure) -> tuple[Tensor, ...] | None:
        """The same on a CPU, where one interval for the whole box first shows which few points can win a channel."""
        if not x.corners.is_cpu:
            return None
        from warpcert.verification import cpu  # Numba is slow to import, and may fail to.

        boxes, corners, points, _ = x.corners.shape
        rows = torch.cat([part.transpose(1, 2) for part in x], 2).flatten(0, 1).contiguous()
        for layer, new_symbols in zip(self.narrow, self.new_symbols):
            before, rows = rows, rows.new_empty(len(rows), rows.shape[1] + new_symbols, len(layer.bias))
            cpu.narrow_layer(before.numpy(), corners, layer.by_input, layer.roundoff, layer.slope, rows.numpy())
        layer, rows = self.widest, rows.to(self.dtype)
        hulls = rows.new_empty(2, len(rows), rows.shape[2])
        cpu.hulls(rows.numpy(), corners, hulls.numpy())
        centre, radius = hulls.view(2, boxes, 1, points, -1)
        centre, _, radius = layer(Enclosure(centre, centre[:, :0], radius))
        best, ceiling = winners(centre[:, 0]).contiguous(), radius.add_(centre)[:, 0].contiguous()
        found, rows = rows.new_empty(3, *best.shape, corners), rows.unflatten(0, (boxes, points))
        cpu.contenders(rows.numpy(), layer.by_output, layer.roundoff, best.numpy(), ceiling.numpy(), found.numpy())
        return found.mT.contiguous().unbind()

    def margins(self, features: Enclosure, labels: Tensor, pairs: Tensor, enough: float) -> Tensor:
        """For each (box, rival) in `pairs`, a lower bound at each corner on the label's logit minus the rival's.

        The margin is carried backward through the head as a linear function, so that errors can cancel. Each layer
        gives a bound, and a pair goes no further once that is above `enough`.
        """
        inputs, activations = [features], []
        for layer in self.head[:-1]:
            activations.append(layer(inputs[-1]))
            inputs.append(_relu_between(activations[-1], layer.slope))
        boxes, rivals = pairs.T.contiguous()
        slopes = torch.zeros(len(pairs), len(self.head[-1].bias), dtype=self.dtype, device=pairs.device)
        slopes.scatter_(1, labels[boxes, None], 1.0).scatter_(1, rivals[:, None], -1.0)
        offset, waiting = slopes.new_full((len(pairs),), -_TINY), torch.arange(len(pairs), device=pairs.device)
        least = slopes.new_empty(len(pairs), features.corners.shape[1])
        for depth in reversed(range(len(self.head))):
            layer, x = self.head[depth], inputs[depth]
            size = product((x.corners.abs() + x.radius).amax(1), layer.size, layer.bias_size)
            rounding = layer.rounding(2 * sum(layer.weight.shape))
            offset += slopes @ layer.bias - _dot(slopes.abs(), size[boxes]) * rounding
            slopes = product(slopes, layer.transposed)
            least[waiting] = _least(slopes, x, boxes) + offset[:, None]
            short = ~(least[waiting].amin(1) > enough)
            if not depth or not short.any():
                break
            waiting, boxes = waiting[short], boxes[short]
            slopes, lift = _relax(slopes[short], activations[depth - 1], boxes, self.head[depth - 1].slope)
            offset = offset[short] + lift
        return least


def _least(slopes: Tensor, x: Enclosure, boxes: Tensor) -> Tensor:
    """Of each linear function, at each corner of its box. They go into a table by box, so that `x` is not copied."""
    slot = torch.arange(len(boxes), device=boxes.device) - torch.searchsorted(boxes, boxes)
    table = slopes.new_zeros(len(x.corners), int(slot.max()) + 1, slopes.shape[1])
    table[boxes, slot] = slopes
    return (table @ x.corners.mT - table.abs() @ x.radius.mT)[boxes, slot]


def _tiles(x: Enclosure) -> list[Enclosure]:
    _, corners, points, _ = x.corners.shape
    boxes = max(1, _TILE_ROWS.get(x.corners.device.type, 2**14) // (corners * points))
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
