"""A study file, checked whole and turned into jobs."""

import json
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from warpcert.certification import Procedure
from warpcert.data import Dataset, load_dataset
from warpcert.deformations import deformation_for
from warpcert.errors import WarpcertError, first_line, look_up
from warpcert.models import Network, load_model
from warpcert.naming import numbers
from warpcert.study.jobs import Job, Smoothings
from warpcert.verification import Question
from warpcert.verification.question import DEFAULT_BUDGET, DEFAULT_TOLERANCE

Number = float | str
Probability = Annotated[float, Field(gt=0, lt=1)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Checkpoint(_Table):
    """Weights that replace a model's own wherever the given fields match."""

    model: str
    weights: str | None = None
    dataset: str | None = None
    deformation: str | None = None
    sigma: Number | None = None
    points: int | None = None


class _Model(_Table):
    name: str
    model: str | None = None
    weights: str | None = None
    points: int | None = None
    up: str | None = None
    classes: list[str] | None = None
    k: int | None = None
    pooling: str | None = None
    checkpoints: list[_Checkpoint] = []


class _Dataset(_Table):
    name: str
    path: str
    split: str = "test"
    variant: str | None = None
    limit: int | None = None
    stratified: bool = False
    up: str | None = None
    normalize: bool = True


class _Block(_Table):
    deformations: list[str] = Field(min_length=1)
    models: list[str] | None = Field(None, min_length=1)
    datasets: list[str] | None = Field(None, min_length=1)
    points: list[int] | None = Field(None, min_length=1)


class _Voting(_Table):
    protocol: str = "default"
    samples: int = 1000
    selection_samples: int = 100
    alpha: Probability = 0.001
    alphas: list[Probability] = []
    share: bool = True


class _Certify(_Block, _Voting):
    sigmas: list[Number | list[Number]] | None = None
    radius: Number | list[Number] | None = None


class _Verify(_Block):
    bounds: list[Number | list[Number]] | None = Field(None, min_length=1)
    tolerance: Number = DEFAULT_TOLERANCE
    budget: int = DEFAULT_BUDGET


class _Study(_Voting):
    seed: int = 0
    precision: str = "auto"
    models: list[_Model] = Field(min_length=1)
    datasets: list[_Dataset] = Field(min_length=1)
    certify: list[_Certify] = []
    verify: list[_Verify] = []


Named = TypeVar("Named", _Model, _Dataset)


def load_study(path: str | Path, batch_size: int | None = None) -> list[Job]:
    """Load every model and dataset, and check every setting. Paths in the file are relative to it."""
    path = Path(path)
    try:
        study = _Study.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        jobs = list(_Planner(study, path.parent, batch_size).jobs())
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
        raise WarpcertError(
            f"{path}: {'; '.join(faults).replace('Extra inputs are not permitted', 'unknown key')}"
        ) from error
    except (OSError, ValueError) as error:
        raise WarpcertError(f"{path}: {error if isinstance(error, WarpcertError) else first_line(error)}") from error
    if not jobs:
        raise WarpcertError(f"{path}: it has no [[certify]] or [[verify]] table")
    # Blocks may overlap; a job is done once, and shown at every α that any of them asks for.
    unique: dict[str, Job] = {}
    for job in jobs:
        alphas = job.settings.pop("alphas", [])
        first = unique.setdefault(json.dumps(job.settings), job)
        first.settings["alphas"] = sorted({*first.settings.get("alphas", []), *alphas}, reverse=True)
    return list(unique.values())


class _Planner:
    def __init__(self, study: _Study, folder: Path, batch_size: int | None) -> None:
        self.study, self.folder, self.batch_size = study, folder, batch_size
        self.network, self.dataset = cache(self._network), cache(self._dataset)
        self.models, self.datasets = _by_name(study.models), _by_name(study.datasets)
        for checkpoint in (checkpoint for model in study.models for checkpoint in model.checkpoints):
            look_up("dataset", checkpoint.dataset or study.datasets[0].name, self.datasets)

    def jobs(self) -> Iterator[Job]:
        for block in [*self.study.certify, *self.study.verify]:
            models = [look_up("model", name, self.models) for name in block.models or self.models]
            datasets = [look_up("dataset", name, self.datasets).name for name in block.datasets or self.datasets]
            sizes: Sequence[int | None] = block.points or [None]
            for model, dataset, size, deformation in product(models, datasets, sizes, block.deformations):
                own = [
                    checkpoint
                    for checkpoint in model.checkpoints
                    if checkpoint.dataset in (None, dataset)
                    and checkpoint.points in (None, size or model.points)
                    and deformation_for(checkpoint.deformation or deformation).name == deformation_for(deformation).name
                ]
                for network, task, options in self._tasks(block, model, own, deformation):
                    data = self.dataset(dataset, size or network.card.points, network.card.normalization != "none")
                    yield Job.of(model.name, network, data, task, batch_size=self.batch_size, **options)

    def _tasks(
        self, block: _Block, model: _Model, checkpoints: list[_Checkpoint], deformation: str
    ) -> Iterator[tuple[Network, Smoothings | Question, dict[str, Any]]]:
        general = next((checkpoint for checkpoint in checkpoints if checkpoint.sigma is None), model)
        if isinstance(block, _Verify):
            network = self.network(model.name, general.model, general.weights)
            bounds: Sequence[Any] = block.bounds or [None]
            for bound in bounds:
                yield network, Question.of(deformation, bound, block.tolerance, block.budget), {}
            return
        assert isinstance(block, _Certify)
        voting = _Voting(
            **{
                name: getattr(block if name in block.model_fields_set else self.study, name)
                for name in _Voting.model_fields
            }
        )
        procedure = Procedure(
            voting.samples, voting.selection_samples, voting.alpha, self.study.seed, share=voting.share
        )
        by_sigma = {numbers(checkpoint.sigma): checkpoint for checkpoint in checkpoints if checkpoint.sigma is not None}
        grids: list[tuple[_Checkpoint | _Model, Any]] = [(general, block.sigmas)]
        if by_sigma:  # Votes are shared only under the same weights, so each σ is a job of its own.
            grids = [(by_sigma.get(sigma, general), [sigma]) for sigma in map(numbers, block.sigmas or by_sigma)]
        notes = {"alphas": voting.alphas if block.radius is None else [], "weights_per_sigma": bool(by_sigma)}
        for source, sigmas in grids:
            network = self.network(model.name, source.model, source.weights)
            task = Smoothings.of(network, deformation, sigmas, voting.protocol, procedure, block.radius)
            yield network, task, {"precision": self.study.precision, "notes": notes}

    def _located(self, name: str) -> str:
        """A name that is no path, such as a bundled model's, stays as it is."""
        path = self.folder / Path(name).expanduser()
        return str(path) if path.exists() or "/" in name else name

    def _network(self, name: str, source: str | None, weights: str | None) -> Network:
        if source is None:
            raise WarpcertError(f"the model {name!r} needs `model`, or a checkpoint for each case that it is used in")
        options = self.models[name].model_dump(include={"points", "up", "classes", "k", "pooling"})
        return load_model(self._located(source), weights and self._located(weights), **options)

    def _dataset(self, name: str, points: int | None, may_normalize: bool) -> Dataset:
        options = self.datasets[name].model_dump(exclude={"name", "path"})
        options["normalize"] &= may_normalize
        return load_dataset(
            self._located(self.datasets[name].path), points=points, seed=self.study.seed, **options
        ).named(name)


def _by_name(entries: Sequence[Named]) -> dict[str, Named]:
    if len(named := {entry.name: entry for entry in entries}) < len(entries):
        raise WarpcertError("two models, or two datasets, have the same name")
    return named
