"""Whole jobs in one call."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from warpcert.certification import Procedure
from warpcert.data import Cloud, Dataset, load_dataset
from warpcert.deformations import Deformation
from warpcert.models import as_network
from warpcert.naming import Numbers
from warpcert.report import Results, Sweep
from warpcert.study.jobs import Job, Smoothings
from warpcert.study.runner import Devices, run_jobs


def sweep(
    model: nn.Module,
    data: Any,
    deformation: str | Deformation | None = None,
    sigmas: Any = None,
    *,
    protocol: str = "default",
    samples: int = 1000,
    selection_samples: int = 100,
    alpha: float = 0.001,
    seed: int = 0,
    radius: Numbers | None = None,
    share: bool = True,
    name: str = "model",
    out: str | Path | None = None,
    device: Devices = None,
    batch_size: int | None = None,
    precision: str = "auto",
    allow_low_accuracy: bool = False,
) -> Sweep:
    """Certify every object at every σ.

    `data` is a Dataset, a Cloud, a path (loaded as the model expects), or clouds in memory (taken as they are).
    With `out`, the votes are stored there and the same call resumes.
    """
    network = as_network(model)
    procedure = Procedure(samples, selection_samples, alpha, seed, share=share)
    task = Smoothings.of(network, deformation, sigmas, protocol, procedure, radius)
    if isinstance(data, str | os.PathLike):
        data = load_dataset(data, points=network.card.points, normalize=network.card.normalization != "none", seed=seed)
    elif isinstance(data, Cloud):
        data = Dataset([data], [None], [0], name=data.name)
    elif not isinstance(data, Dataset):
        data = load_dataset(data, normalize=False)
    job = Job.of(name, network, data, task, precision=precision, batch_size=batch_size)
    return Results(run_jobs([job], out, device=device, allow_low_accuracy=allow_low_accuracy)).sweeps[0]


def run_study(
    path: str | Path,
    out: str | Path | None = None,
    *,
    shard: str | None = None,
    device: Devices = None,
    ray: str | None = None,
    batch_size: int | None = None,
    allow_low_accuracy: bool = False,
) -> Results:
    """Run a study file. With `out`, the votes are stored there and the same call resumes."""
    from warpcert.study.definition import load_study

    jobs = load_study(path, batch_size)
    return Results(run_jobs(jobs, out, shard=shard, device=device, ray=ray, allow_low_accuracy=allow_low_accuracy))
