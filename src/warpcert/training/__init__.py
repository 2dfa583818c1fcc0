"""The training loop and its losses."""

from warpcert.training.loop import Recipe, train

__all__ = ["Recipe", "train"]
