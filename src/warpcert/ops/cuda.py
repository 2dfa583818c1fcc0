"""Launches the Triton kernels, under the names that `reference.py` has. None stands for input that they do not take."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from triton import cdiv, next_power_of_2

from warpcert.ops import triton_kernels
from warpcert.ops.linear import FrozenLinear

#: The most points that one program holds.
_REGISTER_POINTS = 16384
_MOST_HIDDEN = 4


def _launch(kernel: Any, grid: tuple[int, ...], first: Tensor, **arguments: Any) -> None:
    # Triton launches on the current device, wherever its tensors are.
    with torch.cuda.device_of(first):
        kernel[grid](first, **arguments)


def _warps(values: int) -> int:
    return min(16, max(4, values // 512))


def farthest_points(coordinates: Tensor, count: int) -> Tensor | None:
    clouds, _, size = coordinates.shape
    if size > _REGISTER_POINTS:
        return None
    chosen = coordinates.new_empty(clouds, count, dtype=torch.int64)
    padded = next_power_of_2(size)
    _launch(
        triton_kernels.farthest_points,
        (clouds,),
        coordinates,
        chosen=chosen,
        size=size,
        count=count,
        SIZE=padded,
        num_warps=_warps(padded),
        # A fused multiply-add would round distances differently from PyTorch, and so break ties differently.
        enable_fp_fusion=False,
    )
    return chosen


def nearest(inner: Tensor, point_norms: Tensor, centre_norms: Tensor, count: int) -> Tensor | None:
    return within(inner, point_norms, centre_norms, count, None)


def within(inner: Tensor, point_norms: Tensor, centre_norms: Tensor, count: int, limit: float | None) -> Tensor | None:
    """Without a `limit`, the nearest points."""
    clouds, centres, size = inner.shape
    if size > _REGISTER_POINTS:
        return None
    found = inner.new_empty(clouds, centres, count, dtype=torch.int64)
    padded = next_power_of_2(size)
    rows_at_once = max(1, min(32, 4096 // padded))
    _launch(
        triton_kernels.select,
        (cdiv(clouds * centres, rows_at_once),),
        inner.contiguous(),
        point_norms=point_norms,
        centre_norms=centre_norms,
        found=found,
        rows=clouds * centres,
        centres=centres,
        size=size,
        count=count,
        limit=limit or 0.0,
        BALL=limit is not None,
        ROWS=rows_at_once,
        SIZE=padded,
        COUNT=next_power_of_2(count),
        num_warps=_warps(padded),
    )
    return found


def neighbour_max(values: Tensor, index: Tensor) -> Tensor | None:
    if values.dtype != torch.float32:
        return None
    clouds, centres, count = index.shape
    _, size, channels = values.shape
    result = values.new_empty(clouds, centres, channels)
    rows_at_once, channels_at_once = 32, 64
    _launch(
        triton_kernels.neighbour_max,
        (cdiv(clouds * centres, rows_at_once), cdiv(channels, channels_at_once)),
        values,
        index=index,
        result=result,
        rows=clouds * centres,
        centres=centres,
        size=size,
        count=count,
        channels=channels,
        ROWS=rows_at_once,
        WIDTH=channels_at_once,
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
        self.layers, self.slope = layers, slope
        self.operand = _operand(layers[0].bias.device, dtype)
        self.widths = [_padded(layer.weight.shape[1]) for layer in layers]
        self.chunk = min(_padded(len(layers[-1].bias)), 128, self.operand // self.widths[-1])
        self.outputs = cdiv(len(layers[-1].bias), self.chunk) * self.chunk
        weights, biases = [], []
        for layer, (inputs, outputs) in zip(layers, pairwise([*self.widths, self.outputs])):
            spare_inputs, spare_outputs = inputs - layer.weight.shape[1], outputs - len(layer.bias)
            weights.append(F.pad(layer.weight, (0, spare_inputs, 0, spare_outputs)).flatten().to(dtype))
            biases.append(F.pad(layer.bias, (0, spare_outputs)))
        self.weights, self.biases = torch.cat(weights), torch.cat(biases)

    @classmethod
    def longest(cls, layers: Sequence[FrozenLinear], slope: float, dtype: torch.dtype) -> "Chain | None":
        """As many of the last layers as fit in a program."""
        operand = _operand(layers[0].bias.device, dtype)
        for start in range(max(0, len(layers) - 1 - _MOST_HIDDEN), len(layers)):
            widths = [_padded(layer.weight.shape[1]) for layer in layers[start:]]
            if 64 * max(widths) <= operand and all(a * b <= operand for a, b in pairwise(widths)):
                return cls(layers[start:], slope, dtype)
        return None

    def __call__(
        self, sources: Tensor, pooling: str, targets: Tensor | None = None, index: Tensor | None = None
    ) -> Tensor:
        """Pool over the rows of `sources`, or over the edges `sources[index] + targets`, indexed across clouds."""
        shape = sources.shape[:-1] if index is None else index.shape
        groups, members = shape[:-1].numel(), shape[-1]
        rows_at_once = min(256, self.operand // max(self.widths))
        slice_size = min(rows_at_once, next_power_of_2(members))
        slices, slices_at_once = groups * cdiv(members, slice_size), rows_at_once // slice_size
        wants_max, wants_mean = pooling != "mean", pooling != "max"
        maxima = sources.new_empty(slices if wants_max else 1, self.outputs, dtype=torch.float32)
        sums = sources.new_empty(slices if wants_mean else 1, self.outputs, dtype=torch.float32)
        widths = self.widths + [0] * _MOST_HIDDEN
        _launch(
            triton_kernels.pooled_chain,
            (cdiv(slices, slices_at_once),),
            sources.contiguous(),
            targets=targets,
            index=index,
            weights=self.weights,
            biases=self.biases,
            maxima=maxima,
            sums=sums,
            groups=groups,
            members=members,
            channels=sources.shape[-1],
            EDGES=index is not None,
            MAX=wants_max,
            SUM=wants_mean,
            SLOPE=self.slope,
            LAST_SLOPE=self.layers[-1].slope,
            W0=widths[0],
            W1=widths[1],
            W2=widths[2],
            W3=widths[3],
            W4=widths[4],
            LAST_INPUTS=self.widths[-1],
            OUTPUTS=self.outputs,
            CHUNK=self.chunk,
            SLICES=slices_at_once,
            SLICE=slice_size,
            num_warps=8 if self.chunk == 128 else 4,
            num_stages=2,
        )
        pooled = []
        if wants_max:
            pooled.append(maxima.view(groups, -1, self.outputs).amax(1))
        if wants_mean:
            pooled.append(sums.view(groups, -1, self.outputs).sum(1) / members)
        channels = len(self.layers[-1].bias)
        return torch.cat([part[:, :channels] for part in pooled], 1).view(*shape[:-1], -1)
