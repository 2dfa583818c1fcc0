"""Matrix products and activations, on the fastest routine that the device has.

PyTorch sends a CPU's float32 products to MKL, which runs at half of oneDNN's speed on AMD processors. The kernels here
call oneDNN through PyTorch's private operations, and the reference reaches it as a convolution.
"""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warpcert.ops.devices import ONEDNN, onednn_takes
from warpcert.ops.fallback import is_reference_only, is_tracing, kernel_or_reference

#: A convolution repacks its weight at each call, which fewer rows do not repay.
_LEAST_CONVOLVED_ROWS = 128
#: PyTorch keeps convolutions of up to this many input values from oneDNN.
_MOST_UNCONVOLVED_VALUES = 20480


def activate(values: Tensor, slope: float, in_place: bool = False) -> Tensor:
    """Leaky ReLU: slope 0 is ReLU and slope 1 is no activation."""
    if slope == 1:
        return values
    return F.leaky_relu(values, slope, in_place) if slope else F.relu(values, in_place)


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`, without gradients."""

    def kernel() -> Tensor | None:
        if not onednn_takes(rows) or not rows.numel():
            return None
        return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight.contiguous(), bias, "none", [], "")

    return kernel_or_reference(ONEDNN, kernel, lambda: _reference_product(rows, weight, bias))


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for the plain layers. It never calls a kernel."""
    if is_reference_only() and not torch.is_grad_enabled():
        return _reference_product(rows, weight, bias)
    return F.linear(rows, weight, bias)


def _reference_product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _convolution_is_faster(rows, weight):
        return F.linear(rows, weight, bias)
    outputs, inputs = weight.shape
    # An image of one line, with channels last, so that nothing is copied.
    image = rows.reshape(1, 1, -1, inputs).permute(0, 3, 1, 2)
    filters = weight.reshape(outputs, 1, 1, inputs).permute(0, 3, 1, 2)
    # Dilation changes nothing in a 1×1 filter. Without it, PyTorch on one thread would choose MKL after all.
    convolved = F.conv2d(image, filters, bias, dilation=2)
    return convolved.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], outputs)


def _convolution_is_faster(rows: Tensor, weight: Tensor) -> bool:
    if is_tracing() or not rows.is_cpu or rows.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return False
    enough_rows = rows.shape[:-1].numel() >= _LEAST_CONVOLVED_ROWS
    return enough_rows and rows.numel() > _MOST_UNCONVOLVED_VALUES and min(weight.shape) >= 16


class Linear(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight, self.bias)


class FrozenLinear:
    """A linear layer and its activation. Inputs, weights and outputs are rounded to `dtype`."""

    def __init__(self, weight: Tensor, bias: Tensor, slope: float, dtype: torch.dtype, device: torch.device) -> None:
        # Cast before moving, since some devices have no float64.
        self.weight = weight.to(dtype).contiguous().to(device)
        self.bias = bias.float().to(device)
        self.slope = slope

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.weight.dtype)
        return kernel_or_reference(ONEDNN, lambda: self._kernel(rows), lambda: self._reference(rows))

    @cached_property
    def _packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight, 1024)

    def _kernel(self, rows: Tensor) -> Tensor | None:
        if not onednn_takes(rows):
            return None
        activation = {0.0: "relu", 1.0: "none"}.get(self.slope, "leaky_relu")
        scalars = [self.slope] if activation == "leaky_relu" else []
        return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), self._packed, self.bias, activation, scalars, "")

    def _reference(self, rows: Tensor) -> Tensor:
        if rows.is_cpu:  # 16-bit hardware sums in float32 too, and a CPU without it crawls on anything else.
            values = product(rows.float(), self.weight.float(), self.bias)
        else:
            values = F.linear(rows, self.weight, self.bias.to(rows.dtype))
        return activate(values, self.slope, in_place=True).to(rows.dtype)
