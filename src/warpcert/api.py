"""Whole jobs in one call."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from warpcert.certification.procedure import Procedure
from warpcert.deformations import Deformation
from warpcert.inference import Classifier
from warpcert.models import as_network
from warpcert.report import Results, Sweep
from warpcert.specs import DataSpec
from warpcert.study.jobs import Job
from warpcert.study.runner import Devices, Execution, run_jobs
from warpcert.tasks import Certify
from warpcert.tasks.audit import DEFAULT_SAMPLE, Findings, audit_run
from warpcert.tasks.noise import NoiseSpec
from warpcert.tasks.restoring import Given
from warpcert.units import Numbers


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
    columns: Any = None,
    whole_scan: bool | None = None,
    units: str | None = None,
    added: int = 0,
    deleted: int = 0,
) -> Sweep:
    """Certify every object at every σ.

    Args:
        model: From `load_model`, or any module.
        data: A path or a list of them, loaded as the model expects; a `Dataset` or a `Cloud`; or clouds in memory,
            which are taken as they are.
        deformation: As for `smoothing_for`. Default: the one that the model was trained for.
        sigmas: The noise levels. Default: the model's own, else one that suits `radius`, else the default grid.
        protocol: `default` for the input guarantee, or `paper` for 3DeformRS's noise, bound and grid.
        samples: Noisy copies that vote.
        selection_samples: Noisy copies that choose the class first.
        alpha: The chance, at most, that a certificate is wrong. For unlabelled objects it is divided among the σ.
        seed: Decides the noise, and the choice of points from files.
        radius: Ask only whether this holds, and stop early. One size for each part.
        share: Reuse draws and their votes from one σ to the next.
        name: What results call the model.
        out: Store the run in this file. The same call then resumes.
        device: One device or several. Default: the GPUs, if there are any.
        batch_size: Clouds evaluated at once. It changes no result.
        precision: As for `SmoothedClassifier`.
        allow_low_accuracy: Go on even if clean accuracy is near chance.
        columns: As for `load_dataset`.
        whole_scan: As for `smoothing_for`. Default: as the model was trained. `data` may then also be `Scan`s.
        units: Of whole scans, so that a length may be written as `2cm`.
        added: For whole scans, all that is certified must hold with this many points added anywhere.
        deleted: And with this many deleted.
    """
    network = as_network(model)
    procedure = Procedure(samples, selection_samples, alpha, seed, share=share)
    noise = NoiseSpec(deformation, sigmas, protocol, radius, whole_scan, units, added=added, deleted=deleted)
    task = Certify.of(network.card, noise, procedure, precision)
    dataset = DataSpec(data, columns=columns, seed=procedure.seed).load_for(network.card, task.whole_scan)
    job = Job.of(name, network, dataset, task, batch_size)
    return Results(run_jobs([job], Execution(out, device=device, allow_low_accuracy=allow_low_accuracy))).sweeps[0]


def audit(
    run: str | Path,
    model: nn.Module | None = None,
    data: Any = None,
    *,
    sample: int = DEFAULT_SAMPLE,
    seed: int = 0,
    deformation: str | Deformation | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
) -> Findings:
    """Check a stored run. The result has `mismatches`, and what was `checked` and left `unchecked`, all in words.

    Args:
        run: A run, whose shards and attacks are found; or a folder of runs.
        model: Also repeat a sample of this model's results.
        data: The run's objects, as for `sweep`. Needed only to repeat whole scans that are too large for a run to keep.
        sample: How many objects of each job to repeat.
        seed: Chooses them.
        deformation: The run's deformation, if it is one of your own.
        device: Where the network runs. Default: a GPU, if there is one.
        batch_size: Clouds evaluated at once.
    """
    classifier = None if model is None else Classifier(model, device, batch_size)
    given = Given.of(None if data is None else DataSpec(data), deformation)
    return audit_run(Path(run), classifier, given, sample, seed)


def run_study(
    path: str | Path,
    out: str | Path | None = None,
    *,
    shard: str | None = None,
    device: Devices = None,
    ray: str | None = None,
    batch_size: int | None = None,
    allow_low_accuracy: bool = False,
    trust: bool = False,
) -> Results:
    """Run a study file.

    Args:
        path: The study, in TOML.
        out: Store the run in this file. The same call then resumes.
        shard: `I/N`, to do part I of N into a file of its own.
        device: One device or several. Default: the GPUs, if there are any.
        ray: Run on Ray: `local`, `auto` or `host:port`.
        batch_size: Clouds evaluated at once. It changes no result.
        allow_low_accuracy: Go on even if clean accuracy is near chance.
        trust: Load models from TorchScript and `.pt2` files, though they can run any code.
    """
    from warpcert.study.definition import load_study  # Its schema is slow to build, and a sweep needs none.

    jobs = load_study(path, batch_size, trust)
    return Results(run_jobs(jobs, Execution(out, shard, device, ray, allow_low_accuracy)))
