"""Launches the Triton kernels, under the same names as `cpu.py` has."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from triton import cdiv, next_power_of_2

from warpcert.ops import triton_kernels
from warpcert.ops.devices import cpu_kernels
from warpcert.ops.linear import FrozenLinear

#: The most points that one program holds. Larger clouds have their indices found on the CPU.
_REGISTER_POINTS = 16384
_MOST_HIDDEN = 4


def can_read(values: Tensor) -> bool:
    return values.dtype == torch.float32


def _warps(values: int) -> int:
    return min(16, max(4, values // 512))


def farthest_points(coordinates: Tensor, count: int) -> Tensor:
    clouds, _, size = coordinates.shape
    if size > _REGISTER_POINTS:
        return cpu_kernels().farthest_points(coordinates, count)
    chosen, padded = coordinates.new_empty(clouds, count, dtype=torch.int64), next_power_of_2(size)
    # A fused multiply-add would round distances differently from PyTorch, and so break ties differently.
    triton_kernels.farthest_points[(clouds,)](
        coordinates, chosen, size, count, padded, num_warps=_warps(padded), enable_fp_fusion=False
    )
    return chosen


def nearest(inner: Tensor, point_norms: Tensor, centre_norms: Tensor, count: int) -> Tensor:
    if inner.shape[2] > _REGISTER_POINTS:
        return cpu_kernels().nearest(inner, point_norms, centre_norms, count)
    return _select(inner, point_norms, centre_norms, count, None)


def within(inner: Tensor, point_norms: Tensor, centre_norms: Tensor, count: int, limit: float) -> Tensor:
    if inner.shape[2] > _REGISTER_POINTS:
        return cpu_kernels().within(inner, point_norms, centre_norms, count, limit)
    return _select(inner, point_norms, centre_norms, count, limit)


def _select(inner: Tensor, point_norms: Tensor, centre_norms: Tensor, count: int, limit: float | None) -> Tensor:
    clouds, centres, size = inner.shape
    found, padded = inner.new_empty(clouds, centres, count, dtype=torch.int64), next_power_of_2(size)
    rows = max(1, min(32, 4096 // padded))
    triton_kernels.select[(cdiv(clouds * centres, rows),)](
        *(inner.contiguous(), point_norms, centre_norms, found, clouds * centres, centres, size, count, limit or 0.0),
        *(limit is not None, rows, padded, next_power_of_2(count)),
        num_warps=_warps(padded),
    )
    return found


def neighbour_max(values: Tensor, index: Tensor) -> Tensor:
    (clouds, centres, count), (_, size, channels) = index.shape, values.shape
    result, rows, width = values.new_empty(clouds, centres, channels), 32, 64
    grid = (cdiv(clouds * centres, rows), cdiv(channels, width))
    triton_kernels.neighbour_max[grid](
        values, index, result, clouds * centres, centres, size, count, channels, rows, width
    )
    return result


def _operand(device: torch.device, dtype: torch.dtype) -> int:
    """Values in one operand, such that two operands and their pipeline fit in shared memory."""
    roomy = device.type != "cuda" or torch.cuda.get_device_capability(device)[0] in (9, 10)  # 227 KiB on these.
    # Float32 is multiplied as three TF32 products, whose operands take four times the room.
    return (2**15 if roomy else 2**14) // (4 if dtype == torch.float32 else 1)


def _padded(width: int) -> int:
    return max(16, next_power_of_2(width))


class Chain:
    """Layers packed for `pooled_chain`, with zeros as padding."""

    def __init__(self, layers: Sequence[FrozenLinear], slope: float, dtype: torch.dtype) -> None:
        """`slope` is that of every activation but the last."""
        self.layers, self.slope, self.operand = layers, slope, _operand(layers[0].bias.device, dtype)
        self.widths = [_padded(layer.weight.shape[1]) for layer in layers]
        self.chunk = min(_padded(len(layers[-1].bias)), 128, self.operand // self.widths[-1])
        self.outputs = cdiv(len(layers[-1].bias), self.chunk) * self.chunk
        sized = list(zip(layers, self.widths, [*self.widths[1:], self.outputs]))
        weights = [
            F.pad(layer.weight, (0, inputs - layer.weight.shape[1], 0, outputs - len(layer.bias)))
            for layer, inputs, outputs in sized
        ]
        self.weights = torch.cat([weight.flatten().to(dtype) for weight in weights])
        self.biases = torch.cat([F.pad(layer.bias, (0, outputs - len(layer.bias))) for layer, _, outputs in sized])

    @classmethod
    def longest(cls, layers: Sequence[FrozenLinear], slope: float, dtype: torch.dtype) -> "Chain | None":
        """As many of the last layers as fit in a program."""
        operand = _operand(layers[0].bias.device, dtype)
        for start in range(max(0, len(layers) - 1 - _MOST_HIDDEN), len(layers)):
            widths = [_padded(layer.weight.shape[1]) for layer in layers[start:]]
            if 64 * max(widths) <= operand and all(a * b <= operand for a, b in zip(widths, widths[1:])):
                return cls(layers[start:], slope, dtype)
        return None

    def __call__(
        self, sources: Tensor, pooling: str, targets: Tensor | None = None, index: Tensor | None = None
    ) -> Tensor:
        """Pool over the rows of `sources`, or over the edges `sources[index] + targets`, indexed across clouds."""
        shape = sources.shape[:-1] if index is None else index.shape
        groups, members = shape[:-1].numel(), shape[-1]
        rows = min(256, self.operand // max(self.widths))
        size = min(rows, next_power_of_2(members))
        slices = groups * cdiv(members, size)
        wanted = pooling != "mean", pooling != "max"
        maxima, sums = (sources.new_empty(slices if used else 1, self.outputs, dtype=torch.float32) for used in wanted)
        widths = [*self.widths, *[0] * _MOST_HIDDEN][: _MOST_HIDDEN + 1]
        triton_kernels.pooled_chain[(cdiv(slices, rows // size),)](
            *(
                sources.contiguous(),
                targets,
                index,
                self.weights,
                self.biases,
                maxima,
                sums,
                groups,
                members,
                sources.shape[-1],
            ),
            *(index is not None, *wanted, self.slope, self.layers[-1].slope),
            *(*widths, self.widths[-1], self.outputs, self.chunk, rows // size, size),
            num_warps=8 if self.chunk == 128 else 4,
            num_stages=2,
        )
        pooled = [maxima.view(groups, -1, self.outputs).amax(1)] if wanted[0] else []
        pooled += [sums.view(groups, -1, self.outputs).sum(1) / members] if wanted[1] else []
        return torch.cat([part[:, : len(self.layers[-1].bias)] for part in pooled], 1).view(*shape[:-1], -1)
