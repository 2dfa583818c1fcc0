"""AdamW, with Muon (Jordan et al., 2024) for the hidden weight matrices."""

import torch
from torch import Tensor, nn

WEIGHT_DECAY = 0.05
_MOMENTUM = 0.95


class Optimiser:
    """torch.optim.Muon always works in bfloat16, which crawls on processors without it; this takes the type to use."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.matrices = [p for p in parameters if p.ndim > 1 and min(p.flatten(1).shape) >= 64]
        others = [p for p in parameters if not any(p is matrix for matrix in self.matrices)]
        self.adam = torch.optim.AdamW([{"params": others}], weight_decay=WEIGHT_DECAY, fused=True)
        self.momenta, self.dtype = [torch.zeros_like(matrix) for matrix in self.matrices], dtype

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        self.adam.zero_grad()
        for matrix, momentum in zip(self.matrices, self.momenta):
            if matrix.grad is not None:
                momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
                update = _orthogonalised(matrix.grad.lerp_(momentum, _MOMENTUM).flatten(1), self.dtype)
                # Scaled to the size of a typical AdamW step, so that one learning rate serves both.
                size = 0.2 * max(update.shape) ** 0.5
                matrix.mul_(1 - rate * WEIGHT_DECAY).add_(update.reshape(matrix.shape), alpha=-rate * size)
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
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
