"""How much a file may hold, checked before anything is allocated for it."""

import math
from pathlib import Path

from warpcert.errors import WarpcertError

MAX_BYTES = 8 * 2**30
MAX_SCAN_POINTS = 200_000_000


def check_file(path: Path) -> None:
    if not path.is_file():
        raise WarpcertError("no such file")
    if not path.stat().st_size:
        raise WarpcertError("the file is empty")
    if path.stat().st_size > MAX_BYTES:
        raise WarpcertError(f"the file is over the limit of {MAX_BYTES // 2**30} GiB")


def check_claim(claimed: int, room: float = math.inf) -> None:
    """Refuse a header's count that the file has no room for."""
    if not 0 <= claimed <= room:
        raise WarpcertError(f"its header claims {claimed:,} elements, but the file is cut short or holds fewer")
    if claimed > MAX_SCAN_POINTS:
        raise WarpcertError(f"it has {claimed:,} points, over the limit of {MAX_SCAN_POINTS:,}")


def check_nothing_left(rest: str | bytes) -> None:
    if rest:
        raise WarpcertError("it holds more than its header declares")
