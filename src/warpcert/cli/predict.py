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
    from itertools import groupby

    import warpcert as wc
    from warpcert.certification import Procedure
    from warpcert.cli import common
    from warpcert.data.loading import load_in_frames
    from warpcert.models import model_hash
    from warpcert.progress import Progress, say
    from warpcert.report.frames import certificate_for, read_certificates
    from warpcert.report.wording import Table
    from warpcert.study.jobs import Smoothings
    from warpcert.study.store import FORMAT_VERSION

    name, network = common.model_from(context.params)
    weights_hash, procedure = model_hash(network), Procedure(samples, alpha=alpha)
    noises = []
    if frame:
        certificates = read_certificates(frame)
        wanted = {
            "deformation": deformation and wc.deformation_for(deformation).name,
            "sigma": sigma,
            "protocol": protocol,
        }

        def frame_for(scan: str) -> wc.Frame:
            found = certificate_for(scan, certificates, weights_hash, wanted)
            if ":" in found["deformation"]:  # A file must never cause an import.
                raise WarpcertError("name the deformation with --deformation")
            noises.append(wc.smoothing_for(deformation or found["deformation"], found["sigma"], found["protocol"]))
            return wc.Frame.from_json(found["frame"])

        data = load_in_frames(inputs, frame_for, split, variant, limit)
    else:
        levels = Smoothings.of(network, deformation, sigma, protocol or "default", procedure).levels
        if len(levels) > 1:
            raise WarpcertError("predict needs one --sigma: the one that was certified")
        data = common.data_from(context.params, network)
        noises = list(levels) * len(data)
        say("Without --frame each scan is sampled and normalised afresh, which no earlier certificate covers.")
    data = data.adapted(network.card.normalization, network.card.classes)
    common.mention_other_noise(network, noises)
    smoothed = wc.SmoothedClassifier(network, noises[0], device=device, batch_size=batch_size, precision=precision)
    rows = []
    with Progress("Predicting", len(data)) as progress:
        for (noise, size), group in groupby(range(len(data)), lambda i: (noises[i], len(data.clouds[i].points))):
            smoothed.smoothing, part = noise, data.subset(group)
            for index, label, cloud, answer in zip(
                part.indices, part.labels, part.clouds, smoothed.predict_all(part.clouds, samples, alpha)
            ):
                class_name = data.classes[answer] if data.classes and answer is not None else None
                record = {
                    "index": index,
                    "name": cloud.name,
                    "label": label,
                    "prediction": answer,
                    "class_name": class_name,
                    "deformation": noise.deformation.name,
                    "smoothing": noise.name,
                    "protocol": noise.protocol,
                    "sigma": noise.sigmas if len(noise.sigmas) > 1 else noise.sigma,
                    "alpha": alpha,
                    "samples": samples,
                    "model": name,
                    "model_hash": weights_hash,
                    "precision": smoothed.classifier.precision,
                    "points": size,
                    "format_version": FORMAT_VERSION,
                    "frame": cloud.frame.to_json(),
                }
                common.print_records([record] * as_json)
                rows.append([cloud.name, "abstains" if answer is None else class_name or str(answer)])
                progress.advance()
    if not as_json:
        note = f"Each answer differs from the smoothed classifier's with probability at most {alpha:g}."
        common.show(Table(f"{name}, smoothed against {noises[0].deformation.name}", ["object", "class"], rows, note))
