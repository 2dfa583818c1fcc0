import logging
import platform
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from warpcert.cli import options
from warpcert.cli.groups import Gathered
from warpcert.errors import WarpcertError, look_up
from warpcert.features import checked_features
from warpcert.naming import names_code

if TYPE_CHECKING:
    from warpcert.specs import DataSpec, ModelSpec

log = logging.getLogger(__name__)
#: From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
in_noise = partial(Option, rich_help_panel="Noise")
in_recipe = partial(Option, rich_help_panel="Recipe")


def train(
    data: Annotated["DataSpec", Gathered(options.data_spec, split="train")],
    model: Annotated["ModelSpec", Gathered(options.model_spec, model=None)],
    out: Annotated[Path, Option(help="Where to save the model. The same command resumes.")],
    architecture: Annotated[
        str | None,
        Option(help="pointnet (default), pointnet2, dgcnn, curvenet, a variant of those, or package.module:factory."),
    ] = None,
    deformation: Annotated[str | None, in_noise(help="Train on the noise that certifies this deformation.")] = None,
    sigma: Annotated[
        str | None, in_noise(help="The noise level; for a composition, one for each part: 0.6+0.2.")
    ] = None,
    protocol: Annotated[str, in_noise(help="default, or paper for 3DeformRS's noise.")] = "default",
    whole_scan: Annotated[
        bool, in_noise("--whole-scan", help="Train on draws from raw scans, as certify --whole-scan makes them.")
    ] = False,
    units: Annotated[str | None, in_noise(help="The whole scans' unit: m, cm, mm, um, km, in or ft.")] = None,
    consistency: Annotated[float, in_noise(help="Weight of the consistency loss, such as 2.")] = 0.0,
    epochs: Annotated[int, in_recipe(help="Passes over the objects.")] = 30,
    batch_size: Annotated[int, in_recipe(help="Objects in a step.")] = 128,
    learning_rate: Annotated[float | None, in_recipe(help="Default: 0.008, or 0.002 from trained weights.")] = None,
    stretch: Annotated[float, in_recipe(help="Augment by scaling each axis by up to this much.")] = 0.08,
    turn: Annotated[bool, in_recipe(help="Augment by turning each object to a random heading.")] = True,
    mirror: Annotated[bool, in_recipe(help="Augment by mirroring x and y at random.")] = True,
    validation: Annotated[float, in_recipe(help="The share of the objects that is held out.")] = 0.05,
    mixed_precision: Annotated[bool, in_recipe(help="Use bfloat16 where the hardware has it.")] = True,
    device: options.Device = None,
) -> None:
    """Train a classifier, plain or on a smoothing's noise.

    It starts afresh from --architecture, or fine-tunes --model. Without --points or a model that says, clouds have
    128 points on a CPU and 1024 on a GPU.
    """
    import torch

    from warpcert import training
    from warpcert.checkpoints.files import TRAINED_MODEL
    from warpcert.models import ARCHITECTURES
    from warpcert.ops.devices import choose_device
    from warpcert.smoothing.choice import smoothing_for

    if architecture and model.source:
        raise WarpcertError("give --architecture to start afresh or --model to fine-tune, not both")
    if (deformation is None) != (sigma is None):
        raise WarpcertError("--deformation and --sigma go together")
    TRAINED_MODEL.check(out, [*data.files, *model.files])
    smoothing = None
    if whole_scan:  # With no deformation, sampling is the only noise: normalising undoes a translation.
        noise = deformation or "translation", sigma or 0.05
        smoothing = smoothing_for(*noise, protocol, whole_scan=True, units=units, normalize=data.normalize)
    elif units:
        raise WarpcertError("--units goes with --whole-scan")
    elif deformation and sigma:
        smoothing = smoothing_for(deformation, sigma, protocol)
    is_trained = model.weights or (model.source and not names_code(model.source))
    recipe = training.Recipe(
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate or (0.002 if is_trained else 0.008),
        consistency=consistency,
        stretch=stretch,
        turn=turn,
        mirror=mirror,
        validation=validation,
        mixed_precision=mixed_precision,
        seed=data.seed,
    )
    start: str | torch.nn.Module = (architecture or "pointnet").lower()
    points, features = model.points, checked_features(model.features)
    if model.source or names_code(architecture or ""):
        torch.manual_seed(data.seed)  # A factory's initial weights must be the same on resuming.
        start = loaded = replace(model, source=model.source or architecture or "").load()
        points, features = loaded.card.points, loaded.card.features
    else:
        look_up("architecture", str(start), ARCHITECTURES)
    points = points or (128 if choose_device(device).type == "cpu" else 1024)
    dataset = data.load(points if whole_scan else max(points, 1024), features, whole_scan=whole_scan)
    log.info(f"Training on {len(dataset):,} objects of {dataset.name}, at {points} points")
    _reuse_freed_memory()
    training.train(start, dataset, smoothing, points=points, recipe=recipe, out=out, device=device)
    log.info(f"Saved {out}")


def _reuse_freed_memory() -> None:
    """glibc hands large blocks back to the system, and faulting them in again takes a third of a step on a CPU.

    The setting holds for the whole process, so the library leaves it alone.
    """
    import ctypes

    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
