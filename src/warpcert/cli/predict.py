import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from warpcert.cli import options, output
from warpcert.cli.options import in_voting
from warpcert.errors import WarpcertError

if TYPE_CHECKING:
    from warpcert.smoothing.smoothing import Smoothing

log = logging.getLogger(__name__)


def predict(
    data: options.Data,
    model: options.Model,
    deformation: options.Deformation = None,
    sigma: Annotated[
        str | None, Option(help="The noise level. Default: the certificate's, else the model's own.")
    ] = None,
    run: Annotated[
        Path | None,
        Option(
            "--run",
            "--frame",
            metavar="RUN",
            help="A run, or the output of certify --json: use the very classifier that it certified.",
        ),
    ] = None,
    whole_scan: options.WholeScan = None,
    units: options.Units = None,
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
    from warpcert.smoothing.source import check_proportion
    from warpcert.tasks.noise import NoiseSpec, mention_other_noise
    from warpcert.tasks.prediction import Certificates, predictions

    procedure, network = Procedure(samples, alpha=alpha), model.load()
    classifier, card = Classifier(network, device, batch_size, precision), network.card
    if run:
        certificates = Certificates(run, classifier, deformation, sigma, protocol)
        dataset = data.load_in_frames(certificates.frame, card)
        smoothings = [_converted(certificates.smoothing(cloud.name), whole_scan, units) for cloud in dataset.clouds]
    else:
        noise = NoiseSpec(deformation, sigma, protocol or "default", None, whole_scan, units, data.normalize)
        smoothing, *others = noise.levels_for(card)
        if others:
            raise WarpcertError("predict needs one --sigma: the one that was certified")
        dataset = data.load_for(card, smoothing.whole_scan)
        smoothings = [smoothing] * len(dataset)
        if smoothing.needs_frame:
            log.info("Without --run each scan is put in a frame of its own, which no earlier certificate covers.")
    check_proportion(smoothings[0], dataset.clouds[0])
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


def _converted(certified: "Smoothing", whole_scan: bool | None, units: str | None) -> "Smoothing":
    if whole_scan not in (None, certified.whole_scan is not None):
        raise WarpcertError(f"the run was certified {'without' if whole_scan else 'with'} --whole-scan")
    if units and units != certified.units and (certified.needs_frame or not certified.units):
        raise WarpcertError("the run's classifier cannot change its units; give the scan as it was certified")
    return certified.in_units(units)


def _row(record: dict[str, Any], classes: tuple[str, ...] | None) -> list[str]:
    def name(label: int) -> str:
        return classes[label] if classes else str(label)

    leaders = sorted(record["votes"].items(), key=lambda pair: -pair[1])[:2]
    votes = ", ".join(f"{name(label)} {count:,}" for label, count in leaders)
    answer = "abstains" if record["prediction"] is None else name(record["prediction"])
    return [record["name"], answer, f"{votes} of {record['samples']:,}"]
