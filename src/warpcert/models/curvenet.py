"""CurveNet (Xiang et al., ICCV 2021): residual blocks on neighbours, enriched by curves walked through the cloud."""

from collections.abc import Sequence
from types import ModuleType
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warpcert import ops
from warpcert.models.network import Network
from warpcert.ops.kernels import numba_or

_SLOPE = 0.2
#: Points, pooling radius, width, and the number and length of the curves (None for no curves).
Stage = tuple[int, float, int, Sequence[int] | None]
PUBLISHED: Sequence[Stage] = (
    (1024, 0.05, 64, (100, 5)),
    (1024, 0.05, 128, (100, 5)),
    (256, 0.1, 256, None),
    (64, 0.2, 512, None),
)


def _projection(inputs: int, outputs: int, precise: bool = True) -> ops.MLP:
    return ops.MLP([inputs, outputs], bias=False, slope=1.0, precise=precise)


class Walk(nn.Module):
    """Walks from the points with the most attention; at each step a learnt score picks the next neighbour."""

    def __init__(self, width: int, curves: int, length: int) -> None:
        super().__init__()
        self.curves, self.length = curves, length
        self.attention = nn.Linear(width, 1, bias=False)
        self.agent = _projection(2 * width, 1)
        self.momentum = _projection(2 * width, 2)

    def forward(self, features: Tensor, neighbours: Tensor) -> Tensor:
        """The features along each curve: (batch, curves, length, width)."""
        attention = self.attention(features).sigmoid()
        features = features * attention
        position = attention[..., 0].topk(self.curves, sorted=False).indices
        if self.training or torch.is_grad_enabled() or features.dtype != torch.float32:
            return self._step_by_step(features, neighbours, position)

        def in_kernel(cpu: ModuleType) -> Tensor:
            (agent,), (kept, passed_on) = (
                _as_matrix(own, 2 * features.shape[-1]) for own in (self.agent, self.momentum)
            )
            return ops.gather(features, cpu.walk(features, neighbours, position, agent, kept - passed_on, self.length))

        return numba_or(features.device, in_kernel, lambda: self._step_by_step(features, neighbours, position))

    def _step_by_step(self, features: Tensor, neighbours: Tensor, position: Tensor) -> Tensor:
        current = summary = ops.gather(features, position)
        steps = []
        for step in range(self.length):
            if step:
                summary = self._blended(current, summary)
            candidates = ops.gather(neighbours, position)
            options = ops.gather(features, candidates)
            scores = self.agent(torch.cat([options, summary[:, :, None].expand_as(options)], -1))[..., 0]
            if step:
                scores = scores * _forwardness((current - summary).detach(), (options - current[:, :, None]).detach())
            chances = scores.mT.softmax(1).mT
            choice = chances.argmax(-1, keepdim=True)
            position = candidates.gather(-1, choice)[..., 0]
            current = ops.gather(features, position)
            if chances.requires_grad:  # Straight-through: the hard choice forward, the soft one's gradient backward.
                current = current + ((chances - chances.detach())[..., None] * options).sum(2)
            steps.append(current)
        return torch.stack(steps, 2)

    def _blended(self, current: Tensor, summary: Tensor) -> Tensor:
        weights = self.momentum(torch.cat([current, summary], -1)).mT.softmax(1)
        # Upstream views (2, curves) as (curves, 2), which mixes weights across curves. Checkpoints rely on it.
        weights = weights.reshape(-1, self.curves, 2)
        return current * weights[..., :1] + summary * weights[..., 1:]


def _as_matrix(affine: nn.Module, inputs: int) -> Tensor:
    """A row for each output: its weights, then its bias."""
    images = affine(torch.eye(inputs + 1, inputs))
    return torch.cat([images[:-1] - images[-1], images[-1:]]).T


def _forwardness(heading: Tensor, moves: Tensor) -> Tensor:
    """1 for moves that go on, falling to 0 for those that turn straight back."""
    lengths = (heading.norm(dim=-1, keepdim=True) * moves.norm(dim=-1)).clamp(min=1e-8)
    return (1 + (moves * heading[:, :, None]).sum(-1) / lengths).clamp(0, 1)


class CurveAttention(nn.Module):
    """Lets each point attend to whole curves, and to the steps along them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.weighting = nn.Linear(width, 1, bias=False)
        self.query = nn.Linear(width, half, bias=False)
        self.keys = nn.ModuleList(nn.Linear(width, half, bias=False) for _ in range(2))
        self.values = nn.ModuleList(nn.Linear(half, half, bias=False) for _ in range(2))
        self.merge = _projection(2 * half, width)

    def forward(self, features: Tensor, curves: Tensor) -> Tensor:
        weights, queries = self.weighting(curves), self.query(features)[:, None]
        attended = []
        for axis, key, value in zip((2, 1), self.keys, self.values):
            keys = key((curves * weights.softmax(axis)).sum(axis))[:, None]
            attended.append(F.scaled_dot_product_attention(queries, keys, value(keys), scale=1.0)[:, 0])
        return F.leaky_relu(features + self.merge(torch.cat(attended, -1)), _SLOPE)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int, curves: Sequence[int] | None) -> None:
        super().__init__()
        precise = curves is not None
        self.narrow = ops.MLP([inputs, width], bias=False, slope=_SLOPE, precise=precise)
        self.walk = Walk(width, *curves) if curves else None
        self.curve_attention = CurveAttention(width) if curves else None
        self.local = ops.EdgeMLP(ops.MLP([9, width, width], bias=False, slope=_SLOPE, precise=precise), "mean")
        self.widen = _projection(width, outputs, precise)
        self.shortcut = _projection(inputs, outputs, precise) if inputs != outputs else nn.Identity()

    def forward(self, points: Tensor, features: Tensor, neighbours: Tensor) -> Tensor:
        narrow = self.narrow(features)
        if self.walk and self.curve_attention:
            narrow = self.curve_attention(narrow, self.walk(narrow, neighbours[..., 1:]))
        local = self.local(points, points, neighbours[..., :-1], features=points, residual=narrow)
        return F.leaky_relu_(self.widen(local).add_(self.shortcut(features)), _SLOPE)


class CurveNet(Network):
    architecture = "curvenet"
    rounding_tolerance = 5e-3
    points_per_core = 2**15

    def __init__(self, classes: int, stages: Sequence[Stage] = PUBLISHED, k: int = 20, channels: int = 3) -> None:
        super().__init__(channels, classes=classes, stages=stages, k=k)
        self.stages, self.k = stages, k
        self.lift = ops.EdgeMLP(ops.MLP([channels + 6, 32], bias=False, slope=_SLOPE, precise=True))
        self.blocks = nn.ModuleList()
        inputs = 32
        for _, _, width, curves in stages:
            self.blocks.extend([Block(inputs, width, inputs // 2, curves), Block(width, width, width // 4, curves)])
            inputs = width
        self.shared = ops.MLP([inputs, 1024], bias=False)
        self.head = ops.MLP([2048, 512], bias=False, dropout=0.5, logits=classes)

    @classmethod
    def for_training(cls, classes: int, points: int, channels: int = 3) -> Self:
        # The published sizes at 1024 points; sparser clouds get wider balls, fewer curves and fewer neighbours.
        share = min(1.0, points / 1024)
        stages = []
        for size, radius, width, curves in PUBLISHED:
            if curves:
                count, length = curves
                curves = (max(2, round(count * share)), length)
            size = max(round(size * share), min(16, points))
            stages.append((size, round(radius / share**0.5, 2), width, curves))
        return cls(classes, stages, k=min(round(20 * share ** (1 / 3)), points - 1), channels=channels)

    def classify(self, points: Tensor) -> Tensor:
        features, points = points, points[..., :3].contiguous()
        neighbours = ops.nearest_neighbours(points, self.k + 1)
        features = self.lift(points, points, neighbours[..., :-1], features=features)
        for position, block in enumerate(self.blocks):
            size, radius, _, _ = self.stages[position // 2]
            if points.shape[1] != size:
                centres = ops.gather(points, ops.farthest_points(points, size))
                features = ops.neighbour_max(features, ops.ball_query(points, centres, radius, self.k))
                points, neighbours = centres, ops.nearest_neighbours(centres, self.k + 1)
            features = block(points, features, neighbours)
        return self.head(self.shared(features, "both"))
