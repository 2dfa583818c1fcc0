"""From a name, a checkpoint or a factory to a network with its card."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from warpcert.checkpoints.files import Checkpoint, Header, Location, is_onnx, read_checkpoint, under_prefix, unprefixed
from warpcert.checkpoints.layouts import translate
from warpcert.checkpoints.onnx_files import load_onnx
from warpcert.checkpoints.programs import load_program, program_kind
from warpcert.data.axes import checked_axis
from warpcert.data.classes import MODELNET10, MODELNET40, SCANOBJECTNN
from warpcert.data.cloud import DEFAULT_POINTS
from warpcert.data.frame import MAX_POINTS
from warpcert.data.limits import check_file
from warpcert.errors import WarpcertError, blame, first_line, look_up, require_between, whole_number
from warpcert.features import NORMALS, GivenFeatures, checked_features, described, width_of
from warpcert.models import ARCHITECTURES, Card, Network, as_network
from warpcert.models.foreign import ForeignNetwork
from warpcert.naming import import_object, importing_from_here, names_code

BUNDLED = {path.stem: path for path in sorted(Path(__file__).with_name("bundled").glob("*.safetensors"))}
_USUAL_CLASSES = {len(names): names for names in (MODELNET40, MODELNET10, SCANOBJECTNN)}


def load_model(
    source: Location | nn.Module,
    weights: Location | None = None,
    *,
    points: int | None = None,
    up: str | None = None,
    classes: Sequence[str] | None = None,
    k: int | None = None,
    pooling: str | None = None,
    trust: bool = False,
    features: GivenFeatures = None,
) -> Network:
    """Load a model, in eval mode. The keywords override what its file says, or cannot say.

    Args:
        source: A bundled model's name, a checkpoint, an ONNX, TorchScript or `.pt2` file, or
            `package.module:factory` for a network of your own. Or a module, to give it a card.
        weights: The checkpoint that fills a factory's network.
        points: How many points it takes.
        up: The up axis that it was trained with: x, y, z, -x, -y or -z.
        classes: The names of its classes, in order.
        k: Neighbours, for a DGCNN or CurveNet that was not trained with 20.
        pooling: `max` or `mean`, for a PointNet checkpoint that does not say.
        trust: Load a TorchScript or `.pt2` file, though it can run any code.
        features: What it takes for each point after x, y and z, in order: any of normals, colours and intensity.
    """
    overrides = {name: value for name, value in {"k": k, "pooling": pooling}.items() if value is not None}
    if isinstance(source, nn.Module):
        _refuse_overrides(overrides | ({"weights": weights} if weights else {}))
        network, source = copy.copy(as_network(source)), "the model"
    elif names_code(str(source)) and not Path(source).exists():
        network = _from_factory(str(source), weights, overrides)
    elif weights is not None:
        raise WarpcertError(
            "weights go with a model named as package.module:factory; a checkpoint is a model by itself"
        )
    else:
        path = Path(source)
        if not path.is_file() and path.name == str(source) and not path.suffix:
            path = look_up("model", path.name, BUNDLED)
        with blame(path):
            network = _from_file(path, overrides, trust)
    card = network.card
    points = card.points if points is None else points
    if isinstance(network, ForeignNetwork) and network.fixed_points not in (None, points):
        raise WarpcertError(f"{source} takes exactly {network.fixed_points} points, not {points}")
    network.card = replace(
        card,
        points=None if points is None else whole_number("points", points, 1, MAX_POINTS),
        up=checked_axis(up or card.up),
        classes=tuple(classes) if classes else card.classes,
        features=card.features if features is None else checked_features(features),
    )
    if network.channels not in (None, width_of(network.card.features)):
        raise WarpcertError(
            f"{source}: it takes {network.channels} values for each point, not {described(network.card.features)}; "
            "with --features, name what follows x, y and z: normals, colours or intensity"
        )
    return network.eval()


def _refuse_overrides(overrides: dict[str, Any]) -> None:
    if overrides:
        raise WarpcertError(f"{', '.join(overrides)} cannot be set on a network of your own")


def _from_file(path: Path, overrides: dict[str, Any], trust: bool) -> Network:
    check_file(path)
    if not is_onnx(path) and not program_kind(path):
        return _from_checkpoint(read_checkpoint(path), overrides)
    _refuse_overrides(overrides)
    return load_onnx(path) if is_onnx(path) else load_program(path, trust)


def _from_factory(reference: str, weights: Location | None, overrides: dict[str, Any]) -> Network:
    _refuse_overrides(overrides)
    factory = import_object(reference)
    try:
        with importing_from_here():
            model = factory if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise WarpcertError(f"{reference}() failed: {first_line(error)}") from error
    network = as_network(model)
    if weights is not None:
        with blame(weights):
            state, header, points = read_checkpoint(Path(weights))
            names = [unprefixed(name) for name in network.owner.state_dict() if "num_batches_tracked" not in name]
            _fill(network.owner, under_prefix(state, [names]))
        network.card = header.card if header else replace(network.card, points=points or network.card.points)
    return network


def _from_checkpoint(checkpoint: Checkpoint, overrides: dict[str, Any]) -> Network:
    state, header = (checkpoint.state, checkpoint.header) if checkpoint.header else _translated(checkpoint)
    if header.architecture == ForeignNetwork.architecture:
        raise WarpcertError(
            "it holds weights for a network of your own; use --model package.module:factory --weights FILE"
        )
    kind = look_up("architecture", header.architecture, ARCHITECTURES)
    if unknown := overrides.keys() - header.settings.keys():
        raise WarpcertError(f"{kind.architecture} has no setting {', '.join(unknown)}")
    settings = header.settings | overrides
    require_between("k", settings.get("k", 1), 1, 1024)
    look_up("pooling", settings.get("pooling", "max"), {"max": None, "mean": None})
    with torch.device("meta"):  # Nothing is allocated until the shapes are known to match the file's.
        network = kind(**settings)
    _fill(network, state, assign=True)
    network.card = header.card
    return network


def _translated(checkpoint: Checkpoint) -> tuple[dict[str, Tensor], Header]:
    """Another project's file, with that project's defaults for what it does not say."""
    layout, (kind, settings), state = translate(checkpoint.state)
    names = _USUAL_CLASSES.get(settings["classes"])
    up, normalization = ("y", layout.for_scans) if names == SCANOBJECTNN else (layout.up, layout.normalization)
    features = (NORMALS,) if settings["channels"] == 6 else ()
    card = Card(checkpoint.points or DEFAULT_POINTS, up, normalization, names, layout=layout.name, features=features)
    return state, Header(kind.architecture, settings, card)


def _fill(module: nn.Module, state: dict[str, Tensor], assign: bool = False) -> None:
    state, filled = dict(state), {}
    for name, own in module.state_dict().items():
        tensor = state.pop(name, state.pop(unprefixed(name), None))
        if tensor is None and name.endswith("num_batches_tracked"):
            tensor = torch.tensor(0)
        if tensor is None or tensor.shape != own.shape:
            found = "is missing" if tensor is None else f"has shape {tuple(tensor.shape)}, not {tuple(own.shape)}"
            raise WarpcertError(f"the checkpoint does not fit the network: {name} {found}")
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise WarpcertError(f"the tensor {name} has NaN or infinite values")
        filled[name] = tensor.to(own.dtype).contiguous()
    if state:
        raise WarpcertError(f"the checkpoint does not fit the network, which has no {next(iter(state))}")
    module.load_state_dict(filled, assign=assign)
