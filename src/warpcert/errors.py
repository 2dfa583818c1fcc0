"""The one error that bad input raises, and the checks that many modules share."""

import difflib
import operator
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class WarpcertError(ValueError):
    """Input that warpcert cannot use. The message names the cause in one line."""


class Mismatch(WarpcertError):
    """Results that their evidence contradicts: an edited run, a failed repeat, or a broken certificate."""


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


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """Python's own integer, which NumPy's and PyTorch's are not: JSON takes no other."""
    if not hasattr(value, "__index__"):
        raise WarpcertError(f"{name} takes whole numbers, not {value!r}")
    require_between(name, operator.index(value), low, high)
    return operator.index(value)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in ours."""
    line = (re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip().splitlines() or [type(error).__name__])[0][:200]
    return f"KeyError: {line}" if isinstance(error, KeyError) else line  # Its text is only the key.


@contextmanager
def blame(source: object) -> Iterator[None]:
    """Name the source in any error. Readers raise all kinds on a damaged file."""
    try:
        yield
    except Mismatch:
        raise
    except WarpcertError as error:
        raise WarpcertError(str(error) if str(error).startswith(str(source)) else f"{source}: {error}") from error
    except Exception as error:
        raise WarpcertError(
            f"{source}: cannot be read, it may be damaged or cut short ({first_line(error)})"
        ) from error
