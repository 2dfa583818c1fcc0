"""AdamW, with Muon for the hidden weight matrices.

The algorithm and its Newton-Schulz coefficients are from Keller Jordan et al., "Muon: An optimizer for hidden layers in
neural networks" (2024), https://kellerjordan.github.io/posts/muon/. Its weight decay and the 0.2·√max(shape) scaling
are from Liu et al., "Muon is Scalable for LLM Training" (2025), arXiv:2502.16982.
"""

import torch
from torch import Tensor, nn

from warpcert.ops.devices import is_recording

WEIGHT_DECAY = 0.05
_MOMENTUM = 0.95
#: Each step takes a singular value s to a·s + b·s³ + c·s⁵.
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Optimiser:
    """torch.optim.Muon always works in bfloat16, which crawls on processors without it; this takes the type to use."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        self.matrices, others = [], []
        for parameter in network.parameters():
            if not parameter.requires_grad:
                continue
            if parameter.ndim > 1 and min(parameter.flatten(1).shape) >= 64:
                self.matrices.append(parameter)
            else:
                others.append(parameter)
        self.adam = torch.optim.AdamW([{"params": others}], weight_decay=WEIGHT_DECAY, fused=True)
        self.momenta = [torch.zeros_like(matrix) for matrix in self.matrices]
        self.dtype = dtype

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        """The rate is a tensor so that a recorded step can take another."""
        self.adam.param_groups[0].update(lr=rate, capturable=is_recording(rate))
        self.adam.step()
        self.adam.zero_grad()
        kept = 1 - rate * WEIGHT_DECAY
        for matrix, momentum in zip(self.matrices, self.momenta):
            if matrix.grad is not None:
                momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
                nesterov = matrix.grad.lerp_(momentum, _MOMENTUM)
                update = _orthogonalised(nesterov.flatten(1), self.dtype)
                # Scaled to the size of a typical AdamW step, so that one learning rate serves both.
                size = 0.2 * max(update.shape) ** 0.5
                matrix.mul_(kept).addcmul_(update.reshape(matrix.shape), rate, value=-size)
                matrix.grad = None

    def state_dict(self) -> dict:
        return {"adam": self.adam.state_dict(), "momenta": self.momenta}

    def load_state_dict(self, state: dict) -> None:
        self.adam.load_state_dict(state["adam"])
        for momentum, saved in zip(self.momenta, state["momenta"]):
            momentum.copy_(saved)


def _orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz steps that take every singular value close to 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T, dtype).T
    matrix = (matrix / matrix.norm().clamp(min=1e-12)).to(dtype).contiguous()
    a, b, c = _NEWTON_SCHULZ
    for _ in range(4):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=a)
    return matrix
