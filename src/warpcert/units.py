"""How users write numbers, and what they measure."""

import math
import re
from collections.abc import Iterable
from typing import Any, Literal

from warpcert.errors import WarpcertError

Unit = Literal["rad", "length", "ratio"]
Numbers = float | str | Iterable[float | str]

_RADIANS = {"deg": math.pi / 180, "°": math.pi / 180, "pi": math.pi, "π": math.pi, "rad": 1.0}


def number(text: float | str, unit: Unit = "rad") -> float:
    """Read `0.26`, or for an angle also `15deg` or `0.25pi`. Angles come back in radians."""
    digits, factor = str(text).strip().lower(), 1.0
    suffix = next((suffix for suffix in _RADIANS if digits.endswith(suffix)), None)
    if suffix:
        if unit != "rad":
            raise WarpcertError(f"{text!r} is an angle, where a {unit} is wanted; write it like 0.1")
        digits, factor = digits.removesuffix(suffix), _RADIANS[suffix]
        if factor == math.pi and digits in ("", "-"):
            digits += "1"
    try:
        value = float(digits if isinstance(text, str) else text) * factor
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise WarpcertError(f"{text!r} is not a finite number; write it like 0.26, 15deg or 0.25pi")
    return value


def pieces(value: Any) -> list[Any]:
    """The items of a sequence, or of text with `+` or `,` between them. Anything else is one item."""
    if isinstance(value, str):
        return re.split(r",|(?<=[^eE:,+])\+", value)
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) else [value]


def numbers(value: Numbers, unit: Unit = "rad") -> tuple[float, ...]:
    return tuple(number(piece, unit) for piece in pieces(value))
