"""How a whole scan becomes the network's input. It is inside the smoothed classifier, so the proof covers it."""

from dataclasses import dataclass

from warpcert.data.frame import MAX_POINTS
from warpcert.errors import look_up, whole_number
from warpcert.units import METRES


@dataclass(frozen=True)
class WholeScan:
    """Each draw takes `points` rows with replacement, adds the noise, and then normalises them."""

    #: None until a model says.
    points: int | None = None
    normalization: str | None = None
    #: Of the scans, and so of every length.
    units: str | None = None

    def __post_init__(self) -> None:
        if self.points is not None:
            object.__setattr__(self, "points", whole_number("points", self.points, 1, MAX_POINTS))
        if self.units is not None:
            look_up("unit of length", self.units, METRES)
