"""Deterministic proofs about the unsmoothed network."""

from warpcert.verification.question import Question, Verdict
from warpcert.verification.search import Verifier, verify

__all__ = ["Question", "Verdict", "Verifier", "verify"]
