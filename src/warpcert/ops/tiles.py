"""Work done a tile at a time, so that what it builds stays in a CPU's cache, or fits in a GPU's memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpcert.ops.fallback import is_tracing

_DEVICE_VALUES = {"cuda": 2**27}
_OTHER_DEVICE_VALUES = 2**24


def tile_size(device: torch.device, values_each: int, cpu_values: int = 2**19) -> int:
    """How many rows make a tile, if each grows into `values_each` values."""
    values = cpu_values if device.type == "cpu" else _DEVICE_VALUES.get(device.type, _OTHER_DEVICE_VALUES)
    return max(1, values // values_each)


def map_tiles(function: Callable[..., Tensor], size: int, *tensors: Tensor) -> Tensor:
    """`function(*tensors)`, computed on `size` rows of each at a time. An exported graph has one tile."""
    if is_tracing() or len(tensors[0]) <= size:
        return function(*tensors)
    tiles = zip(*(tensor.split(size) for tensor in tensors))
    return torch.cat([function(*tile) for tile in tiles])
