"""The part of a PointNet that has been read so far. Each step gives a longer chain, or refuses."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from warpcert.errors import WarpcertError
from warpcert.models.folded import Folded, FoldedPointNet, Output
from warpcert.models.network import Card
from warpcert.ops.pooling import Pooling


class Unreadable(WarpcertError):
    """The network is no PointNet. The message is the first thing about it that a PointNet does not have."""


def affine(weight: Tensor, bias: Tensor | None = None) -> Folded:
    weight = weight.detach().to("cpu", torch.float64, copy=True)
    bias = weight.new_zeros(len(weight)) if bias is None else bias.detach().to(weight, copy=True)
    return Folded(weight, bias, bias.abs())


@dataclass(frozen=True)
class Chain:
    shared: tuple[Folded, ...] = ()
    pooling: Pooling | None = None
    #: The pool has reached all the points, in one step or several.
    pooled: bool = False
    head: tuple[Folded, ...] = ()
    #: A scale and a shift for each channel, waiting for a layer to be folded into.
    pending: Folded | None = None
    output: Output = "logits"
    #: Of the clouds that it starts from.
    columns: int = 3

    @property
    def width(self) -> int:
        layers = self.shared + self.head
        return len(layers[-1].bias) if layers else self.columns

    def linear(self, layer: Folded) -> "Chain":
        if self.pooling and not self.pooled:
            raise Unreadable("between two steps of a pool")
        layer = layer.after(self.pending) if self.pending else layer
        if self.pooled:
            return replace(self, head=(*self.head, layer), pending=None)
        return replace(self, shared=(*self.shared, layer), pending=None)

    def scaled(self, diagonal: Folded) -> "Chain":
        if self.pooling == "max" and not self.pooled and (diagonal.weight < 0).any():
            raise Unreadable("that changes a sign between two steps of a pool")
        if self._ends_in_a_bare_layer():
            return self._with_last(diagonal.after(self._last))
        return replace(self, pending=diagonal.after(self.pending) if self.pending else diagonal)

    def activated(self, slope: float) -> "Chain":
        if not 0 <= slope <= 1:
            raise Unreadable(f"with a slope of {slope:.3g}, outside 0 to 1")
        # A maximum commutes with an activation, so that one may follow the pool.
        after_maximum = self.pooling == "max" and not self.head and not self.pending and self._last.slope == 1
        chain = self if after_maximum else self._to_a_bare_layer()
        return chain._with_last(chain._last._replace(slope=slope))

    def pool(self, pooling: Pooling, complete: bool) -> "Chain":
        if self.pooling not in (None, pooling):
            raise Unreadable(f"after a {self.pooling} over some of the points")
        chain = self if self.shared else self._to_a_bare_layer()
        if pooling == "max" and not self.pooling and chain.pending and (chain.pending.weight < 0).any():
            chain = chain._reversed_channels_negated(chain.pending)
        return replace(chain, pooling=pooling, pooled=complete)

    def _reversed_channels_negated(self, pending: Folded) -> "Chain":
        """A negative scale makes the pool a minimum, and min f(y) = f(−max(−y)) for an activation f."""
        sign, last = 1 - 2 * (pending.weight < 0).double(), self._last
        bare = last._replace(weight=last.weight * sign[:, None], bias=last.bias * sign, slope=1.0)
        return replace(self._with_last(bare), head=(affine(sign.diag())._replace(slope=last.slope),))

    def finished(self, card: Card) -> FoldedPointNet:
        if not self.pooling or not self.pooled:
            raise Unreadable("no pool over all its points")
        chain = self._to_a_bare_layer()
        return FoldedPointNet(chain.shared, self.pooling, chain.head, card, self.output)

    @property
    def _last(self) -> Folded:
        return (self.shared + self.head)[-1]

    def _with_last(self, layer: Folded) -> "Chain":
        if self.head:
            return replace(self, head=(*self.head[:-1], layer))
        return replace(self, shared=(*self.shared[:-1], layer))

    def _ends_in_a_bare_layer(self) -> bool:
        layers = self.head if self.pooling else self.shared
        return bool(layers) and not self.pending and layers[-1].slope == 1

    def _to_a_bare_layer(self) -> "Chain":
        return self if self._ends_in_a_bare_layer() else self.linear(affine(torch.eye(self.width)))
