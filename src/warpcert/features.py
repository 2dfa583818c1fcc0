"""What a point may carry beside x, y and z. A cloud's columns are the coordinates, then each feature in turn."""

from collections.abc import Sequence

from warpcert.errors import WarpcertError, look_up

#: What a user gives: "normals,colours", or a sequence of names.
GivenFeatures = str | Sequence[str] | None
Features = tuple[str, ...]

NORMALS, COLOURS, INTENSITY = "normals", "colours", "intensity"
WIDTHS = {NORMALS: 3, COLOURS: 3, INTENSITY: 1}
_ALIASES = {"normal": NORMALS, "colour": COLOURS, "color": COLOURS, "colors": COLOURS, "rgb": COLOURS}


def checked_features(given: GivenFeatures) -> Features:
    names = [str(name).strip().lower() for name in (given.split(",") if isinstance(given, str) else given or ())]
    features = tuple(_ALIASES.get(name, name) for name in names)
    for feature in features:
        look_up("feature", feature, WIDTHS)
    if len(set(features)) < len(features):
        raise WarpcertError(f"the features {','.join(features)} name one twice")
    return features


def width_of(features: Features) -> int:
    """The columns of a cloud, x, y and z included."""
    return 3 + sum(WIDTHS[feature] for feature in features)


def columns_of(features: Features) -> dict[str, slice]:
    return {
        feature: slice(width_of(features[:position]), width_of(features[: position + 1]))
        for position, feature in enumerate(features)
    }


def is_a_width(size: int | None) -> bool:
    """Could so many columns be x, y, z and some features?"""
    return size in (3, 4, 6, 7, 9, 10)


def described(features: Features) -> str:
    return f"(points, {width_of(features)})" + (f" for x, y, z and {', '.join(features)}" if features else "")


def check_same(loaded: Features, needed: Features) -> None:
    if loaded != needed:
        has, takes = (", ".join(features) or "no features" for features in (loaded, needed))
        raise WarpcertError(f"the model takes {takes}, and the data has {has}; load both with the same features")
