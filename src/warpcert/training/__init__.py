"""Training, plain or on a smoothing's noise."""

from warpcert.training.recipe import Recipe
from warpcert.training.start import train

__all__ = ["Recipe", "train"]
