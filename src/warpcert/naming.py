"""How users write numbers and name their own code."""

import importlib
import math
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from warpcert.errors import WarpcertError, first_line

_UNITS = {"deg": math.pi / 180, "°": math.pi / 180, "pi": math.pi, "π": math.pi, "rad": 1.0}

Numbers = float | str | Iterable[float | str]


def number(text: float | str) -> float:
    """Read `0.26`, `15deg` or `0.25pi`. Angles come back in radians."""
    digits, factor = str(text).strip().lower(), 1.0
    if unit := next((unit for unit in _UNITS if digits.endswith(unit)), None):
        digits, factor = digits.removesuffix(unit), _UNITS[unit]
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


def numbers(value: Numbers) -> tuple[float, ...]:
    return tuple(map(number, pieces(value)))


def names_code(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*", text) is not None


def import_object(reference: str) -> Any:
    """Import `package.module:name`, from the working folder too."""
    module, name = reference.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise WarpcertError(f"cannot import {reference}: {first_line(error)}") from error
