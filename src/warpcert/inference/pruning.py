"""The shortcut for PointNets: which of their wide layers are fixed functions of position, and so can be pruned."""

import torch
from torch import Tensor, nn

from warpcert.inference.backends import Fused
from warpcert.inference.batching import Batcher
from warpcert.models import Network
from warpcert.models.pointnet import PointNet, TNetPointNet
from warpcert.ops.fused import fuse
from warpcert.ops.pruned import PrunedMLP, is_prunable


def can_prune(network: Network) -> bool:
    if isinstance(network, PointNet):
        return network.pooling == "max" and is_prunable(network.shared)
    return isinstance(network, TNetPointNet)


class Pruned(Fused):
    """As `Fused`, without the products that a table says cannot win the max-pool."""

    # A missed winner is rare, so an object's first draws may well show none.
    least_tolerance = 5e-3

    def __init__(self, network: Network, batcher: Batcher, reduced: torch.dtype | None) -> None:
        """bfloat16 is worth its error only where a wide layer stays dense."""
        #: Rounding to bfloat16 would move values by more than a ceiling allows for.
        self.table_dtype = torch.int16 if reduced == torch.int16 else torch.float32
        super().__init__(network, batcher, reduced if reduced and isinstance(network, TNetPointNet) else self.table_dtype)

    @property
    def name(self) -> str:
        return "pruned"

    def build(self) -> nn.Module:
        network, fused = self.network, fuse(self.network, self.dtype)
        if isinstance(network, TNetPointNet):
            # The last wide layer comes after a 64×64 matrix of each cloud's own, which no table can foresee.
            fused.input_transform.shared = PrunedMLP([network.input_transform.shared], self.table_dtype)
            shared = PrunedMLP([network.lift, network.feature_transform.shared], self.table_dtype)
            fused.feature_transform = _FeatureTransform(fused.lift, shared, fused.feature_transform.head)
            fused.lift = nn.Identity()
        else:
            fused.shared = PrunedMLP([network.shared], self.table_dtype)
        return fused


class _FeatureTransform(nn.Module):
    """The lift and the second T-Net as one. The first T-Net only moves points, so this is a function of where to."""

    def __init__(self, lift: nn.Module, shared: PrunedMLP, head: nn.Module) -> None:
        super().__init__()
        self.lift, self.shared, self.head = lift, shared, head

    def forward(self, points: Tensor) -> Tensor:
        features = self.lift(points)
        identity = torch.eye(features.shape[-1], device=points.device)
        return features @ (self.head(self.shared(points)).view(-1, *identity.shape) + identity)
