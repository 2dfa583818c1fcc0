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

# Imported on first use, so that `warpcert --help` does not wait for PyTorch. The first module with a name wins.
_MODULES = (
    "errors",
    "deformations",
    "smoothing",
    "data",
    "models",
    "certification",
    "verification",
    "training",
    "api",
    "report",
)
__all__ = [
    "Certificate",
    "Cloud",
    "Dataset",
    "Deformation",
    "Frame",
    "Recipe",
    "Results",
    "SmoothedClassifier",
    "Smoothing",
    "Verdict",
    "WarpcertError",
    "define_deformation",
    "deformation_for",
    "load_cloud",
    "load_dataset",
    "load_model",
    "load_results",
    "run_study",
    "save_model",
    "sigma_grid",
    "smoothing_for",
    "sweep",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'warpcert' has no attribute {name!r}")
    modules = (importlib.import_module(f"warpcert.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return __all__
