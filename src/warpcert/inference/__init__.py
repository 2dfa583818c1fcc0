"""Running a network: its backends, the audit of their votes, and batching."""

from warpcert.inference.classifier import Classifier

__all__ = ["Classifier"]
