"""Certificates by randomised smoothing."""

from warpcert.certification.certificate import Certificate, Procedure
from warpcert.certification.smoothed import SmoothedClassifier, certify_clouds

__all__ = ["Certificate", "Procedure", "SmoothedClassifier", "certify_clouds"]
