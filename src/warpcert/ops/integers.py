"""Products in 16-bit integers, of which AVX2 does up to twice as many as in float32, with about four digits right."""

from functools import cached_property
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from warpcert.ops.kernels import numba_or
from warpcert.ops.linear import FrozenLinear


class IntegerLinear(FrozenLinear):
    """It takes and gives float32. Each row is scaled by itself, so none depends on its batch."""

    @staticmethod
    def repays(weight: Tensor) -> bool:
        """Whether rounding the inputs costs less than it saves."""
        outputs, inputs = weight.shape
        return outputs >= 64 and inputs >= 64

    def __call__(self, rows: Tensor) -> Tensor:
        in_float32 = super().__call__
        return numba_or(rows.device, lambda kernels: self._rounded(kernels, rows), lambda: in_float32(rows), "cpu_int16")

    @cached_property
    def _panels(self) -> list[np.ndarray]:
        return []

    def _rounded(self, kernels: ModuleType, rows: Tensor) -> Tensor:
        if not self._panels:
            self._panels[:] = kernels.pack(self.weight.numpy(), self.bias.numpy())
        flat = rows.float().reshape(-1, rows.shape[-1]).contiguous().numpy()
        values = kernels.linear(flat, *self._panels, self.slope)[:, : len(self.bias)]
        return torch.from_numpy(values).contiguous().view(*rows.shape[:-1], len(self.bias))
