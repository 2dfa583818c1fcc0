from pathlib import Path
from typing import Annotated

from typer import Context, Option

from warpcert.cli import options as o
from warpcert.errors import WarpcertError


def predict(
    context: Context,
    inputs: o.Inputs,
    model: o.Model,
    deformation: o.Deformation = None,
    sigma: Annotated[
        str | None, Option(help="The noise level. Default: the certificate's, else the model's own.")
    ] = None,
    frame: Annotated[
        Path | None,
        Option(metavar="CERTIFICATE", help="Output of certify --json, or a run: read each scan as it was read then."),
    ] = None,
    protocol: Annotated[str | None, Option(help="default or paper. Default: the certificate's.")] = None,
    samples: o.Samples = 1000,
    alpha: o.Alpha = 0.001,
    points: o.Points = None,
    limit: o.Limit = None,
    stratified: o.Stratified = False,
    split: o.Split = "test",
    variant: o.Variant = None,
    up: o.Up = None,
    normalize: o.Normalize = True,
    seed: Annotated[int, Option(help="Seeds the choice of points. The noise is always fresh.")] = 0,
    weights: o.Weights = None,
    model_up: o.ModelUp = None,
    classes: o.Classes = None,
    k: o.Neighbours = None,
    pooling: o.Pooling = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Classify with the smoothed classifier."""
    from warpcert.certification import Procedure, SmoothedClassifier
    from warpcert.cli import common
    from warpcert.data.loading import load_in_frames
    from warpcert.progress import say
    from warpcert.report.predictions import Certificates, predictions
    from warpcert.report.wording import Table
    from warpcert.study.jobs import Smoothings

    name, network = common.model_from(context.params)
    if frame:
        certificates = Certificates(frame, network, deformation, sigma, protocol)
        data = load_in_frames(inputs, certificates.frame, split, variant, limit)
        smoothings = [certificates.smoothing(cloud.name) for cloud in data.clouds]
    else:
        levels = Smoothings.of(
            network, deformation, sigma, protocol or "default", Procedure(samples, alpha=alpha)
        ).levels
        if len(levels) > 1:
            raise WarpcertError("predict needs one --sigma: the one that was certified")
        data = common.data_from(context.params, network)
        smoothings = list(levels) * len(data)
        say("Without --frame each scan is sampled and normalised afresh, which no earlier certificate covers.")
    common.mention_other_noise(network, smoothings)
    smoothed = SmoothedClassifier(network, smoothings[0], device=device, batch_size=batch_size, precision=precision)
    data = data.adapted(network.card.normalization, network.card.classes)
    records = predictions(smoothed, data, smoothings, samples, alpha)
    if as_json:
        return common.print_records({**record, "model": name} for record in records)
    rows = [
        [r["name"], "abstains" if r["prediction"] is None else r["class_name"] or str(r["prediction"])] for r in records
    ]
    note = f"Each answer differs from the smoothed classifier's with probability at most {alpha:g}."
    return common.show(
        Table(f"{name}, smoothed against {smoothings[0].deformation.name}", ["object", "class"], rows, note)
    )
