"""A user's linear layers on the routine that warpcert's own plain layers use. They stay in PyTorch and in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from warpcert.ops.fallback import is_reference_only, is_tracing
from warpcert.ops.linear import linear


class FasterProducts:
    """Watching costs every operation a little, so it ends if the first call has no layer with a row for each point."""

    def __init__(self) -> None:
        self.worthwhile = True

    def __call__(self, forward: Callable[[Tensor], Tensor], clouds: Tensor) -> Tensor:
        if not (self.worthwhile and clouds.is_cpu and is_reference_only()) or is_tracing():
            return forward(clouds)
        with _Redirected() as redirected:
            logits = forward(clouds)
        self.worthwhile = redirected.most_rows > len(clouds)
        return logits


class _Redirected(TorchFunctionMode):
    most_rows = 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is F.linear and not keywords and all(map(_is_plain, arguments[:2])):
            self.most_rows = max(self.most_rows, arguments[0].shape[:-1].numel())
            return linear(*arguments)
        return function(*arguments, **(keywords or {}))


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense and tensor.ndim > 1
