"""A frozen linear layer and its activation, on the fastest matrix product the device has."""

import torch
from torch import Tensor
from torch.nn import functional as F


def activate(values: Tensor, slope: float, in_place: bool = False) -> Tensor:
    """Leaky ReLU: slope 0 is ReLU and slope 1 is no activation."""
    if slope == 1:
        return values
    return F.leaky_relu(values, slope, in_place) if slope else F.relu(values, in_place)


def _has_onednn(tensor: Tensor) -> bool:
    # PyTorch sends float32 products to MKL, which runs at half of oneDNN's speed on AMD processors.
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16) and torch.backends.mkldnn.is_available()


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`, without gradients."""
    if _has_onednn(rows) and rows.numel():
        return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight.contiguous(), bias, "none", [], "")
    return F.linear(rows, weight, bias)


class FrozenLinear:
    def __init__(self, weight: Tensor, bias: Tensor, slope: float, dtype: torch.dtype) -> None:
        self.weight, self.bias, self.slope = weight.to(dtype).contiguous(), bias.float(), slope
        self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, 1024) if _has_onednn(self.weight) else None

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.weight.dtype)
        if self._packed is None:
            return activate(F.linear(rows, self.weight, self.bias.to(rows.dtype)), self.slope, in_place=True)
        name, scalars = {0: ("relu", []), 1: ("none", [])}.get(self.slope, ("leaky_relu", [self.slope]))  # type: ignore[call-overload]
        return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), self._packed, self.bias, name, scalars, "")
