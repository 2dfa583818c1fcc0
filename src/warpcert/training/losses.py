"""What training minimises."""

from torch import Tensor
from torch.nn import functional as F

LABEL_SMOOTHING = 0.1


def training_loss(logits: Tensor, labels: Tensor, consistency: float) -> Tensor:
    """Cross-entropy over `logits` (copies, batch, classes), each copy under different noise.

    `consistency` weighs the copies' divergence from their mean (Jeong and Shin, NeurIPS 2020).
    """
    loss = F.cross_entropy(logits.flatten(0, 1), labels.repeat(len(logits)), label_smoothing=LABEL_SMOOTHING)
    if not consistency:
        return loss
    each = logits.log_softmax(-1)
    mean = each.exp().mean(0).clamp(min=1e-12)
    return loss + consistency * (mean * (mean.log() - each)).sum(-1).mean()
