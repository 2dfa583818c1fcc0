"""Curves, tables, figures and the HTML page."""

from warpcert.report.results import Results, load_results
from warpcert.report.series import Sweep, Verification

__all__ = ["Results", "Sweep", "Verification", "load_results"]
