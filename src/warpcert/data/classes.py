"""Class names of the public datasets, and matching one list of names to another."""

import re
from collections.abc import Sequence
from pathlib import Path

from warpcert.errors import WarpcertError

MODELNET40 = (
    *("airplane", "bathtub", "bed", "bench", "bookshelf", "bottle", "bowl", "car", "chair", "cone", "cup", "curtain"),
    *("desk", "door", "dresser", "flower_pot", "glass_box", "guitar", "keyboard", "lamp", "laptop", "mantel"),
    *("monitor", "night_stand", "person", "piano", "plant", "radio", "range_hood", "sink", "sofa", "stairs", "stool"),
    *("table", "tent", "toilet", "tv_stand", "vase", "wardrobe", "xbox"),
)
MODELNET10 = ("bathtub", "bed", "chair", "desk", "dresser", "monitor", "night_stand", "sofa", "table", "toilet")
SCANOBJECTNN = (
    *("bag", "bin", "box", "cabinet", "chair", "desk", "display", "door", "shelf", "table", "bed", "pillow", "sink"),
    *("sofa", "toilet"),
)


def read_lines(path: Path) -> tuple[str, ...]:
    return tuple(line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip())


def positions(names: Sequence[str], among: Sequence[str]) -> list[int]:
    """Where each name stands in `among`, whatever its letter case, spaces, hyphens and underscores."""
    known = {_plain(name): position for position, name in enumerate(among)}
    if missing := [name for name in names if name not in among and _plain(name) not in known]:
        raise WarpcertError(
            f"the model has no class named {', '.join(missing[:5])}; its classes are {', '.join(among[:5])}, ... "
            "Give the model's own names with --classes"
        )
    return [among.index(name) if name in among else known[_plain(name)] for name in names]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def class_names(given: str | None) -> tuple[str, ...] | None:
    """From a file with a name to a line, or from `a,b,c`."""
    if given is None:
        return None
    return tuple(name.strip() for name in given.split(",")) if "," in given else read_lines(Path(given))
