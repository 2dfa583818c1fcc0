"""Looks for small moves of the points that change the class. It proves nothing: the real network confirms a find."""

import torch
from torch import Tensor, nn

_STEPS = 24


def worst_moves(network: nn.Module, clouds: Tensor, label: int, jitter: float) -> Tensor:
    """For each float64 cloud, moves no longer than `jitter` that leave the label the least lead that was found."""
    # Rounding the moved cloud to float32 must not take a point out of its ball.
    radius = max(0.0, jitter - 2 * torch.finfo(torch.float32).eps * (float(clouds.abs().max()) + jitter))
    with torch.inference_mode(False), torch.enable_grad():
        clouds, labels = clouds.clone(), torch.full((len(clouds), 1), label, device=clouds.device)
        moves, best = torch.zeros_like(clouds), torch.zeros_like(clouds)
        least = clouds.new_full((len(clouds),), torch.inf)
        for step in range(_STEPS):
            leads = lead_of(labels, network((clouds + moves.requires_grad_()).float()))
            [slope] = torch.autograd.grad(leads.sum(), moves)
            moves, leads = moves.detach(), leads.detach()
            best, least = moves.where((leads < least)[:, None, None], best), least.minimum(leads)
            moves = moves - radius * (1 - step / _STEPS) * nn.functional.normalize(slope, dim=2, eps=1e-30)
            moves = moves * (radius / moves.norm(dim=2, keepdim=True).clamp(min=1e-30)).clamp(max=1)
    return best


def lead_of(labels: Tensor, logits: Tensor) -> Tensor:
    """Of each row's label, in (rows, 1), over its best rival."""
    return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).amax(1)
