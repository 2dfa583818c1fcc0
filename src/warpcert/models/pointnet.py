"""PointNet (Qi et al., CVPR 2017), without and with its T-Nets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from warpcert.models.network import Network
from warpcert.ops import MLP, eigenvectors
from warpcert.ops.pooling import Pooling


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
    ) -> None:
        super().__init__(classes=classes, shared=shared, head=head, pooling=pooling)
        self.pooling = pooling
        self.shared = MLP([3, *shared])
        self.head = MLP([shared[-1], *head], dropout=0.3, logits=classes)

    def classify(self, points: Tensor) -> Tensor:
        return self.head(self.shared(points, self.pooling))


class AlignedPointNet(PointNet):
    """PointNet on the cloud's principal axes. Rotating the cloud then only flips axes, which smoothing votes over."""

    architecture = "pointnet-aligned"

    def classify(self, points: Tensor) -> Tensor:
        with torch.autocast(points.device.type, enabled=False):
            centred = points - points.mean(1, keepdim=True)
            scatter = (centred.mT @ centred).detach().nan_to_num()
            aligned = centred @ eigenvectors(scatter)
        return super().classify(aligned)


class TNet(nn.Module):
    """Predicts a matrix from the rows, and multiplies them by it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.shared = MLP([size, 64, 128, 1024])
        self.head = MLP([1024, 512, 256], logits=size * size)
        for parameter in self.head.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, rows: Tensor) -> Tensor:
        size = rows.shape[-1]
        change = self.head(self.shared(rows, "max")).view(-1, size, size)
        return rows @ (change + torch.eye(size, device=rows.device))


class TNetPointNet(Network):
    architecture = "pointnet-tnet"
    relative_cost = 3

    def __init__(self, classes: int, shared: Sequence[int] = (64, 128, 1024), head: Sequence[int] = (512, 256)) -> None:
        super().__init__(classes=classes, shared=shared, head=head)
        self.input_transform = TNet(3)
        self.lift = MLP([3, shared[0]])
        self.feature_transform = TNet(shared[0])
        self.shared = MLP(shared, last_slope=1.0)
        self.head = MLP([shared[-1], *head], dropout=0.3, logits=classes)

    def classify(self, points: Tensor) -> Tensor:
        features = self.feature_transform(self.lift(self.input_transform(points)))
        return self.head(self.shared(features, "max"))
