"""How to train."""

from dataclasses import dataclass

from warpcert.errors import require_between, whole_number

_COUNTS = {"epochs": (1, 10**6), "batch_size": (2, 2**20), "seed": (0, 2**63)}
_AMOUNTS = {"learning_rate": (1e-9, 1.0), "consistency": (0, 1000), "stretch": (0, 1), "validation": (0, 0.5)}


@dataclass(frozen=True)
class Recipe:
    """How to train.

    Args:
        epochs: Passes over the objects.
        batch_size: Objects in a step.
        learning_rate: At its peak.
        consistency: The weight of the consistency loss. Above 0, each object is seen under two draws of the noise.
        stretch: Each axis is scaled at random by up to this much, as a logarithm. Zero also turns off the small shift.
        mirror: Mirror x and y at random. Turn it off for classes that differ by handedness.
        validation: The share of the objects that is held out.
        mixed_precision: Use bfloat16 where the hardware has it.
        seed: Decides the initial weights, the order of the objects and the noise.
        turn: Turn each object to a random heading. Turn it off, with `mirror`, for classes that differ by heading.
    """

    epochs: int = 30
    batch_size: int = 128
    learning_rate: float = 0.008
    consistency: float = 0.0
    stretch: float = 0.08
    mirror: bool = True
    validation: float = 0.05
    mixed_precision: bool = True
    seed: int = 0
    turn: bool = True

    def __post_init__(self) -> None:
        # The card holds these as JSON, which takes none of NumPy's numbers.
        for name, limits in _COUNTS.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), *limits))
        for name, ends in _AMOUNTS.items():
            require_between(name, getattr(self, name), *ends)
            object.__setattr__(self, name, float(getattr(self, name)))
