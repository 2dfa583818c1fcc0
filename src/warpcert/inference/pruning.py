"""The shortcut for PointNets: which of their wide layers can be pruned, and how fine a table an object repays."""

from typing import Any

import torch
from torch import Tensor, nn

from warpcert.inference.backends import Backend, Fused
from warpcert.inference.batching import Batcher
from warpcert.models import Network
from warpcert.models.pointnet import PointNet, TNetPointNet
from warpcert.ops import MLP
from warpcert.ops.devices import inference_dtype, integer_dtype
from warpcert.ops.fused import fuse
from warpcert.ops.pruned import BRICK, REACHES, PrunedMLP, is_prunable

#: For all of a network's tables, were every voxel filled.
MOST_BYTES = 290 * 10**6
#: A brick of the grid is worth this many points through the plain layers, counting that many are never filled.
_POINTS_A_BRICK = 180
#: A coarser grid, or a smaller cloud, prunes too little.
_LEAST_BRICKS_ACROSS, _LEAST_POINTS = 5, 32


def _functions_of_position(network: Network) -> list[list[MLP]]:
    """Each is MLPs in a row that end in a max-pool."""
    if isinstance(network, PointNet) and network.pooling == "max":
        return [[network.shared]]
    if isinstance(network, TNetPointNet):
        # The last wide layer comes after a 64×64 matrix of each cloud's own, which no table can foresee.
        return [[network.input_transform.shared], [network.lift, network.feature_transform.shared]]
    return []


def voxels_across(network: Network, points: int, draws: int) -> int:
    """The finest grid that one object's draws repay, whatever other objects there are. Zero if none does."""
    functions = _functions_of_position(network)
    if not functions or not all(map(is_prunable, functions)) or points < _LEAST_POINTS:
        return 0
    channels = sum(mlps[-1].layers[-1].linear.out_features for mlps in functions)
    bricks = min(points * draws / _POINTS_A_BRICK, MOST_BYTES / (len(REACHES) * channels * BRICK**3))
    across = int(bricks ** (1 / 3))
    return BRICK * across if across >= _LEAST_BRICKS_ACROSS else 0


class Pruned(Fused):
    """As `Fused`, without the products that a table says cannot win the max-pool."""

    # A missed winner is rare, so an object's first draws may well show none.
    least_tolerance = 5e-3

    def __init__(self, network: Network, batcher: Batcher, across: int) -> None:
        # bfloat16 is worth its error only where a wide layer stays dense.
        choose = inference_dtype if isinstance(network, TNetPointNet) else integer_dtype
        super().__init__(network, batcher, choose(batcher.device) or torch.float32)
        self.across = across

    @property
    def precision(self) -> str:
        return "int16" if self.dtype == torch.float32 else super().precision

    @property
    def name(self) -> str:
        return "pruned"

    def build(self) -> nn.Module:
        fused: Any = fuse(self.network, self.dtype)
        on_input, *later = _functions_of_position(self.network)
        first = PrunedMLP(on_input, self.across, self.dtype, unit_objects=self.network.card.wants_normalising)
        if later:
            second = PrunedMLP(later[0], self.across, self.dtype, unit_objects=False)
            fused.input_transform.shared = first
            fused.feature_transform = _FeatureTransform(fused.lift, second, fused.feature_transform.head)
            fused.lift = nn.Identity()
        else:
            fused.shared = first
        return fused


class Pruning:
    """Decides where the pruned backend is used. It keeps the last one, and so one set of tables."""

    def __init__(self, wanted: bool) -> None:
        self.wanted = wanted
        self._last: Pruned | None = None

    def added_to(self, backends: list[Backend], points: int, draws: int) -> list[Backend]:
        """In place of the 16-bit shortcut, for objects with about this many draws each."""
        first, last = backends[0], self._last
        across = voxels_across(first.network, points, draws) if self.wanted and isinstance(first, Fused) else 0
        if not across:
            return backends
        if last is None or (last.network, last.across) != (first.network, across):
            last = self._last = Pruned(first.network, first.batcher, across)
        return [last, *backends[-2:]]

    def bytes_held(self) -> int:
        modules = self._last.fused.modules() if self._last else ()
        return sum(module.bytes_held() for module in modules if isinstance(module, PrunedMLP))


class _FeatureTransform(nn.Module):
    """The lift and the second T-Net as one. The first T-Net only moves points, so this is a function of where to."""

    def __init__(self, lift: nn.Module, shared: PrunedMLP, head: nn.Module) -> None:
        super().__init__()
        self.lift, self.shared, self.head = lift, shared, head

    def forward(self, points: Tensor) -> Tensor:
        features = self.lift(points)
        identity = torch.eye(features.shape[-1], device=points.device)
        return features @ (self.head(self.shared(points)).view(-1, *identity.shape) + identity)
