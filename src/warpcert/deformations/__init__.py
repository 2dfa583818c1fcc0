"""Pure geometry, and what each deformation declares about itself."""

from warpcert.deformations.deformation import Deformation
from warpcert.deformations.registry import DEFORMATIONS, PAPER_NAMES, deformation_for, is_built_in, known_deformation

__all__ = ["DEFORMATIONS", "PAPER_NAMES", "Deformation", "deformation_for", "is_built_in", "known_deformation"]
