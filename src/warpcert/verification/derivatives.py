"""Bounds on a deformation's derivatives, found by running its own geometry on bounds in place of numbers."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from warpcert.deformations import Deformation
from warpcert.errors import WarpcertError, first_line

#: Allowed relative error of one float64 operation: 8 units in the last place, for sin, cos and exp.
_ROUNDING = 2.0**-49


class _Unmodelled(BaseException):
    """Not an Exception, so that a geometry's own `except Exception` cannot take a branch that tensors would not."""


def _refusal(what: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise _Unmodelled(f"it uses {what}")

    return refuse


def _constant(value: Any) -> float:
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, Real) or not math.isfinite(value):
        raise _Unmodelled("it uses a constant that is not one finite number")
    return float(value)


class Majorant:
    """Over a box, upper bounds on |f|, on |∂f/∂θₖ| and |∂²f/∂θₖ²| for each k, and on f's float64 error.

    It stands in for a tensor, so wherever Python would give a default answer that a tensor would not, it refuses.
    """

    __slots__ = ("_error", "_first", "_second", "_value")

    def __init__(self, value: Any, first: Any = 0.0, second: Any = 0.0, error: Any = 0.0) -> None:
        self._value, self._first, self._second, self._error = value, first, second, error

    def __add__(self, other: Any) -> "Majorant":
        a, b = self, _majorant(other)
        value = a._value + b._value
        return Majorant(
            value,
            first=a._first + b._first,
            second=a._second + b._second,
            error=a._error + b._error + _ROUNDING * value,
        )

    def __mul__(self, other: Any) -> "Majorant":
        a, b = self, _majorant(other)
        value = a._value * b._value
        return Majorant(
            value,
            first=a._first * b._value + a._value * b._first,
            second=a._second * b._value + 2 * a._first * b._first + a._value * b._second,
            error=a._error * (b._value + b._error) + a._value * b._error + _ROUNDING * value,
        )

    def __neg__(self) -> "Majorant":
        return self

    # Bounds on sizes ignore signs.
    __radd__ = __sub__ = __rsub__ = __add__
    __rmul__ = __mul__
    __pos__ = __neg__

    def __truediv__(self, divisor: Any) -> "Majorant":
        if isinstance(divisor, Majorant):
            raise _Unmodelled("it uses division by a variable")
        return self * (1 / _constant(divisor))

    def _through(self, *, value: Any, slope: Any, curvature: Any, error: Any) -> "Majorant":
        """The chain rule, for a function with these bounds on itself and its first two derivatives."""
        return Majorant(value, slope * self._first, slope * self._second + curvature * self._first**2, error)

    def sin(self) -> "Majorant":
        sine = self._value.clamp(max=1)
        return self._through(value=sine, slope=1.0, curvature=sine, error=self._error + _ROUNDING)

    def cos(self) -> "Majorant":
        sine = self._value.clamp(max=1)
        return self._through(value=torch.ones_like(sine), slope=sine, curvature=1.0, error=self._error + _ROUNDING)

    def exp(self) -> "Majorant":
        most = (self._value + self._error).exp()
        return self._through(value=most, slope=most, curvature=most, error=most * (self._error + _ROUNDING))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> "Majorant":
        if function not in _TORCH_FUNCTIONS or keywords or not isinstance(arguments[0], Majorant):
            raise _Unmodelled(f"it uses torch's {function.__name__} in a way that is not one of those")
        return _TORCH_FUNCTIONS[function](*arguments)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Libraries look for optional protocols this way.
            raise AttributeError(name)
        raise _Unmodelled(f"it uses .{name}")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refusal("a comparison")
    __bool__ = _refusal("a variable as a condition")
    __hash__ = _refusal("a variable as a key")
    __float__ = __int__ = __index__ = __complex__ = __round__ = _refusal("a variable as a Python number")
    __len__ = __iter__ = __getitem__ = __setitem__ = __contains__ = _refusal("a variable as a sequence")
    __rtruediv__ = _refusal("division by a variable")
    __abs__ = __pow__ = __rpow__ = __mod__ = __rmod__ = __floordiv__ = __rfloordiv__ = _refusal("another operator")
    # On a tensor these change every other name for it too, the caller's cloud among them.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = _refusal("an in-place operator such as +=")
    __array__ = __array_function__ = _refusal("NumPy on a variable")
    #: With this, a NumPy number on the left of an operator hands over to the methods above.
    __array_ufunc__ = None


_TORCH_FUNCTIONS: dict[Any, Callable[..., Majorant]] = {
    torch.add: Majorant.__add__,
    torch.sub: Majorant.__sub__,
    torch.mul: Majorant.__mul__,
    torch.div: Majorant.__truediv__,
    torch.neg: Majorant.__neg__,
    torch.sin: Majorant.sin,
    torch.cos: Majorant.cos,
    torch.exp: Majorant.exp,
}


def _majorant(value: Any) -> Majorant:
    return value if isinstance(value, Majorant) else Majorant(abs(_constant(value)))


def derivative_bounds(deformation: Deformation, points: Tensor, reach: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For `points` (boxes, N, 3) and parameters up to `reach` (boxes, d) in size, bound each deformed coordinate's
    first and second derivatives, both (boxes, N, 3, d), and its rounding error (boxes, N, 3).
    """
    count = reach.shape[1]
    coordinates = [Majorant(values) for values in points.abs().split(1, -1)]
    axes = torch.eye(count, dtype=reach.dtype, device=reach.device)
    parameters = [Majorant(reach[:, k, None, None], axes[k]) for k in range(count)]
    try:
        x, y, z = deformation.geometry(*coordinates, *parameters)
        bounds = [_majorant(x), _majorant(y), _majorant(z)]
    except (_Unmodelled, Exception) as error:
        raise WarpcertError(
            f"cannot bound {deformation.name}: verify follows only +, -, *, division by a constant, sin, cos and exp "
            f"({first_line(error)})"
        ) from error
    zero = points.new_zeros(*points.shape[:2], count)

    def stacked(parts: list[Any]) -> Tensor:
        # The bounds are sums and products of positive numbers, so their own rounding is relative, and far below this.
        return torch.stack([zero + part for part in parts], 2) * (1 + 1e-9)

    first = stacked([bound._first for bound in bounds])
    second = stacked([bound._second for bound in bounds])
    rounding = stacked([bound._error for bound in bounds])
    return first, second, rounding[..., 0]
