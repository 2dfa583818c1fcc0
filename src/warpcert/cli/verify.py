from pathlib import Path
from typing import Annotated

from typer import Context, Option

from warpcert.cli import options as o


def verify(
    context: Context,
    inputs: o.Inputs,
    model: o.Model,
    deformation: Annotated[str, Option(help="A deformation or composition with up to four parameters.")],
    bound: Annotated[
        str | None,
        Option(help="15deg, or -5deg:10deg, or one for each parameter or part, with commas. Default: find the radius."),
    ] = None,
    tolerance: Annotated[str, Option(help="How tightly to enclose the radius, without --bound.")] = "0.001",
    budget: Annotated[int, Option(help="The most boxes to spend on one object before answering unknown.")] = 20_000,
    save_counterexamples: Annotated[
        Path | None, Option(help="A folder for the clouds that change class, as PLY.")
    ] = None,
    min_accuracy: o.MinAccuracy = None,
    points: o.Points = None,
    limit: o.Limit = None,
    stratified: o.Stratified = False,
    split: o.Split = "test",
    variant: o.Variant = None,
    up: o.Up = None,
    normalize: o.Normalize = True,
    seed: o.Seed = 0,
    weights: o.Weights = None,
    model_up: o.ModelUp = None,
    classes: o.Classes = None,
    pooling: o.Pooling = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    precision: Annotated[
        str, Option(help="auto uses float64 only where float32 is too coarse; float64 always does.")
    ] = "auto",
    allow_low_accuracy: o.AllowLowAccuracy = False,
    shard: o.Shard = None,
    out: o.Out = None,
    as_json: o.Json = False,
) -> None:
    """Prove or refute, exactly, that a PointNet keeps its class."""
    from warpcert.cli import common
    from warpcert.report.export import save_counterexamples as save
    from warpcert.study.jobs import Job
    from warpcert.verification import Question

    question = Question.of(deformation, bound, tolerance, budget)
    name, network = common.model_from(context.params)
    job = Job.of(
        name, network, common.data_from(context.params, network), question, precision=precision, batch_size=batch_size
    )
    if save_counterexamples:
        save_counterexamples.mkdir(parents=True, exist_ok=True)
    for series in common.run(job, context.params).verifications:
        if save_counterexamples:
            save(series, question.deformation, save_counterexamples)
        if not as_json:
            common.show(series.table())
        common.require_accuracy(float((series.correct & (series.status == "proved")).mean()), min_accuracy)
