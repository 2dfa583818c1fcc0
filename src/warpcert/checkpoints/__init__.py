"""Reading and writing weights. No file is executed, but for a program that the user trusts."""

from warpcert.checkpoints.files import save_model
from warpcert.checkpoints.loading import BUNDLED, load_model

__all__ = ["BUNDLED", "load_model", "save_model"]
