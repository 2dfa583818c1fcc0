from pathlib import Path
from typing import Annotated

from typer import Option

from warpcert.cli import options, output
from warpcert.cli.options import in_hardware, in_results


def verify(
    data: options.Data,
    model: options.Model,
    where: options.Where,
    deformation: Annotated[
        str | None, Option(help="A deformation or composition with up to four parameters. Optional with --jitter.")
    ] = None,
    bound: Annotated[
        str | None,
        Option(help="15deg, or -5deg:10deg, or one for each parameter or part, with commas. Default: find the radius."),
    ] = None,
    jitter: Annotated[
        str | None, Option(help="How far every point may also move, in the units of the model's input.")
    ] = None,
    tolerance: Annotated[str, Option(help="How tightly to enclose the radius, without --bound.")] = "0.001",
    budget: Annotated[int, Option(help="The most boxes to spend on one object before answering unknown.")] = 20_000,
    save_counterexamples: Annotated[
        Path | None, in_results(help="A folder for the clouds that change class, as PLY.")
    ] = None,
    min_accuracy: options.MinAccuracy = None,
    as_json: options.Json = False,
    batch_size: options.BatchSize = None,
    precision: Annotated[
        str, in_hardware(help="auto uses float64 only where float32 is too coarse; float64 always does.")
    ] = "auto",
) -> None:
    """Prove or refute, exactly, that a PointNet keeps its class."""
    from warpcert.report import export
    from warpcert.study.jobs import Job
    from warpcert.tasks import Verify
    from warpcert.verification import Question

    task, network = Verify(Question.of(deformation, bound, tolerance, budget, jitter), precision), model.load()
    job = Job.of(model.name, network, data.load_for(network.card), task, batch_size)
    if save_counterexamples:
        save_counterexamples.mkdir(parents=True, exist_ok=True)
    for series in output.run(job, where, as_json).verifications:
        if not as_json:
            output.show(series.table())
        if save_counterexamples:
            export.save_counterexamples(series, task.deformation, save_counterexamples, data.files)
        output.require_accuracy(float((series.correct & (series.status == "proved")).mean()), min_accuracy)
