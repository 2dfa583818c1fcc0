import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from warpcert.cli import options, output
from warpcert.cli.groups import IfGiven
from warpcert.cli.options import in_data, in_results, in_scans, in_voting
from warpcert.errors import WarpcertError

if TYPE_CHECKING:
    from warpcert.report import Results
    from warpcert.specs import DataSpec

log = logging.getLogger(__name__)


def attack(
    data: Annotated["DataSpec | None", IfGiven(options.data_spec)],
    model: options.Model,
    where: options.Where,
    run: Annotated[
        Path | None,
        Option("--run", metavar="RUN", help="Attack what this run proved, and store the results beside it."),
    ] = None,
    deformation: Annotated[
        str | None, Option(help="Such as rotation-z, twisting+tapering or package.module:name.")
    ] = None,
    sigma: Annotated[
        str | None, Option(help="Attack the classifier that is smoothed at this σ. Default: the plain network.")
    ] = None,
    smoothed: Annotated[
        bool, Option("--smoothed", help="Smooth with the noise that the model was trained on.")
    ] = False,
    edit: Annotated[
        str | None, Option(help="Find the fewest points that must be added, deleted or moved: one of those words.")
    ] = None,
    max_size: Annotated[str | None, Option(help="Search no farther than this, as in 30deg.")] = None,
    limit: Annotated[int | None, in_data(help="Take only the first K objects.")] = None,
    seed: Annotated[int, in_data(help="Seeds the choice of points, the search and the votes.")] = 0,
    whole_scan: options.WholeScan = None,
    units: options.Units = None,
    added: Annotated[int, in_scans(help="Points that may be added along with the deformation.")] = 0,
    deleted: Annotated[int, in_scans(help="Points that may be deleted along with it.")] = 0,
    protocol: options.Protocol = "default",
    samples: Annotated[int, in_voting(help="The most fresh votes that confirm a find.")] = 1000,
    alpha: options.Alpha = 0.001,
    save: Annotated[
        Path | None,
        in_results("--save", "--save-counterexamples", help="A folder for the clouds that change class, as PLY."),
    ] = None,
    as_json: options.Json = False,
    batch_size: options.BatchSize = None,
    precision: options.Precision = "auto",
) -> None:
    """Search for the smallest deformation that changes each object's class.

    With --run, the deformation, σ and edit only narrow what is attacked, and INPUT is needed only for whole scans that
    are too large for a run to keep.
    """
    from warpcert.attacks import Attacker
    from warpcert.certification.procedure import Procedure
    from warpcert.inference import Classifier
    from warpcert.runs.shards import attack_file
    from warpcert.study.jobs import Job
    from warpcert.tasks import FindAttacks
    from warpcert.tasks.claims import RunAttack
    from warpcert.tasks.noise import NoiseSpec
    from warpcert.tasks.restoring import Given

    procedure, network = Procedure(samples, alpha=alpha, seed=seed), model.load()
    if run:
        if whole_scan is not None or units or added or deleted or protocol != "default":
            raise WarpcertError("a run brings its own --whole-scan, --units, --added, --deleted and --protocol")
        classifier = Classifier(network, where.workers()[0].device, batch_size)
        planned = RunAttack(Given.of(data, deformation), procedure, sigma, edit, limit, max_size).plan(run, classifier)
        jobs = [Job(labels, network, objects, task, batch_size) for labels, objects, task in planned]
        out = where.out or attack_file(run, (job.settings(classifier).digest for job in jobs))
        where = replace(where, out=out, allow_low_accuracy=True)
    elif data:
        targets: Any = [deformation]
        if sigma or smoothed or whole_scan:
            noise = NoiseSpec(deformation, sigma, protocol, None, whole_scan, units, data.normalize)
            targets = noise.levels_for(network.card)
            if targets[1:] and not sigma:
                raise WarpcertError("the model was not trained on this noise, so no σ is its own; give --sigma")
        elif units or protocol != "default":
            raise WarpcertError("--units and --protocol describe a smoothed classifier; give --sigma")
        tasks = [FindAttacks(Attacker.of(own, procedure, edit, added, deleted, max_size), precision) for own in targets]
        objects = data.load_for(network.card, tasks[0].whole_scan)
        jobs = [Job.of(model.name, network, objects, task, batch_size) for task in tasks]
    else:
        raise WarpcertError("give the objects to attack as INPUT, or a --run")
    inputs = [*(data.files if data else ()), *model.files]
    files = _cloud_files(jobs, save, inputs) if save else None
    results = output.run(jobs, where, as_json)
    if not as_json:
        output.show("\n\n".join(str(series.table()) for series in results.attacks))
    if files:
        _save(jobs, results, files, inputs)
        log.info(f"Each find is saved in {save}.")
    if run:
        log.info(f"Stored in {where.out}.")
    output.require_unbroken(results)


def _cloud_files(jobs: list[Any], folder: Path, inputs: list[Any]) -> list[dict[int, Path]]:
    """For each job and object. Every name is checked before the work starts."""
    from warpcert.report.export import CLOUD, cloud_file
    from warpcert.report.wording import file_name

    folder.mkdir(parents=True, exist_ok=True)
    files, taken = [], set[str]()
    for job in jobs:
        attacker = job.task.attacker
        sigmas = [f"{sigma:.3g}" for sigma in attacker.smoothing.sigmas] if attacker.smoothing else []
        kind = file_name("-".join([attacker.edit or attacker.deformation.name, *sigmas]), taken)
        names = zip(job.data.indices, (cloud.name for cloud in job.data.clouds))
        files.append({index: cloud_file(folder, index, name, f"-{kind}" if jobs[1:] else "") for index, name in names})
        for path in files[-1].values():
            CLOUD.check(path, inputs)
    return files


def _save(jobs: list[Any], results: "Results", files: list[dict[int, Path]], inputs: list[Any]) -> None:
    from warpcert.report.export import save_cloud

    for job, stored, paths in zip(jobs, results.jobs, files):
        clouds = dict(zip(job.data.indices, job.data.clouds))
        for record in stored.results():
            if record.size is not None:
                points = job.task.changed_points(clouds[record.object], record)
                save_cloud(points, paths[record.object], inputs, job.data.features)
