from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from warpcert.cli import options as o


def study(
    file: Annotated[Path, Argument(metavar="STUDY.toml")],
    out: Annotated[
        Path | None, Option(metavar="RUN", help="Where to store it. Default: the study's name, as .sqlite.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the study, count its evaluations and time a trial.")
    ] = False,
    shard: o.Shard = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on Ray: local, auto or host:port.")] = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    allow_low_accuracy: o.AllowLowAccuracy = False,
) -> None:
    """Run many models, datasets and deformations; resumable."""
    from warpcert.api import run_study
    from warpcert.cli.common import show
    from warpcert.progress import duration, say
    from warpcert.report.wording import Table
    from warpcert.study.definition import load_study
    from warpcert.study.estimate import estimate
    from warpcert.study.runner import check_jobs, choose_devices

    if dry_run:
        jobs, devices = load_study(file, batch_size), choose_devices(device)
        check_jobs(jobs, devices[0], allow_low_accuracy)
        costs, names = estimate(jobs, devices[0]), ["kind", "model", "dataset", "points", "deformation", "objects"]
        rows = [
            [*(str(job.settings[name]) for name in names), f"{cost.evaluations:,}", duration(cost.seconds)]
            for job, cost in zip(jobs, costs)
        ]
        evaluations, seconds = map(sum, zip(*costs))
        hardware = ", ".join(map(str, devices))
        total = f"In all {evaluations:,} evaluations, and about {duration(seconds / len(devices))} on {hardware}."
        return show(Table(f"{file} is valid", [*names, "evaluations", "time"], rows, total))
    out = out or Path(file.with_suffix(".sqlite").name)
    results = run_study(
        file, out, shard=shard, device=device, ray=ray, batch_size=batch_size, allow_low_accuracy=allow_low_accuracy
    )
    asked = [sweep.table() for sweep in results.sweeps if sweep.settings["asked_radius"]]
    tables = [*results.acr_tables(), *asked, *(series.table() for series in results.verifications)]
    show("\n\n".join(map(str, tables)))
    return say(f"Stored. For figures, run: warpcert report {out}")
