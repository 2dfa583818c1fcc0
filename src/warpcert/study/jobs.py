"""What to run: one model on one dataset, with one smoothing's σ grid or one verification question."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from warpcert.certification import Procedure
from warpcert.data import Dataset
from warpcert.deformations import Deformation, deformation_for
from warpcert.errors import WarpcertError
from warpcert.models import Network, as_network, model_hash
from warpcert.models.inference import Classifier
from warpcert.naming import Numbers, numbers, pieces
from warpcert.smoothing import Smoothing, sigma_for_radius, sigma_grid, smoothing_for
from warpcert.verification import Question

#: With fewer objects than this, low accuracy may be bad luck.
_ENOUGH_TO_JUDGE = 8
_MAX_SIGMAS = 1000


@dataclass(frozen=True)
class Smoothings:
    """One smoothing at each σ of a grid, ascending, and how to vote."""

    levels: Sequence[Smoothing]
    procedure: Procedure

    @classmethod
    def of(
        cls,
        network: Network,
        deformation: str | Deformation | None,
        sigmas: Any,
        protocol: str,
        procedure: Procedure,
        radius: Numbers | None = None,
    ) -> "Smoothings":
        """Without σ: the model's training σ for this noise, else one derived from `radius`, else the default grid."""
        noise = network.card.noise
        if deformation is None and (noise is None or ":" in noise.deformation):
            raise WarpcertError("name a deformation, such as --deformation rotation-z")
        deformation = deformation_for(deformation or noise.deformation)  # type: ignore[union-attr]
        grid = sigma_grid(deformation, protocol)
        family = smoothing_for(deformation, grid[0], protocol)
        if sigmas is not None:
            grid = _parse_grid(sigmas, len(grid[0]))
        elif (
            noise
            and (noise.deformation, noise.smoothing) == (deformation.name, family.name)
            and (protocol != "paper" or radius)
        ):
            grid = [noise.sigma]
        elif radius is not None:
            grid = [sigma_for_radius(deformation, radius, protocol)]
        levels = [family.with_sigma(sigma) for sigma in sorted(set(grid))]
        return cls(levels, replace(procedure, radius=None if radius is None else family.per_part("radius", radius)))

    def settings(self) -> dict[str, Any]:
        first = self.levels[0]
        procedure = asdict(self.procedure)
        return {
            "kind": "certify",
            "deformation": first.deformation.name,
            "geometry": first.deformation.signature(),
            "smoothing": first.name,
            "protocol": first.protocol,
            "guarantee": first.guarantee,
            "norm": first.norm,
            "unit": first.deformation.unit,
            "sigmas": [level.sigmas for level in self.levels],
            "stopping_rule": self.procedure.stopping_rule,
            "asked_radius": procedure.pop("radius"),
            **procedure,
        }


def _parse_grid(sigmas: Any, parts: int) -> list[tuple[float, ...]]:
    """Commas separate levels, and `+` a composition's parts. For a composition, a flat list is one level."""
    levels = sigmas.split(",") if isinstance(sigmas, str) else pieces(sigmas)
    grid = [numbers(level) for level in levels]
    if parts > 1 and all(len(level) == 1 for level in grid):
        grid = [tuple(level[0] for level in grid)]
    if not 1 <= len(grid) <= _MAX_SIGMAS:
        raise WarpcertError(f"give between 1 and {_MAX_SIGMAS} values of σ")
    return grid


@dataclass(frozen=True, eq=False)
class Job:
    model_name: str
    network: Network
    data: Dataset
    task: Smoothings | Question
    precision: str = "auto"
    batch_size: int | None = None
    #: Kept with the settings for the report: other α to show, and whether the model has weights for each σ.
    notes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, model: nn.Module, data: Dataset, task: Smoothings | Question, **options: Any) -> "Job":
        network = as_network(model)
        if isinstance(task, Smoothings):
            # Whoever certifies loose clouds will take each one's best σ, so those certificates must hold together.
            if not data.labelled:
                task = replace(task, procedure=replace(task.procedure, alpha=task.procedure.alpha / len(task.levels)))
            for level in task.levels:
                task.procedure.check_can_certify(level)
        return cls(name, network, data.adapted(network.card.normalization, network.card.classes), task, **options)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that the results depend on."""
        if isinstance(self.task, Smoothings):
            own = self.task.settings()
        else:
            deformation = self.task.deformation
            own = {"kind": "verify", **vars(self.task), "deformation": deformation.name, "unit": deformation.unit}
            own["geometry"] = deformation.signature()
        return {
            **own,
            "model": self.model_name,
            "model_hash": model_hash(self.network),
            "dataset": self.data.name,
            "data_hash": self.data.fingerprint,
            "objects": len(self.data),
            "points": self.data.size,
            "classes": self.data.classes,
            "requested_precision": self.precision,
            **self.notes,
        }


def check_fit(job: Job, device: torch.device, allow_low_accuracy: bool) -> None:
    """Stop a run whose model and data plainly do not belong together, before it spends hours on them."""
    classify = Classifier(job.network, device, job.batch_size, "float32")
    classes = classify.classes(job.data.size)
    if not job.data.labelled:
        return
    if (highest := max(label or 0 for label in job.data.labels)) >= classes:
        raise WarpcertError(f"{job.data.name} has a label {highest}, but {job.model_name} has only {classes} classes")
    sample = job.data.subset(range(0, len(job.data), -(-len(job.data) // 256)))
    if allow_low_accuracy or len(sample) < _ENOUGH_TO_JUDGE:
        return
    accuracy = float(np.mean(classify(sample.points).cpu().numpy() == np.array(sample.labels)))
    if accuracy < 1 / classes + 0.25 * (1 - 1 / classes):
        raise WarpcertError(
            f"{job.model_name} gets only {accuracy:.0%} of {job.data.name} right, near chance ({1 / classes:.0%}). "
            "Likely causes: the up axis (--up, --model-up), the class order (--classes), the normalisation "
            "(--no-normalize) or --points. See `warpcert inspect`; --allow-low-accuracy goes on anyway"
        )
