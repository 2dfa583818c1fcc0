"""PointNet (Qi et al., CVPR 2017), without and with its T-Nets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from warpcert.deformations.normals import carried
from warpcert.features import NORMALS, columns_of
from warpcert.models.network import Network
from warpcert.ops import MLP, eigenvectors
from warpcert.ops.pooling import Pooling

#: Whitening adds this share of a cloud's variance in every direction, so that a flat object stays flat.
_LEAST_VARIANCE = 0.003
#: Enough to converge at that share. The spread leaves a cloud about the size of a normalised one.
_WHITENING_STEPS, _WHITENED_SPREAD = 10, 0.4


class PointNet(Network):
    """Shared layers, a pool and a head: the network of 3DCertify and 3DeformRS."""

    architecture = "pointnet"
    relative_cost = 1

    def __init__(
        self,
        classes: int,
        shared: Sequence[int] = (64, 64, 64, 128, 1024),
        head: Sequence[int] = (512, 256),
        pooling: Pooling = "max",
        channels: int = 3,
    ) -> None:
        super().__init__(channels, classes=classes, shared=shared, head=head, pooling=pooling)
        self.pooling = pooling
        self.shared = MLP([channels, *shared])
        self.head = MLP([shared[-1], *head], dropout=0.3, logits=classes)

    def classify(self, points: Tensor) -> Tensor:
        return self.head(self.shared(points, self.pooling))


class AlignedPointNet(PointNet):
    """PointNet on the cloud's principal axes. Rotating the cloud then only flips axes, which smoothing votes over."""

    architecture = "pointnet-aligned"

    def classify(self, points: Tensor) -> Tensor:
        with torch.autocast(points.device.type, enabled=False):
            centred = points[..., :3] - points[..., :3].mean(1, keepdim=True)
            scatter = (centred.mT @ centred).detach().nan_to_num()
            axes = eigenvectors(scatter)
            columns = [centred @ axes]
            for feature, own in columns_of(self.card.features).items():
                columns.append(points[..., own] @ axes if feature == NORMALS else points[..., own])
        return super().classify(torch.cat(columns, -1))


class WhitenedPointNet(PointNet):
    """PointNet on the cloud stretched to one spread in every direction. An affine map then does little but turn it."""

    architecture = "pointnet-whitened"

    def classify(self, points: Tensor) -> Tensor:
        with torch.autocast(points.device.type, enabled=False):
            centre = points[..., :3].mean(1, keepdim=True)
            matrix = _whitening(points[..., :3] - centre)
            points = carried(
                points, self.card.features, lambda own: (own - centre) @ matrix, affine=True, per_point=False
            )
        return super().classify(points)


def _whitening(centred: Tensor) -> Tensor:
    """The covariance's inverse square root, by coupled Newton-Schulz steps. Being symmetric, it turns nothing."""
    identity = torch.eye(3, dtype=centred.dtype, device=centred.device)
    covariance = centred.mT @ centred / centred.shape[1]
    variance = (covariance * identity).sum((1, 2), keepdim=True).clamp(min=1e-30)
    root, inverse = (covariance / variance + _LEAST_VARIANCE * identity) / (1 + _LEAST_VARIANCE), identity
    for _ in range(_WHITENING_STEPS):
        step = 1.5 * identity - 0.5 * inverse @ root
        root, inverse = root @ step, step @ inverse
    return inverse * (_WHITENED_SPREAD * variance.rsqrt())


class TNet(nn.Module):
    """Predicts a matrix from the rows, and multiplies their first `size` columns by it."""

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        self.size = size
        self.shared = MLP([channels, 64, 128, 1024])
        self.head = MLP([1024, 512, 256], logits=size * size)
        for parameter in self.head.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, rows: Tensor) -> Tensor:
        size = self.size
        change = self.head(self.shared(rows, "max")).view(-1, size, size)
        turned = rows[..., :size] @ (change + torch.eye(size, device=rows.device))
        return turned if rows.shape[-1] == size else torch.cat([turned, rows[..., size:]], -1)


class TNetPointNet(Network):
    architecture = "pointnet-tnet"
    relative_cost = 3

    def __init__(
        self, classes: int, shared: Sequence[int] = (64, 128, 1024), head: Sequence[int] = (512, 256), channels: int = 3
    ) -> None:
        super().__init__(channels, classes=classes, shared=shared, head=head)
        self.input_transform = TNet(3, channels)
        self.lift = MLP([channels, shared[0]])
        self.feature_transform = TNet(shared[0], shared[0])
        self.shared = MLP(shared, last_slope=1.0)
        self.head = MLP([shared[-1], *head], dropout=0.3, logits=classes)

    def classify(self, points: Tensor) -> Tensor:
        features = self.feature_transform(self.lift(self.input_transform(points)))
        return self.head(self.shared(features, "max"))
