from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from warpcert.cli import options as o


def inspect(
    context: Context,
    inputs: o.Inputs,
    out: Annotated[Path, Option(help="The picture to write.")] = Path("inspect.png"),
    points: Annotated[int | None, Option(help="Points to a cloud.")] = None,
    limit: o.Limit = None,
    stratified: o.Stratified = False,
    split: o.Split = "test",
    variant: o.Variant = None,
    up: o.Up = None,
    normalize: o.Normalize = True,
    seed: o.Seed = 0,
) -> None:
    """Say how an input was understood, and draw a few of its objects."""
    from warpcert.cli import common
    from warpcert.report.figures import clouds_figure, save_figure

    data = common.data_from(context.params)
    frames, shown = [cloud.frame for cloud in data.clouds], data.subset(range(0, len(data), -(-len(data) // 6)))
    sizes = sorted({frame.source_points for frame in frames})
    facts = {
        "layout": data.layout,
        "objects": f"{len(data):,}"
        + (", unlabelled" if not data.labelled else f", of {len(set(data.labels))} classes"),
        "classes": ", ".join(data.classes or ["no names"]),
        "points in a source": " to ".join(f"{size:,}" for size in sorted({sizes[0], sizes[-1]})),
        "rows not finite": f"{sum(frame.dropped for frame in frames):,}",
        "points taken": f"{data.size:,}" + " (sampled from the faces)" * (frames[0].weights is not None),
        "up axis": f"{frames[0].up} (change it with --up)",
        "normalisation": data.normalization,
        "first object": "centre {:.10g}, {:.10g}, {:.10g}; scale {:.6g}".format(*frames[0].centre, frames[0].scale),
    }
    names = ["" if label is None else f" ({data.classes[label] if data.classes else label})" for label in shown.labels]
    row = [(cloud.name + name, cloud.points.numpy()) for cloud, name in zip(shown.clouds, names)]
    save_figure(
        clouds_figure(f"{data.name}, as a model receives it", "Objects should stand upright. If not, set --up.", [row]),
        out,
    )
    common.show("\n".join(f"{name:<20}{value}" for name, value in {**facts, "picture": out}.items()))


def fetch(name: Annotated[str, Argument(help="The dataset: modelnet40.")]) -> None:
    """Download a dataset ahead of time, and print its folder."""
    from warpcert.data import download

    print(download.fetch(name))
