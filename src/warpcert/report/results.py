"""Runs and shards merged into series. Results that were made differently are never put in one series."""

import glob
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from warpcert.errors import WarpcertError
from warpcert.report.legacy import read_legacy
from warpcert.report.records import records
from warpcert.report.series import Series
from warpcert.report.sweep import Sweep
from warpcert.report.verification import Verification
from warpcert.report.wording import Table, amount, conditions, sigma_text
from warpcert.study.store import Store, StoredJob, is_run

T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def identity(settings: dict[str, Any], *ignored: str) -> str:
    return json.dumps(
        {name: value for name, value in settings.items() if name not in ("alphas", *ignored)}, sort_keys=True
    )


def setting_of(series: Series, *names: str) -> tuple[str, ...]:
    return tuple(str(series.settings.get(name)) for name in names)


class Results:
    def __init__(self, jobs: Iterable[StoredJob], missing: Sequence[str] = ()) -> None:
        self.jobs = [_merged(parts) for parts in grouped(jobs, lambda job: identity(job.settings))]
        #: What the runs should hold and do not, in words.
        self.missing = [*missing, *(text for job in self.jobs if (text := _shortfall(job)))]
        started = [job for job in self.jobs if len(job.rows)]
        self.verifications = [Verification([job]) for job in started if job.settings["kind"] == "verify"]
        sweeps = map(Sweep, _by_series(job for job in started if job.settings["kind"] == "certify"))
        self.sweeps = [sweep for sweep in sweeps if sweep.objects]
        _tell_apart(self.sweeps)

    def records(self) -> Iterator[dict[str, Any]]:
        for job in self.jobs:
            yield from records(job)

    def to_dataframe(self) -> pd.DataFrame:
        return pd.DataFrame(self.records())

    def comparable(self) -> list[list[Sweep]]:
        """Sweeps that belong in one table: the same data, protocol, α and sample counts."""
        curves = [sweep for sweep in self.sweeps if not sweep.settings["asked_radius"]]
        return grouped(
            curves,
            lambda sweep: (
                *setting_of(sweep, "dataset", "objects", "protocol", "alpha", "samples", "selection_samples"),
            ),
        )

    def acr_tables(self) -> list[Table]:
        return [_acr_table(sweeps) for sweeps in self.comparable()]

    def plots(self, alphas: Sequence[float] = ()) -> dict[str, Any]:
        """Every figure of the report, by name, as Matplotlib figures."""
        from warpcert.report.page import sections

        return {item.name: item.draw() for section in sections(self, alphas) for item in section.figures}

    def save_report(self, path: str | Path, figures: str | Path | None = None, alphas: Sequence[float] = ()) -> None:
        """Write the HTML page and, into the folder `figures`, each figure and table for papers."""
        from warpcert.report.page import write_report

        write_report(self, Path(path), Path(figures) if figures else None, alphas)


def load_results(*runs: str | Path) -> Results:
    """Read runs, all the shards that `--out RUN --shard` made of them, and 3DeformRS's CSV files."""
    jobs, shards = [], defaultdict(set)
    for path in dict.fromkeys(file for run in runs for file in _files(Path(run))):
        if not is_run(path):
            jobs.append(read_legacy(path))
            continue
        with closing(Store(path, create=False)) as store:
            jobs += (own := store.read())
            shards[tuple(identity(job.settings) for job in own), store.shard().total].add(store.shard().number)
    missing = [
        f"shards {_listed(absent)} of {total} are missing"
        for (_, total), present in shards.items()
        if (absent := sorted(set(range(total)) - present))
    ]
    return Results(jobs, missing)


def _files(run: Path) -> list[Path]:
    if run.is_dir():
        files = sorted(path for path in run.rglob("*") if path.suffix.lower() in (".sqlite", ".db", ".csv"))
    else:
        shards = run.parent.glob(f"{glob.escape(run.stem)}.shard-*-of-*{glob.escape(run.suffix)}")
        files = [run] * run.is_file() + sorted(path for path in shards if not path.name.endswith("-journal"))
    if not files:
        raise WarpcertError(f"{run}: no such run, and no shards of it")
    return files


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers[:50])) + ", ..." * (len(numbers) > 50)


def _merged(parts: list[StoredJob]) -> StoredJob:
    key = [column for column in ("object", "level") if column in parts[0].rows]
    rows = pd.concat([part.rows for part in parts if len(part.rows)] or [parts[0].rows]).drop_duplicates(key)
    objects = (
        parts[0].objects if len(parts) == 1 else {index: item for part in parts for index, item in part.objects.items()}
    )
    return StoredJob(parts[0].settings, objects, rows.sort_values(key, ignore_index=True))


def _shortfall(job: StoredJob) -> str | None:
    settings, done = job.settings, job.rows["object"].nunique()
    if not settings["objects"] or done >= settings["objects"]:
        return None
    what = f"{settings['kind']} {settings['deformation']}, {settings['model']} on {settings['dataset']}"
    return f"{what}: {settings['objects'] - done:,} of {settings['objects']:,} objects are missing"


def _by_series(jobs: Iterable[StoredJob]) -> Iterator[list[StoredJob]]:
    """Jobs that differ only in σ are one sweep, unless they repeat a σ. Loose clouds' jobs have each spent their α."""

    def family(job: StoredJob) -> str:
        if job.objects[job.rows["object"].iloc[0]].label is None:
            return identity(job.settings)
        return identity(job.settings, "sigmas", "share", *["model_hash"] * bool(job.settings.get("weights_per_sigma")))

    for group in grouped(jobs, family):
        sigmas = [tuple(sigma) for job in group for sigma in job.settings["sigmas"]]
        if len(set(sigmas)) == len(sigmas):
            yield sorted(group, key=lambda job: job.settings["sigmas"])
        else:
            yield from ([job] for job in group)


def _tell_apart(sweeps: list[Sweep]) -> None:
    for same_name in grouped(sweeps, lambda sweep: sweep.label):
        if len({sweep.settings["points"] for sweep in same_name}) > 1:
            for sweep in same_name:
                sweep.label += f", {sweep.settings['points']} points"
    names = (
        "dataset",
        "objects",
        "deformation",
        "guarantee",
        "protocol",
        "alpha",
        "samples",
        "selection_samples",
        "asked_radius",
    )
    for twins in grouped(sweeps, lambda sweep: (sweep.label, *setting_of(sweep, *names))):
        for number, sweep in enumerate(twins if len(twins) > 1 else []):
            sweep.label += f" (run {number + 1}, weights {sweep.settings['model_hash'][:6]})"


def _acr_table(sweeps: list[Sweep]) -> Table:
    rows = []
    for rivals in grouped(sweeps, lambda sweep: setting_of(sweep, "deformation", "guarantee")):
        for sweep in sorted(rivals, key=lambda sweep: -sweep.acr):
            settings, (low, high) = sweep.settings, sweep.acr_interval
            single = float(sweep.radii[:, sweep.best_level].mean())
            rows.append(
                [
                    settings["deformation"],
                    sweep.label,
                    str(1 + sum(other.acr > sweep.acr for other in rivals)),
                    amount(sweep.acr, settings),
                    f"{amount(low, settings)} – {amount(high, settings)}",
                    sigma_text(sweep.best_sigma),
                    amount(single, settings),
                    settings["guarantee"],
                    f"{len(sweep.objects):,}",
                ]
            )
    header = ["deformation", "model", "rank", "ACR", "95% interval", "best σ", "its ACR", "guarantee", "objects"]
    note = "ACR is the area under the envelope, which no single σ attains. Intervals resample the objects."
    return Table(
        f"Average certified radius on {settings['dataset']} ({conditions(settings).partition(', ')[2]})",
        header,
        rows,
        note,
    )
