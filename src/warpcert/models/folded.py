"""A PointNet as bare arithmetic: matrices, slopes and one pool. It is all that the verifier's bounds read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from warpcert.features import width_of
from warpcert.models.network import Card
from warpcert.models.pointnet import PointNet
from warpcert.ops import Layer
from warpcert.ops.fused import fold, norm_as_affine, own_bias
from warpcert.ops.pooling import Pooling

Output = Literal["logits", "probabilities", "log-probabilities"]
#: A power of two, so that a batch norm with a variance of 1 − this changes nothing.
_EPSILON = 2.0**-16
#: Float32 probabilities below this are near their underflow.
_LEAST_PROBABILITY = 1e-35


class Folded(NamedTuple):
    """`leaky_relu(weight @ x + bias, slope)`, in float64 on the CPU. A weight with one axis is a diagonal."""

    weight: Tensor
    bias: Tensor
    #: The bias may be a small difference of large terms. Its error scales with the sum of their sizes.
    terms: Tensor
    #: 0 is ReLU, and 1 is no activation.
    slope: float = 1.0
    #: How many float64 roundoffs the folding may have cost, beyond those of one batch norm.
    roundoffs: int = 0

    @classmethod
    def of(cls, layer: Layer) -> "Folded":
        mean, scale, shift = norm_as_affine(layer)
        return cls(*fold(layer), (own_bias(layer).abs() + mean.abs()) * scale.abs() + shift.abs(), layer.slope)

    def after(self, inner: "Folded") -> "Folded":
        """Both in one layer. One must be diagonal, so that no weight is a sum, and `inner` has no activation."""
        roundoffs = self.roundoffs + inner.roundoffs + len(inner.bias) + 16
        if self.weight.ndim == 1:
            weight = inner.weight * (self.weight if inner.weight.ndim == 1 else self.weight[:, None])
            bias, terms = self.weight * inner.bias, self.weight.abs() * inner.terms
        else:
            weight = self.weight * inner.weight
            bias, terms = self.weight @ inner.bias, self.weight.abs() @ inner.terms
        return Folded(weight, self.bias + bias, self.terms + terms, self.slope, roundoffs)

    def equals(self, other: "Folded") -> bool:
        return self.slope == other.slope and self.weight.equal(other.weight) and self.bias.equal(other.bias)


@dataclass(frozen=True, eq=False)
class FoldedPointNet:
    shared: tuple[Folded, ...]
    pooling: Pooling
    #: The last of these has no activation.
    head: tuple[Folded, ...]
    card: Card
    #: What the network that this stands for makes of its logits.
    output: Output = "logits"

    @classmethod
    def of(cls, network: PointNet) -> "FoldedPointNet":
        shared, head = (tuple(map(Folded.of, mlp.layers)) for mlp in (network.shared, network.head))
        return cls(shared, network.pooling, head, network.card)

    def equals(self, other: "FoldedPointNet") -> bool:
        plans = {(len(own.shared), own.pooling, len(own.head), own.output) for own in (self, other)}
        return len(plans) == 1 and all(map(Folded.equals, self.shared + self.head, other.shared + other.head))

    @cached_property
    def _state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, layers in (("shared", self.shared), ("head", self.head)):
            for position, layer in enumerate(layers):
                ones = torch.ones_like(layer.bias, dtype=torch.float32)
                linear = {"weight": layer.weight.float().contiguous(), "bias": layer.bias.float()}
                norm = {"weight": ones, "bias": 0 * ones, "running_mean": 0 * ones, "running_var": ones - _EPSILON}
                state |= {f"{name}.{position}.linear.{part}": tensor for part, tensor in linear.items()}
                state |= {f"{name}.{position}.norm.{part}": tensor for part, tensor in norm.items()}
                state[f"{name}.{position}.norm.num_batches_tracked"] = torch.tensor(0)
        return state

    @torch.inference_mode(False)  # Gradients may pass through it, wherever it was built.
    def network(self, device: torch.device) -> PointNet:
        """The same function, up to the logits, in float32 and in the form that the fast paths take."""
        shared, (*head, classes) = ([len(layer.bias) for layer in part] for part in (self.shared, self.head))
        with torch.device("meta"):
            network = PointNet(classes, shared, head, self.pooling, width_of(self.card.features))
        network.load_state_dict(self._state, strict=False, assign=True)  # The logits have no batch norm.
        for layer, folded in zip(network.shared.layers + network.head.layers, self.shared + self.head):
            layer.slope = folded.slope
            if layer.norm:
                layer.norm.eps = _EPSILON
        network.card = self.card
        return network.to(device).eval().requires_grad_(False)

    def as_logits(self, outputs: Tensor, clouds: Tensor) -> Tensor:
        """The real network's `outputs` on these clouds, in their order, on a scale on which margins can be compared.

        A probability that underflows has lost its logit. This network's then stands in, far behind the leader.
        """
        if self.output != "probabilities":
            return outputs
        logits, lost = outputs.double().clamp(min=_LEAST_PROBABILITY).log(), outputs < _LEAST_PROBABILITY
        rows = lost.any(1)
        if rows.any():
            with torch.no_grad():
                network = self.network(clouds.device)
                own = torch.cat([network(some) for some in clouds[rows].split(16)]).log_softmax(1).cpu()
            logits[lost] = logits[lost].minimum(own[lost[rows]])
        return logits
