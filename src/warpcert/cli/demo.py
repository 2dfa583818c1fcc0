import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from warpcert.cli import output

log = logging.getLogger(__name__)


def demo(
    out: Annotated[Path, Option(help="The folder for the picture and the report.")] = Path("warpcert-demo"),
) -> None:
    """Certify a chair, a table, a bottle and a cone; offline."""
    from warpcert.api import sweep
    from warpcert.checkpoints import load_model
    from warpcert.data.shapes import everyday_objects
    from warpcert.report import Results
    from warpcert.report.figures import save_figure
    from warpcert.report.sections import weakest_figure

    twisting = sweep(load_model("pointnet"), everyday_objects(512), "twisting", [0.4, 0.8, 1.2, 1.6], name="pointnet")
    output.show(twisting.table())
    save_figure(weakest_figure(twisting), out / "demo.png")
    Results(twisting.jobs).save_report(out / "report.html")
    log.info(f"\nSaved {out / 'demo.png'} and {out / 'report.html'}")
