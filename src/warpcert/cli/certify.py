from typing import Annotated

from typer import Option

from warpcert.cli import options, output
from warpcert.cli.options import in_results, in_scans, in_voting
from warpcert.errors import WarpcertError
from warpcert.units import numbers


def certify(
    data: options.Data,
    model: options.Model,
    where: options.Where,
    deformation: options.Deformation = None,
    sigma: Annotated[
        str | None,
        Option(
            help="Noise levels, as in 0.4,0.8, or 0.6+0.2 for a composition. Default: the model's own, else a grid."
        ),
    ] = None,
    radius: Annotated[
        str | None, Option(help="Only ask whether this radius holds, as in 10deg or 20deg+0.2, and stop early.")
    ] = None,
    whole_scan: options.WholeScan = None,
    units: options.Units = None,
    added: Annotated[int, in_scans(help="All must hold with this many points added anywhere.")] = 0,
    deleted: Annotated[int, in_scans(help="All must hold with this many points deleted.")] = 0,
    protocol: options.Protocol = "default",
    samples: options.Samples = 1000,
    selection_samples: Annotated[int, in_voting(help="Noisy copies that choose the class first.")] = 100,
    alpha: options.Alpha = 0.001,
    share: Annotated[bool, in_voting(help="Reuse draws from one σ to the next.")] = True,
    at: Annotated[
        str | None, in_results(help="The radii that the table shows; --min-accuracy uses the largest.")
    ] = None,
    min_accuracy: options.MinAccuracy = None,
    as_json: options.Json = False,
    batch_size: options.BatchSize = None,
    precision: options.Precision = "auto",
) -> None:
    """Certify how far each object can be deformed."""
    from warpcert.certification.procedure import Procedure
    from warpcert.study.jobs import Job
    from warpcert.tasks import Certify
    from warpcert.tasks.noise import NoiseSpec, mention_other_noise

    if at and radius:
        raise WarpcertError("--at is for curves; with --radius there is only that one radius")
    procedure, network = Procedure(samples, selection_samples, alpha, data.seed, share=share), model.load()
    noise = NoiseSpec(deformation, sigma, protocol, radius, whole_scan, units, data.normalize, added, deleted)
    task = Certify.of(network.card, noise, procedure, precision)
    shown = numbers(at, task.deformation.unit, task.levels[0].units) if at else None
    mention_other_noise(network.card, task.levels)
    job = Job.of(model.name, network, data.load_for(network.card, task.whole_scan), task, batch_size)
    for sweep in output.run(job, where, as_json).sweeps:
        if not as_json:
            output.show(sweep.table(shown))
        output.require_accuracy(float(sweep.envelope(max(shown or [0.0]))[0]), min_accuracy)
