"""Curves, tables, figures and the HTML page. It reads runs, and runs no network."""

from warpcert.report.results import Results, load_results
from warpcert.report.sweep import Sweep
from warpcert.report.verification import Verification

__all__ = ["Results", "Sweep", "Verification", "load_results"]
