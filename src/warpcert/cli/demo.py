from pathlib import Path
from typing import Annotated

from typer import Option


def demo(
    out: Annotated[Path, Option(help="The folder for the picture and the report.")] = Path("warpcert-demo"),
) -> None:
    """Certify a chair, a table, a bottle and a cone; offline."""
    import warpcert as wc
    from warpcert.cli.common import show
    from warpcert.data.shapes import everyday_objects
    from warpcert.progress import say
    from warpcert.report.figures import save_figure
    from warpcert.report.page import weakest_figure

    out.mkdir(parents=True, exist_ok=True)
    model = wc.load_model("pointnet")
    data = everyday_objects(512)
    sweep = wc.sweep(model, data, "twisting", [0.4, 0.8, 1.2, 1.6], name="pointnet")
    show(sweep.table())
    save_figure(weakest_figure(sweep), out / "demo.png")
    wc.Results(sweep.jobs).save_report(out / "report.html")
    say(f"\nSaved {out / 'demo.png'} and {out / 'report.html'}")
