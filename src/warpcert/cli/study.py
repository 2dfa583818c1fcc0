import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from warpcert.cli import options, output
from warpcert.cli.options import in_hardware
from warpcert.progress import duration

if TYPE_CHECKING:
    from warpcert.study.jobs import Job
    from warpcert.study.runner import Execution

log = logging.getLogger(__name__)


def study(
    file: Annotated[Path, Argument(metavar="STUDY.toml")],
    where: options.Where,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the study, count its evaluations and time a trial.")
    ] = False,
    ray: Annotated[str | None, in_hardware(metavar="ADDRESS", help="Run on Ray: local, auto or host:port.")] = None,
    batch_size: options.BatchSize = None,
    trust_model: options.TrustModel = False,
) -> None:
    """Run many models, datasets and deformations; resumable.

    Without --out, the run is stored under the study's name, as .sqlite.
    """
    from warpcert.report import Results
    from warpcert.study.definition import load_study
    from warpcert.study.runner import run_jobs

    jobs = load_study(file, batch_size, trust_model)
    if dry_run:
        _show_costs(file, jobs, where)
        return
    where = replace(where, out=where.out or file.with_suffix(".sqlite").name, ray=ray)
    results = Results(run_jobs(jobs, where))
    answers = [sweep.table() for sweep in results.sweeps if sweep.asked]
    tables = [*results.acr_tables(), *answers, *(series.table() for series in results.verifications)]
    output.show("\n\n".join(map(str, tables)))
    log.info(f"Stored. For figures, run: warpcert report {where.out}")


def _show_costs(file: Path, jobs: list["Job"], where: "Execution") -> None:
    from warpcert.report.tables import Table
    from warpcert.study.estimate import estimate
    from warpcert.study.runner import check_jobs

    workers = where.workers()
    settings = check_jobs(jobs, workers[0], where.allow_low_accuracy)
    costs, rows = estimate(jobs, workers[0]), []
    for own, cost in zip(settings, costs):
        what = own.kind, own.labels.model, own.labels.dataset, own.points, own.deformation, own.objects
        rows.append([*map(str, what), f"{cost.evaluations:,}", duration(cost.seconds)])
    evaluations, seconds = map(sum, zip(*costs))
    hardware = ", ".join(str(worker.device) for worker in workers)
    total = f"In all {evaluations:,} evaluations, and about {duration(seconds / len(workers))} on {hardware}."
    header = ["kind", "model", "dataset", "points", "deformation", "objects", "evaluations", "time"]
    output.show(Table(f"{file} is valid", header, rows, total))
