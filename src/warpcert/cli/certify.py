from typing import Annotated

from typer import Context, Option

from warpcert.cli import options as o
from warpcert.errors import WarpcertError


def certify(
    context: Context,
    inputs: o.Inputs,
    model: o.Model,
    deformation: o.Deformation = None,
    sigma: Annotated[
        str | None,
        Option(
            help="Noise levels, as in 0.4,0.8, or 0.6+0.2 for a composition. Default: the model's own, else a grid."
        ),
    ] = None,
    radius: Annotated[
        str | None, Option(help="Only ask whether this radius holds, as in 10deg or 20deg+0.2, and stop early.")
    ] = None,
    protocol: o.Protocol = "default",
    samples: o.Samples = 1000,
    selection_samples: Annotated[int, Option(help="Noisy copies that choose the class first.")] = 100,
    alpha: o.Alpha = 0.001,
    seed: o.Seed = 0,
    share: Annotated[bool, Option(help="Reuse draws from one σ to the next.")] = True,
    at: Annotated[str | None, Option(help="The radii that the table shows; --min-accuracy uses the largest.")] = None,
    min_accuracy: o.MinAccuracy = None,
    points: o.Points = None,
    limit: o.Limit = None,
    stratified: o.Stratified = False,
    split: o.Split = "test",
    variant: o.Variant = None,
    up: o.Up = None,
    normalize: o.Normalize = True,
    weights: o.Weights = None,
    model_up: o.ModelUp = None,
    classes: o.Classes = None,
    k: o.Neighbours = None,
    pooling: o.Pooling = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    precision: o.Precision = "auto",
    allow_low_accuracy: o.AllowLowAccuracy = False,
    shard: o.Shard = None,
    out: o.Out = None,
    as_json: o.Json = False,
) -> None:
    """Certify how far each object can be deformed."""
    from warpcert.certification import Procedure
    from warpcert.cli import common
    from warpcert.naming import numbers
    from warpcert.study.jobs import Job, Smoothings

    if at and radius:
        raise WarpcertError("--at is for curves; with --radius there is only that one radius")
    procedure, shown = Procedure(samples, selection_samples, alpha, seed, share=share), numbers(at) if at else None
    name, network = common.model_from(context.params)
    task = Smoothings.of(network, deformation, sigma, protocol, procedure, radius)
    common.mention_other_noise(network, task.levels)
    job = Job.of(
        name, network, common.data_from(context.params, network), task, precision=precision, batch_size=batch_size
    )
    for sweep in common.run(job, context.params).sweeps:
        if not as_json:
            common.show(sweep.table(shown))
        common.require_accuracy(float(sweep.envelope(max(shown or [0.0]))[0]), min_accuracy)
