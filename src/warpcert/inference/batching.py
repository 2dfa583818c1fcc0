"""How many clouds a device takes at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpcert.errors import WarpcertError, whole_number
from warpcert.models import Network
from warpcert.ops.workers import map_batches


def checked_batch_size(batch_size: int | None) -> int | None:
    return None if batch_size is None else whole_number("batch_size", batch_size, 1, 2**24)


class Batcher:
    def __init__(self, network: Network, device: torch.device, batch_size: int | None, thread_safe: bool) -> None:
        """A user's module may not be `thread_safe`. Ours are, and give each CPU core a batch of its own."""
        self.network, self.device, self.thread_safe = network, device, thread_safe
        self.batch_size = checked_batch_size(batch_size)

    def size(self, points: int) -> int:
        if self.batch_size:
            return self.batch_size
        if self.device.type != "cpu":
            return max(2, 2**22 // (points * self.network.relative_cost))
        if self.thread_safe:
            return max(1, min(256, self.network.points_per_core // points))
        return max(2, min(256, 2**10 * torch.get_num_threads() // points))

    def capacity(self, points: int) -> int:
        """How many clouds to hand over at once to keep the device busy."""
        if self.device.type == "cpu":
            return max(self.size(points), 2**19 * torch.get_num_threads() // points)
        return 4 * self.size(points)

    def shrink(self, points: int) -> None:
        """Halve the batch, after the device ran out of memory."""
        if self.size(points) == 1:
            raise WarpcertError(f"{self.device} runs out of memory on a single cloud")
        self.batch_size = self.size(points) // 2

    def map(self, forward: Callable[[Tensor], Tensor], clouds: Tensor) -> Tensor:
        size = self.size(clouds.shape[1])
        if self.device.type == "cpu" and self.thread_safe:
            return torch.cat(map_batches(forward, size, clouds)).float()
        return torch.cat([forward(batch).float() for batch in clouds.split(size)])
