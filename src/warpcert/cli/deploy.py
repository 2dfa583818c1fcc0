import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from warpcert.cli import options
from warpcert.cli.options import in_voting
from warpcert.features import described

log = logging.getLogger(__name__)


def deploy(
    run: Annotated[Path, Argument(metavar="RUN", help="A whole-scan run, or the output of certify --json.")],
    model: options.Model,
    out: Annotated[Path, Option(help="The file to write: .onnx or .pt2.")],
    deformation: Annotated[str | None, Option(help="Which one, if the run has several.")] = None,
    sigma: Annotated[str | None, Option(help="Which one, if the run has several.")] = None,
    up: Annotated[str | None, Option(help="The up axis of the scans that it will get. Default: the run's.")] = None,
    samples: Annotated[int, in_voting(help="The most noisy copies to use. A clear case takes 16.")] = 1000,
    alpha: options.Alpha = 0.001,
) -> None:
    """Write the classifier that a run certified as one file, which takes a raw scan."""
    from warpcert import deployment
    from warpcert.certification.smoothed import SmoothedClassifier
    from warpcert.deployment.files import DEPLOYED
    from warpcert.inference import Classifier
    from warpcert.tasks.prediction import Certificates

    DEPLOYED.check(out, [run, *model.files])
    network = model.load()
    smoothing, certified_up = Certificates(run, Classifier(network, "cpu"), deformation, sigma, None).deployed()
    smoothed = SmoothedClassifier(network, smoothing, device="cpu")
    settings = deployment.deploy(smoothed, out, up=up or certified_up, samples=samples, alpha=alpha)
    units = f", in {settings['units']}" if settings["units"] else ""
    frame = " `frame` is its certified centre and scale." if smoothing.needs_frame else ""
    log.info(
        f"Wrote {out}. Give it `scan`, {described(smoothing.features)} with {settings['up']} up{units}, and `random`, "
        f"fresh uniform numbers of shape {settings['random_shape']}; both in float64.{frame} "
        "It returns the class, or -1, and the votes."
    )
