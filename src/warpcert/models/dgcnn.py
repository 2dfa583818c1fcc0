"""DGCNN (Wang et al., ACM TOG 2019): edge convolutions on a graph that each block rebuilds from its features."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from warpcert import ops
from warpcert.models.network import Network
from warpcert.ops.layers import Norm


class DGCNN(Network):
    """`variant="geometric"` is 3DeformRS's: biases, batch norm after a plain ReLU, and a max-pool alone."""

    architecture = "dgcnn"
    rounding_tolerance = 2e-3
    points_per_core = 2**11

    def __init__(
        self,
        classes: int,
        blocks: Sequence[Sequence[int]] = ((64,), (64,), (128,), (256,)),
        embedding: int = 1024,
        head: Sequence[int] = (512, 256),
        k: int = 20,
        variant: str = "original",
        channels: int = 3,
    ) -> None:
        super().__init__(channels, classes=classes, blocks=blocks, embedding=embedding, head=head, k=k, variant=variant)
        geometric = variant == "geometric"
        norm: Norm = "after" if geometric else "before"
        slope = 0.0 if geometric else 0.2
        self.k = k
        self.pooling = "max" if geometric else "both"
        widths = [channels, *(block[-1] for block in blocks)]
        self.blocks = nn.ModuleList()
        for number, (width, block) in enumerate(zip(widths, blocks), 1):
            builds_a_graph = number < len(blocks)
            mlp = ops.MLP([2 * width, *block], bias=geometric, norm=norm, slope=slope, precise=builds_a_graph)
            self.blocks.append(ops.EdgeMLP(mlp))
        self.shared = ops.MLP([sum(widths[1:]), embedding], bias=geometric, norm=norm, slope=slope)
        pooled = embedding if geometric else 2 * embedding
        biases = [geometric or position > 0 for position in range(len(head))]
        self.head = ops.MLP([pooled, *head], bias=biases, norm=norm, slope=slope, dropout=0.5, logits=classes)

    @classmethod
    def for_training(cls, classes: int, points: int, channels: int = 3) -> Self:
        return cls(classes, k=min(20, max(2, round(points**0.5))), channels=channels)

    def classify(self, points: Tensor) -> Tensor:
        features, outputs = points, []
        for block in self.blocks:
            features = block(features, features, ops.nearest_neighbours(features, self.k))
            outputs.append(features)
        return self.head(self.shared(torch.cat(outputs, -1), self.pooling))
