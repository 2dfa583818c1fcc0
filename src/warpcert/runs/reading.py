"""Finds runs, their shards and 3DeformRS's files, and merges the parts of each job."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from warpcert.errors import WarpcertError
from warpcert.runs.jobs import StoredJob
from warpcert.runs.legacy import read_legacy
from warpcert.runs.settings import Behaviour, Settings, geometries_agree, models_agree
from warpcert.runs.shards import attack_files, shard_files
from warpcert.runs.store import Store, is_run

log = logging.getLogger(__name__)
T = TypeVar("T")
_MOST_LISTED = 50


class Runs(NamedTuple):
    jobs: list[StoredJob[Any]]
    #: The shards that should be there and are not, in words.
    missing: list[str]


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def files_of(runs: Iterable[str | Path]) -> list[Path]:
    return list(dict.fromkeys(file for run in runs for file in _files(Path(run))))


def _files(run: Path) -> list[Path]:
    if run.is_dir():
        files = sorted(path for path in run.rglob("*") if path.suffix.lower() in (".sqlite", ".db", ".csv"))
    else:
        files = [run, *shard_files(run)] if run.is_file() else shard_files(run)
    if not files:
        raise WarpcertError(f"{run}: no such run, and no shards of it")
    return files if run.is_dir() else files + attack_files(run)


def stored_faults(runs: Iterable[str | Path]) -> Iterator[str]:
    """All that `read_runs` would refuse these runs for."""
    for path in filter(is_run, files_of(runs)):
        with closing(Store(path)) as store:
            yield from (f"{path}: {fault}" for fault in store.faults())


def read_runs(runs: Sequence[str | Path]) -> Runs:
    """Refuses a run that was edited, or that holds a result which its evidence does not earn."""
    jobs: list[StoredJob[Any]] = []
    shards, behaviours = defaultdict(set), _Behaviours()
    beside = {file for run in runs for file in attack_files(Path(run))} - set(map(Path, runs))
    for path in sorted(files_of(runs), key=beside.__contains__):
        if not is_run(path):
            jobs.append(read_legacy(path))
            continue
        with closing(Store(path)) as store:
            own = [replace(job, settings=behaviours.unified(job.settings)) for job in store.read()]
            shard = store.shard()
        if path in beside and not _are_against(own, jobs):
            log.warning(f"{path} is left out: it holds attacks on another run of that name.")
            continue
        jobs += own
        shards[tuple(job.settings for job in own), shard.total].add(shard.number)
    missing = [text for (_, total), present in shards.items() for text in _missing(total, present)]
    return Runs([_merged(parts) for parts in grouped(jobs, lambda job: job.settings)], missing)


def _are_against(attacks: list[StoredJob[Any]], jobs: list[StoredJob[Any]]) -> bool:
    return {getattr(job.settings, "against", None) for job in attacks} <= {job.settings.digest for job in jobs}


class _Behaviours:
    """Gives settings that agree to rounding the very same numbers, so that from here on they are simply equal."""

    def __init__(self) -> None:
        self.seen: dict[str, list[Behaviour]] = defaultdict(list)

    def unified(self, settings: Settings) -> Settings:
        return replace(
            settings,
            model_behaviour=self._first(settings.model_hash, settings.model_behaviour, models_agree),
            geometry=self._first(settings.deformation, settings.geometry, geometries_agree),
        )

    def _first(self, name: str, behaviour: Behaviour, agree: Callable[[Behaviour, Behaviour], bool]) -> Behaviour:
        self.seen[name].append(behaviour)
        return next(seen for seen in self.seen[name] if agree(seen, behaviour))


def _missing(total: int, present: set[int]) -> Iterator[str]:
    absent = sorted(set(range(total)) - present)
    if absent:
        more = ", ..." if len(absent) > _MOST_LISTED else ""
        yield f"shards {', '.join(map(str, absent[:_MOST_LISTED]))}{more} of {total} are missing"


def _merged(parts: Sequence[StoredJob[Any]]) -> StoredJob[Any]:
    first, key = parts[0], list(parts[0].settings.key)
    rows = pd.concat([part.rows for part in parts if len(part.rows)] or [first.rows]).drop_duplicates(key)
    objects = (
        first.objects if len(parts) == 1 else {index: own for part in parts for index, own in part.objects.items()}
    )
    origins = tuple(dict.fromkeys(origin for part in parts for origin in part.origins))
    return StoredJob(first.settings, objects, rows.sort_values(key, ignore_index=True), origins)
