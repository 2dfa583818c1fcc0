from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from warpcert.cli import options as o
from warpcert.errors import WarpcertError


def train(
    dataset: Annotated[str, Argument(help="A labelled dataset's file or folder, or modelnet40.")],
    out: Annotated[Path, Option(help="Where to save the model. The same command resumes.")],
    architecture: Annotated[
        str | None,
        Option(help="pointnet (default), pointnet2, dgcnn, curvenet, a variant of those, or package.module:factory."),
    ] = None,
    model: Annotated[
        str | None, Option(help="Fine-tune this checkpoint, bundled model or package.module:factory.")
    ] = None,
    weights: o.Weights = None,
    model_up: o.ModelUp = None,
    classes: o.Classes = None,
    deformation: Annotated[str | None, Option(help="Train on the noise that certifies this deformation.")] = None,
    sigma: Annotated[str | None, Option(help="The noise level; for a composition, one for each part: 0.6+0.2.")] = None,
    protocol: o.Protocol = "default",
    consistency: Annotated[float, Option(help="Weight of the consistency loss, such as 2.")] = 0.0,
    points: Annotated[
        int | None, Option(help="Points to a cloud. Default: the model's, else 1024 on a GPU and 128 on a CPU.")
    ] = None,
    epochs: int = 30,
    batch_size: int = 128,
    learning_rate: Annotated[float | None, Option(help="Default: 0.008, or 0.002 from trained weights.")] = None,
    stretch: Annotated[float, Option(help="Augment by scaling each axis by up to this much.")] = 0.08,
    mirror: Annotated[bool, Option("--mirror", help="Augment by mirroring x and y at random.")] = False,
    validation: Annotated[float, Option(help="The share of the objects that is held out.")] = 0.05,
    mixed_precision: bool = True,
    split: o.Split = "train",
    variant: o.Variant = None,
    limit: o.Limit = None,
    stratified: o.Stratified = False,
    up: o.Up = None,
    normalize: o.Normalize = True,
    seed: o.Seed = 0,
    device: o.Device = None,
) -> None:
    """Train a classifier, plain or on a smoothing's noise."""
    import torch

    import warpcert as wc
    from warpcert.data.classes import class_names
    from warpcert.errors import look_up
    from warpcert.models import ARCHITECTURES
    from warpcert.naming import names_code
    from warpcert.ops.devices import choose_device
    from warpcert.progress import say

    if architecture and model:
        raise WarpcertError("give --architecture to start afresh or --model to fine-tune, not both")
    if (deformation is None) != (sigma is None):
        raise WarpcertError("--deformation and --sigma go together")
    if out.is_dir():
        raise WarpcertError(f"{out} is a folder; --out names the model's file")
    smoothing = wc.smoothing_for(deformation, sigma, protocol) if deformation and sigma else None
    rate = learning_rate or (0.002 if weights or (model and not names_code(model)) else 0.008)
    recipe = wc.Recipe(epochs, batch_size, rate, consistency, stretch, mirror, validation, mixed_precision, seed)
    start: str | torch.nn.Module = (architecture or "pointnet").lower()
    if model or names_code(architecture or ""):
        torch.manual_seed(seed)  # A factory's initial weights must be the same on resuming.
        start = loaded = wc.load_model(model or architecture or "", weights, up=model_up, classes=class_names(classes))
        points = points or loaded.card.points
    else:
        look_up("architecture", str(start), ARCHITECTURES)
    points = points or (128 if choose_device(device).type == "cpu" else 1024)
    data = wc.load_dataset(
        dataset,
        split,
        max(points, 1024),
        limit=limit,
        stratified=stratified,
        up=up,
        normalize=normalize,
        variant=variant,
        seed=seed,
    )
    say(f"Training on {len(data):,} objects of {data.name}, at {points} points")
    wc.train(start, data, smoothing, points=points, recipe=recipe, out=out, device=device)
    say(f"Saved {out}")
