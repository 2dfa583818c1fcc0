"""Bounds on a deformation's derivatives, found by running its own geometry on bounds in place of numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpcert.deformations import Deformation
from warpcert.errors import WarpcertError, first_line

#: Allowed relative error of one float64 operation: 8 units in the last place, for sin, cos and exp.
_ROUNDING = 2.0**-49


class Majorant:
    """Over a box, upper bounds on |f|, on |∂f/∂θₖ| and |∂²f/∂θₖ²| for each k, and on f's float64 error."""

    def __init__(self, value: Any, first: Any = 0.0, second: Any = 0.0, error: Any = 0.0) -> None:
        self.value, self.first, self.second, self.error = value, first, second, error

    @staticmethod
    def of(other: Any) -> "Majorant":
        return other if isinstance(other, Majorant) else Majorant(abs(float(other)))

    def __add__(self, other: Any) -> "Majorant":
        a, b = self, Majorant.of(other)
        value = a.value + b.value
        return Majorant(value, a.first + b.first, a.second + b.second, a.error + b.error + _ROUNDING * value)

    def __mul__(self, other: Any) -> "Majorant":
        a, b = self, Majorant.of(other)
        value = a.value * b.value
        return Majorant(
            value,
            a.first * b.value + a.value * b.first,
            a.second * b.value + 2 * a.first * b.first + a.value * b.second,
            a.error * (b.value + b.error) + a.value * b.error + _ROUNDING * value,
        )

    __radd__ = __sub__ = __rsub__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Majorant":
        return self

    def __truediv__(self, divisor: float) -> "Majorant":
        return self * (1 / divisor)

    def _through(self, value: Any, slope: Any, curvature: Any, error: Any) -> "Majorant":
        return Majorant(value, slope * self.first, slope * self.second + curvature * self.first**2, error)

    def sin(self) -> "Majorant":
        sine = self.value.clamp(max=1)
        return self._through(sine, 1.0, sine, self.error + _ROUNDING)

    def cos(self) -> "Majorant":
        return self._through(torch.ones_like(self.value), self.value.clamp(max=1), 1.0, self.error + _ROUNDING)

    def exp(self) -> "Majorant":
        most = (self.value + self.error).exp()
        return self._through(most, most, most, most * (self.error + _ROUNDING))

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: Any, arguments: Any = (), __: Any = None) -> Any:
        return getattr(arguments[0], function.__name__)(*arguments[1:])


def derivative_bounds(deformation: Deformation, points: Tensor, reach: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For `points` (boxes, N, 3) and parameters up to `reach` (boxes, d) in size, bound each deformed coordinate's
    first and second derivatives, both (boxes, N, 3, d), and its rounding error (boxes, N, 3).
    """
    count = reach.shape[1]
    coordinates = [Majorant(values) for values in points.abs().split(1, -1)]
    axes = torch.eye(count, dtype=reach.dtype, device=reach.device)
    parameters = [Majorant(reach[:, k, None, None], axes[k]) for k in range(count)]
    try:
        bounds = [Majorant.of(bound) for bound in deformation.geometry(*coordinates, *parameters)]
    except (TypeError, AttributeError) as error:
        raise WarpcertError(
            f"cannot bound {deformation.name}: verify follows only +, -, *, sin, cos and exp ({first_line(error)})"
        ) from error
    zero = points.new_zeros(*points.shape[:2], count)
    # The bounds are sums and products of positive numbers, so their own rounding is relative, and far below this.
    first, second, rounding = (
        torch.stack([zero + getattr(bound, part) for bound in bounds], 2) * (1 + 1e-9)
        for part in ("first", "second", "error")
    )
    return first, second, rounding[..., 0]
