"""Prove that a point-cloud classifier keeps its answer when an object is deformed."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from warpcert import progress as progress
    from warpcert.api import audit as audit
    from warpcert.api import run_study as run_study
    from warpcert.api import sweep as sweep
    from warpcert.attacks import Attack as Attack
    from warpcert.attacks import attack as attack
    from warpcert.certification.certificate import Certificate as Certificate
    from warpcert.certification.smoothed import SmoothedClassifier as SmoothedClassifier
    from warpcert.checkpoints import load_model as load_model
    from warpcert.checkpoints import save_model as save_model
    from warpcert.data.cloud import Cloud as Cloud
    from warpcert.data.dataset import Dataset as Dataset
    from warpcert.data.frame import Frame as Frame
    from warpcert.data.loading import load_cloud as load_cloud
    from warpcert.data.loading import load_dataset as load_dataset
    from warpcert.data.loading import load_scan as load_scan
    from warpcert.data.scan import Scan as Scan
    from warpcert.deformations import Deformation as Deformation
    from warpcert.deformations import deformation_for as deformation_for
    from warpcert.deployment import deploy as deploy
    from warpcert.errors import Mismatch as Mismatch
    from warpcert.errors import WarpcertError as WarpcertError
    from warpcert.report import Results as Results
    from warpcert.report import load_results as load_results
    from warpcert.smoothing.choice import define_deformation as define_deformation
    from warpcert.smoothing.choice import sigma_grid as sigma_grid
    from warpcert.smoothing.choice import smoothing_for as smoothing_for
    from warpcert.smoothing.smoothing import Smoothing as Smoothing
    from warpcert.training import Recipe as Recipe
    from warpcert.training import train as train
    from warpcert.verification import Verdict as Verdict
    from warpcert.verification import verify as verify

# Each is imported on first use, so that neither `warpcert --help` nor reading a run waits for PyTorch.
_PUBLIC = {
    "api": ("audit", "run_study", "sweep"),
    "attacks": ("Attack", "attack"),
    "certification.certificate": ("Certificate",),
    "certification.smoothed": ("SmoothedClassifier",),
    "checkpoints": ("load_model", "save_model"),
    "data.cloud": ("Cloud",),
    "data.dataset": ("Dataset",),
    "data.frame": ("Frame",),
    "data.loading": ("load_cloud", "load_dataset", "load_scan"),
    "data.scan": ("Scan",),
    "deformations": ("Deformation", "deformation_for"),
    "deployment": ("deploy",),
    "errors": ("Mismatch", "WarpcertError"),
    "report": ("Results", "load_results"),
    "smoothing.choice": ("define_deformation", "sigma_grid", "smoothing_for"),
    "smoothing.smoothing": ("Smoothing",),
    "training": ("Recipe", "train"),
    "verification": ("Verdict", "verify"),
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "progress":
        return importlib.import_module("warpcert.progress")
    if name not in _HOMES:
        raise AttributeError(f"module 'warpcert' has no attribute {name!r}")
    return getattr(importlib.import_module(f"warpcert.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
