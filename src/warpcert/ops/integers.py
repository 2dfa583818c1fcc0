"""Products in 16-bit integers, of which x86 does twice as many as in float32, with about four digits right."""

from types import ModuleType

import torch
from torch import Tensor

from warpcert.ops.kernels import numba_or
from warpcert.ops.linear import FrozenLinear


class IntegerLinear(FrozenLinear):
    """It takes and gives float32. Each row is scaled by itself, so none depends on its batch."""

    _rounded = None

    @staticmethod
    def repays(weight: Tensor) -> bool:
        """Whether rounding the inputs costs less than it saves."""
        return min(weight.shape) >= 64

    def __call__(self, rows: Tensor) -> Tensor:
        in_float32 = super().__call__
        return numba_or(rows.device, lambda cpu: self._in_integers(cpu, rows), lambda: in_float32(rows), "cpu_int16")

    def _in_integers(self, cpu: ModuleType, rows: Tensor) -> Tensor:
        if self._rounded is None:
            self._rounded = cpu.Packed.of(self.weight.numpy(), self.bias.numpy(), self.slope)
        values = cpu.linear(self._rounded, rows.reshape(-1, rows.shape[-1]).numpy())
        return torch.from_numpy(values.reshape(*rows.shape[:-1], len(self.bias)))
