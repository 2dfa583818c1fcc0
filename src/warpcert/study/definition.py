"""A study file, checked whole and turned into jobs."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from warpcert.certification.procedure import Procedure
from warpcert.data.dataset import Dataset
from warpcert.deformations import deformation_for
from warpcert.errors import WarpcertError, first_line, look_up
from warpcert.models import Card, Network
from warpcert.smoothing.whole_scan import WholeScan
from warpcert.specs import DataSpec, ModelSpec
from warpcert.study import schema
from warpcert.study.jobs import Job
from warpcert.tasks import Certify, Task, Verify
from warpcert.tasks.noise import NoiseSpec
from warpcert.units import numbers, pieces
from warpcert.verification import Question

Named = TypeVar("Named", schema.ModelTable, schema.DatasetTable)


def load_study(path: str | Path, batch_size: int | None = None, trust: bool = False) -> list[Job]:
    """Load every model and dataset, and check every setting. Paths in the file are relative to it.

    Only with `trust` may a model be a TorchScript or `.pt2` file.
    """
    path = Path(path)
    try:
        study = schema.Study.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        jobs = list(_Planner(study, path.parent, batch_size, trust).jobs())
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise WarpcertError(f"{path}: {faults.replace('Extra inputs are not permitted', 'unknown key')}") from error
    except (OSError, ValueError) as error:
        raise WarpcertError(f"{path}: {error if isinstance(error, WarpcertError) else first_line(error)}") from error
    if not jobs:
        raise WarpcertError(f"{path}: it has no [[certify]] or [[verify]] table")
    return _each_once(jobs)


def _each_once(jobs: Sequence[Job]) -> list[Job]:
    """Blocks may overlap. A job is done once, and shown at every α that any of them asks for."""
    unique: dict[object, Job] = {}
    for job in jobs:
        key = job.labels, job.network, job.data.fingerprint, job.task, job.weights_per_sigma
        alphas = {*unique.get(key, job).labels.alphas, *job.labels.alphas}
        unique[key] = replace(job, labels=replace(job.labels, alphas=tuple(sorted(alphas, reverse=True))))
    return list(unique.values())


class _Case(NamedTuple):
    """One model on one dataset, at one number of points, under one deformation."""

    model: schema.ModelTable
    dataset: str
    points: int | None
    deformation: str

    @property
    def checkpoints(self) -> list[schema.CheckpointTable]:
        name = deformation_for(self.deformation).name
        return [
            checkpoint
            for checkpoint in self.model.checkpoints
            if checkpoint.dataset in (None, self.dataset)
            and checkpoint.points in (None, self.points or self.model.points)
            and (checkpoint.deformation is None or deformation_for(checkpoint.deformation).name == name)
        ]

    def weights_for(self, sigma: object) -> schema.CheckpointTable | schema.ModelTable:
        """The first checkpoint for that σ, else the first for any σ, else the model's own."""
        exact = [own for own in self.checkpoints if own.sigma is not None and _written(own.sigma) == sigma]
        general = [own for own in self.checkpoints if own.sigma is None]
        return (exact or general)[0] if exact or general else self.model


class _Planner:
    def __init__(self, study: schema.Study, folder: Path, batch_size: int | None, trust: bool) -> None:
        self.study, self.folder, self.batch_size, self.trust = study, folder, batch_size, trust
        self.models, self.datasets = _by_name(study.models), _by_name(study.datasets)
        self.load_model, self.load_data = cache(ModelSpec.load), cache(self._load_data)
        for checkpoint in (checkpoint for model in study.models for checkpoint in model.checkpoints):
            look_up("dataset", checkpoint.dataset or study.datasets[0].name, self.datasets)

    def jobs(self) -> Iterator[Job]:
        for block in self.study.certify:
            for case in self._cases(block):
                yield from self._certify_jobs(block, case)
        for verifying in self.study.verify:
            bounds: Sequence[Any] = verifying.bounds or [None]
            # Jitter alone takes the weights that are meant for noise on the points.
            named = verifying.model_copy(update={"deformations": verifying.deformations or ["gaussian-noise"]})
            for case, bound in product(self._cases(named), bounds):
                deformation = case.deformation if verifying.deformations else None
                question = Question.of(deformation, bound, verifying.tolerance, verifying.budget, verifying.jitter)
                yield self._job(case, self._network(case, None), Verify(question))

    def _cases(self, block: schema.Block) -> Iterator[_Case]:
        models = [look_up("model", name, self.models) for name in block.models or self.models]
        datasets = [look_up("dataset", name, self.datasets).name for name in block.datasets or self.datasets]
        sizes: Sequence[int | None] = block.points or [None]
        return map(_Case._make, product(models, datasets, sizes, block.deformations))

    def _certify_jobs(self, block: schema.CertifyBlock, case: _Case) -> Iterator[Job]:
        voting = self.study.model_copy(
            update=block.model_dump(include=set(schema.Voting.model_fields), exclude_unset=True)
        )
        procedure = Procedure(voting.samples, voting.selection_samples, voting.alpha, voting.seed, share=voting.share)
        dataset = self.datasets[case.dataset]
        own_sigmas: list[Any] = [checkpoint.sigma for checkpoint in case.checkpoints if checkpoint.sigma is not None]
        grids: list[tuple[object, Any]] = [(None, block.sigmas)]
        if own_sigmas:  # Votes are shared only under the same weights, so each σ is a job of its own.
            grids = [(_written(sigma), [sigma]) for sigma in block.sigmas or own_sigmas]
        for sigma, grid in grids:
            network = self._network(case, sigma)
            card = replace(network.card, points=case.points or network.card.points)
            noise = NoiseSpec(
                deformation=case.deformation,
                sigmas=grid,
                protocol=voting.protocol,
                radius=block.radius,
                whole_scan=block.whole_scan,
                normalize=dataset.normalize,
                added=block.added,
                deleted=block.deleted,
            )
            noise = replace(noise, units=dataset.units) if noise.is_whole_scan(card) else noise
            task = Certify.of(card, noise, procedure, voting.precision)
            job = self._job(case, network, task)
            labels = replace(job.labels, alphas=() if block.radius else voting.alphas)
            yield replace(job, labels=labels, weights_per_sigma=bool(own_sigmas))

    def _job(self, case: _Case, network: Network, task: Task) -> Job:
        card = network.card
        points = case.points or card.points
        expects = Card(points, "z", card.normalization, card.classes, layout=card.layout, features=card.features)
        return Job.of(
            case.model.name, network, self.load_data(case.dataset, expects, task.whole_scan), task, self.batch_size
        )

    def _network(self, case: _Case, sigma: object) -> Network:
        table = case.weights_for(sigma)
        if table.model is None:
            raise WarpcertError(
                f"the model {case.model.name!r} needs `model`, or a checkpoint for each case that it is used in"
            )
        options = case.model.model_dump(exclude={"name", "model", "weights", "checkpoints"})
        weights = table.weights and self._located(table.weights)
        return self.load_model(ModelSpec(self._located(table.model), weights, **options, trust=self.trust))

    def _load_data(self, name: str, expects: Card, whole_scan: WholeScan | None) -> Dataset:
        table = self.datasets[name]
        options = table.model_dump(exclude={"name", "path", "units"})
        return (
            DataSpec(self._located(table.path), seed=self.study.seed, **options)
            .load_for(expects, whole_scan)
            .named(name)
        )

    def _located(self, name: str) -> str:
        """A name that is no path, such as a bundled model's, stays as it is."""
        path = self.folder / Path(name).expanduser()
        return str(path) if path.exists() or "/" in name else name


def _written(sigma: Any) -> object:
    """What a σ is known by among a model's checkpoints. A length with its unit must be written alike in both places."""
    try:
        return numbers(sigma)
    except WarpcertError:
        return tuple(map(str, pieces(sigma)))


def _by_name(entries: Sequence[Named]) -> dict[str, Named]:
    named = {entry.name: entry for entry in entries}
    if len(named) < len(entries):
        raise WarpcertError("two models, or two datasets, have the same name")
    return named
