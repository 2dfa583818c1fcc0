import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from warpcert.cli import options, output

_DRAWN = 6


def inspect(
    data: options.Data,
    out: Annotated[Path, Option(help="The picture to write.")] = Path("inspect.png"),
    points: Annotated[int | None, Option(help="Points to a cloud.")] = None,
) -> None:
    """Say how an input was understood, and draw a few of its objects."""
    from warpcert.report.figures import FIGURE, clouds_figure, save_figure

    FIGURE.check(out, data.files)
    dataset = data.load(points)
    frames = [cloud.frame for cloud in dataset.clouds]
    sizes = [frame.source_points for frame in frames]
    labelling = f"of {len(set(dataset.labels))} classes" if dataset.labelled else "unlabelled"
    facts = {
        "layout": dataset.layout,
        "objects": f"{len(dataset):,}, {labelling}",
        "classes": ", ".join(dataset.classes or ["no names"]),
        "points in a source": " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)})),
        "rows not finite": f"{sum(frame.dropped for frame in frames):,}",
        "points taken": f"{dataset.size:,}{'' if frames[0].weights is None else ' (sampled from the faces)'}",
        "up axis": f"{frames[0].up} (change it with --up)",
        "normalisation": dataset.normalization,
        "first object": "centre {:.10g}, {:.10g}, {:.10g}; scale {:.6g}".format(*frames[0].centre, frames[0].scale),
        "picture": out,
    }
    shown, row = dataset.subset(range(0, len(dataset), math.ceil(len(dataset) / _DRAWN))), []
    for cloud, label in zip(shown.clouds, shown.labels):
        kind = "" if label is None else f" ({dataset.classes[label] if dataset.classes else label})"
        row.append((cloud.name + kind, cloud.points.numpy()))
    title = f"{dataset.name}, as a model receives it"
    save_figure(clouds_figure(title, "Objects should stand upright. If not, set --up.", [row]), out)
    output.show("\n".join(f"{name:<20}{value}" for name, value in facts.items()))


def fetch(name: Annotated[str, Argument(help="The dataset: modelnet40.")]) -> None:
    """Download a dataset ahead of time, and print its folder."""
    from warpcert.data import download

    output.show(download.fetch(name))
