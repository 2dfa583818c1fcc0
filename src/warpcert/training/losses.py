"""What training minimises."""

from torch import Tensor
from torch.nn import functional as F

LABEL_SMOOTHING = 0.1


def training_loss(logits: Tensor, labels: Tensor, copies: int, consistency: float) -> Tensor:
    """Cross-entropy over `logits` (copies × objects, classes), each copy under different noise.

    `consistency` weighs the copies' divergence from their mean (Jeong and Shin, NeurIPS 2020).
    """
    loss = F.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING)
    if not consistency:
        return loss
    each = logits.log_softmax(-1).unflatten(0, (copies, -1))
    mean = each.exp().mean(0).clamp(min=1e-12)
    return loss + consistency * (mean * (mean.log() - each)).sum(-1).mean()
