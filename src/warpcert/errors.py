"""The one error that bad input raises, and the checks that many modules share."""

import difflib
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


class WarpcertError(ValueError):
    """Input that warpcert cannot use. The message names the cause in one line."""


def look_up(kind: str, name: str, known: Mapping[str, T]) -> T:
    """Return `known[name]`, or refuse and suggest the nearest name."""
    if name in known:
        return known[name]
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    raise WarpcertError(f"unknown {kind} {name!r}: {hint}Choose from {', '.join(known)}")


def require_between(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise WarpcertError(f"{name} must be between {low:,} and {high:,}, not {value:,}")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
