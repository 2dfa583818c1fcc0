"""The certified classifier as one file, for a system that has no warpcert."""

from warpcert.deployment.files import deploy

__all__ = ["deploy"]
