"""Networks that see a cloud on its own principal axes, so that rotating it barely matters."""

import torch
from torch import Tensor

from warpcert.models.pointnet import PointNet
from warpcert.models.pointnet2 import PointNet2


def on_principal_axes(points: Tensor) -> Tensor:
    """Shortest axis first, each pointing the way that the cloud is skewed."""
    with torch.autocast(points.device.type, enabled=False):
        centred = points - points.mean(1, keepdim=True)
        aligned = centred @ torch.linalg.eigh((centred.mT @ centred).detach().nan_to_num()).eigenvectors
    return aligned.where((aligned * aligned * aligned).sum(1, keepdim=True) >= 0, -aligned)


class AlignedPointNet(PointNet):
    architecture = "pointnet-aligned"

    def classify(self, points: Tensor) -> Tensor:
        return super().classify(on_principal_axes(points))


class AlignedPointNet2(PointNet2):
    architecture = "pointnet2-aligned"

    def classify(self, points: Tensor) -> Tensor:
        return super().classify(on_principal_axes(points))
