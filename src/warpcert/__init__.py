"""Prove that a point-cloud classifier keeps its answer when an object is deformed."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from warpcert.api import run_study, sweep
    from warpcert.certification import Certificate, SmoothedClassifier
    from warpcert.data import Cloud, Dataset, Frame, load_cloud, load_dataset
    from warpcert.deformations import Deformation, define_deformation, deformation_for
    from warpcert.errors import WarpcertError
    from warpcert.models import load_model, save_model
    from warpcert.report import Results, load_results
    from warpcert.smoothing import Smoothing, sigma_grid, smoothing_for
    from warpcert.training import Recipe, train
    from warpcert.verification import Verdict, verify

# Imported on first use, so that `warpcert --help` does not wait for PyTorch.
_EXPORTS = {
    "api": ["run_study", "sweep"],
    "certification": ["Certificate", "SmoothedClassifier"],
    "data": ["Cloud", "Dataset", "Frame", "load_cloud", "load_dataset"],
    "deformations": ["Deformation", "define_deformation", "deformation_for"],
    "errors": ["WarpcertError"],
    "models": ["load_model", "save_model"],
    "report": ["Results", "load_results"],
    "smoothing": ["Smoothing", "sigma_grid", "smoothing_for"],
    "training": ["Recipe", "train"],
    "verification": ["Verdict", "verify"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'warpcert' has no attribute {name!r}")
    return getattr(importlib.import_module(f"warpcert.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
