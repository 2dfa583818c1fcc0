import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from warpcert.cli import options, output
from warpcert.cli.options import in_voting
from warpcert.errors import WarpcertError

log = logging.getLogger(__name__)


def predict(
    data: options.Data,
    model: options.Model,
    deformation: options.Deformation = None,
    sigma: Annotated[
        str | None, Option(help="The noise level. Default: the certificate's, else the model's own.")
    ] = None,
    frame: Annotated[
        Path | None,
        Option(metavar="CERTIFICATE", help="Output of certify --json, or a run: read each scan as it was read then."),
    ] = None,
    protocol: Annotated[str | None, in_voting(help="default or paper. Default: the certificate's.")] = None,
    samples: Annotated[int, in_voting(help="The most noisy copies to use. A clear case takes 16.")] = 1000,
    alpha: options.Alpha = 0.001,
    as_json: options.Json = False,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    precision: options.Precision = "auto",
) -> None:
    """Classify with the smoothed classifier."""
    from warpcert.certification.procedure import Procedure
    from warpcert.inference import Classifier
    from warpcert.report.tables import Table
    from warpcert.tasks.certify import Certify, mention_other_noise
    from warpcert.tasks.prediction import Certificates, predictions

    procedure, network = Procedure(samples, alpha=alpha), model.load()
    classifier, card = Classifier(network, device, batch_size, precision), network.card
    if frame:
        certificates = Certificates(frame, classifier, deformation, sigma, protocol)
        dataset = data.load_in_frames(certificates.frame, card)
        smoothings = [certificates.smoothing(cloud.name) for cloud in dataset.clouds]
    else:
        levels = Certify.of(card, deformation, sigma, protocol=protocol or "default", procedure=procedure).levels
        if len(levels) > 1:
            raise WarpcertError("predict needs one --sigma: the one that was certified")
        dataset = data.load_for(card)
        smoothings = [levels[0]] * len(dataset)
        log.info("Without --frame each scan is sampled and normalised afresh, which no earlier certificate covers.")
    mention_other_noise(card, set(smoothings))
    records = predictions(classifier, dataset, smoothings, procedure)
    if as_json:
        output.print_records({**record, "model": model.name} for record in records)
        return
    rows = [_row(record, dataset.classes) for record in records]
    note = f"Each answer differs from the smoothed classifier's with probability at most {alpha:g}."
    if any(row[1] == "abstains" for row in rows):
        note += f" Where it abstains the vote was too close to call: try --samples {10 * samples}."
    title = f"{model.name}, smoothed against {smoothings[0].deformation.name}"
    output.show(Table(title, ["object", "class", "votes"], rows, note))


def _row(record: dict[str, Any], classes: tuple[str, ...] | None) -> list[str]:
    def name(label: int) -> str:
        return classes[label] if classes else str(label)

    leaders = sorted(record["votes"].items(), key=lambda pair: -pair[1])[:2]
    votes = ", ".join(f"{name(label)} {count:,}" for label, count in leaders)
    answer = "abstains" if record["prediction"] is None else name(record["prediction"])
    return [record["name"], answer, f"{votes} of {record['samples']:,}"]
