"""PointNet++ (Qi et al., NeurIPS 2017), with one or several ball sizes to a level."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from warpcert import ops
from warpcert.models.network import Network
from warpcert.ops.layers import Norm

#: Radius, most neighbours, layer widths.
Ball = tuple[float, int, Sequence[int]]
#: Centres (a count, or a share of the points if below 1), and the balls around each.
Level = tuple[float, Sequence[Ball]]


class SetAbstraction(nn.Module):
    def __init__(self, features: int, level: Level, norm: Norm) -> None:
        super().__init__()
        self.centres, self.balls = level
        self.scales = nn.ModuleList()
        for _, _, widths in self.balls:
            self.scales.append(ops.EdgeMLP(ops.MLP([features + 3, *widths], norm=norm)))

    def forward(self, points: Tensor, features: Tensor | None) -> tuple[Tensor, Tensor]:
        count = math.ceil(self.centres * points.shape[1]) if self.centres < 1 else int(self.centres)
        centres = ops.gather(points, ops.farthest_points(points, count))
        pooled = []
        for scale, (radius, neighbours, _) in zip(self.scales, self.balls):
            index = ops.ball_query(points, centres, radius, neighbours)
            pooled.append(scale(points, centres, index, features))
        return centres, torch.cat(pooled, -1)


class PointNet2(Network):
    architecture = "pointnet2"

    def __init__(
        self,
        classes: int,
        levels: Sequence[Level],
        shared: Sequence[int] = (256, 512, 1024),
        head: Sequence[int] = (512, 256),
        norm: Norm = "before",
        head_norm: Norm = "before",
        channels: int = 3,
    ) -> None:
        super().__init__(
            channels, classes=classes, levels=levels, shared=shared, head=head, norm=norm, head_norm=head_norm
        )
        self.levels = nn.ModuleList()
        features = channels - 3
        for level in levels:
            self.levels.append(SetAbstraction(features, level, norm))
            _, balls = level
            features = sum(widths[-1] for _, _, widths in balls)
        self.shared = ops.MLP([features + 3, *shared], norm=norm)
        self.head = ops.MLP([shared[-1], *head], norm=head_norm, dropout=0.4, logits=classes)

    @classmethod
    def for_training(cls, classes: int, points: int, channels: int = 3) -> Self:
        # The published sizes at 1024 points; sparser clouds get wider balls with fewer points in them.
        sparsity = max(1.0, 1024 / points) ** 0.25
        radius, neighbours = round(0.2 * sparsity, 2), round(32 / sparsity**2)
        first = (max(1, min(512, points // 2)), [(radius, neighbours, (64, 64, 128))])
        second = (max(1, min(128, points // 8)), [(2 * radius, 2 * neighbours, (128, 128, 256))])
        return cls(classes, [first, second], channels=channels)

    def classify(self, points: Tensor) -> Tensor:
        points, features = points[..., :3].contiguous(), points[..., 3:] if points.shape[-1] > 3 else None
        for level in self.levels:
            points, features = level(points, features)
        rows = points if features is None else torch.cat([features, points], -1)
        return self.head(self.shared(rows, "max"))
