"""What every network shares: a card that says what it expects, and z-up input."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from warpcert.data.axes import from_z_up
from warpcert.features import Features

#: The scans were already normalised, so a length has no real unit.
UNIT_OBJECTS = "object radii"


@dataclass(frozen=True)
class TrainingNoise:
    deformation: str
    smoothing: str
    sigma: tuple[float, ...]
    whole_scan: bool = False
    #: Of the scans that it was trained on, and so of σ: a unit of length, `UNIT_OBJECTS`, or None if nobody said.
    units: str | None = None


@dataclass(frozen=True)
class Card:
    """What travels with a model's weights. None means that the model does not say."""

    points: int | None = None
    up: str = "z"
    normalization: str | None = None
    classes: tuple[str, ...] | None = None
    noise: TrainingNoise | None = None
    #: For a checkpoint of another project, whose layout it has. The fields above are then that project's defaults.
    layout: str | None = None
    #: For a model that warpcert trained, the recipe and the validation accuracy.
    training: dict[str, Any] | None = None
    #: What it takes for each point after x, y and z.
    features: Features = ()

    @property
    def wants_normalising(self) -> bool:
        return self.normalization != "none"


class Network(nn.Module):
    """Maps z-up clouds (batch, points, 3) to logits (batch, classes). The card's features are further columns."""

    architecture: ClassVar[str]
    #: The least share of the logits' spread that float32 rounding may move a margin by. Neighbour choices raise it.
    rounding_tolerance: ClassVar[float] = 1e-4
    #: About how many PointNets one evaluation costs. It sizes batches and pieces of work.
    relative_cost: ClassVar[int] = 8
    #: Points that one CPU core takes at a time: enough to spare calls, few enough to stay in cache.
    points_per_core: ClassVar[int] = 2**14

    def __init__(self, channels: int = 3, **settings: Any) -> None:
        """`channels` are a cloud's columns. The usual three stay out of the settings, and so out of the hash."""
        super().__init__()
        self.settings = settings if channels == 3 else {**settings, "channels": channels}
        self.card = Card()

    @classmethod
    def for_training(cls, classes: int, points: int, channels: int = 3) -> Self:
        """The default network for clouds of this size."""
        return cls(classes=classes, channels=channels)

    @property
    def channels(self) -> int | None:
        """How many columns its clouds must have, if that is known."""
        return self.settings.get("channels", 3)

    @property
    def owner(self) -> nn.Module:
        """The module whose state dict a checkpoint holds."""
        return self

    def structure(self) -> object:
        """All but the weights that decides what the network computes."""
        return self.settings

    def forward(self, points: Tensor) -> Tensor:
        return self.classify(from_z_up(points, self.card.up, self.card.features))

    def classify(self, points: Tensor) -> Tensor:
        raise NotImplementedError
