"""How users write numbers, and what they measure."""

import math
import re
from collections.abc import Iterable
from typing import Any, Literal

from warpcert.errors import WarpcertError

Unit = Literal["rad", "length", "ratio"]
Numbers = float | str | Iterable[float | str]

_KINDS = {"rad": "an angle", "length": "a length", "ratio": "a plain number"}
_RADIANS = {"deg": math.pi / 180, "°": math.pi / 180, "pi": math.pi, "π": math.pi, "rad": 1.0}
#: Lengths may be written in these, once the scan's own is known.
METRES = {"mm": 1e-3, "cm": 1e-2, "km": 1e3, "um": 1e-6, "µm": 1e-6, "m": 1.0, "in": 0.0254, "ft": 0.3048}


def number(text: float | str, unit: Unit = "rad", units: str | None = None) -> float:
    """Read `0.26`; for an angle also `15deg` or `0.25pi`, as radians; for a length also `2cm`, in `units`."""
    digits, factor = str(text).strip().lower(), 1.0
    written = re.fullmatch(rf"(.*?)({'|'.join([*_RADIANS, *METRES])})", digits)
    if written:
        digits, factor = written[1], _factor(str(text), written[2], unit, units)
        if factor == math.pi and digits in ("", "-"):
            digits += "1"
    try:
        value = float(digits if isinstance(text, str) else text) * factor
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise WarpcertError(f"{text!r} is not a finite number; write it like 0.26, 15deg or 0.25pi")
    return value


def _factor(text: str, suffix: str, unit: Unit, units: str | None) -> float:
    kind: Unit = "rad" if suffix in _RADIANS else "length"
    if kind != unit:
        raise WarpcertError(f"{text!r} is {_KINDS[kind]}, where {_KINDS[unit]} is wanted")
    if kind == "rad":
        return _RADIANS[suffix]
    if units not in METRES:
        raise WarpcertError(f"{text!r} needs a whole scan whose units are known; give --whole-scan and --units")
    return METRES[suffix] / METRES[units]


def pieces(value: Any) -> list[Any]:
    """The items of a sequence, or of text with `+` or `,` between them. Anything else is one item."""
    if isinstance(value, str):
        return re.split(r",|(?<=[^eE:,+])\+", value)
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) else [value]


def numbers(value: Numbers, unit: Unit = "rad", units: str | None = None) -> tuple[float, ...]:
    return tuple(number(piece, unit, units) for piece in pieces(value))


def shared_unit(units: Iterable[Unit]) -> Unit:
    """Of a radius over several parts. Across unlike parts it is a plain number."""
    distinct = set(units)
    return distinct.pop() if len(distinct) == 1 else "ratio"
