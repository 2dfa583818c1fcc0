"""Reading and writing weights. No file is ever executed."""

import hashlib
import json
import os
import pickle
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from warpcert.data.axes import checked_axis
from warpcert.data.classes import MODELNET10, MODELNET40, SCANOBJECTNN
from warpcert.data.cloud import DEFAULT_POINTS, MAX_POINTS
from warpcert.data.files import blame, check_file
from warpcert.errors import WarpcertError, first_line, look_up, require_between
from warpcert.models.curvenet import CurveNet
from warpcert.models.dgcnn import DGCNN
from warpcert.models.foreign import ForeignNetwork, as_network
from warpcert.models.layouts import translate
from warpcert.models.network import Card, Network, TrainingNoise
from warpcert.models.pointnet import AlignedPointNet, PointNet, TNetPointNet
from warpcert.models.pointnet2 import PointNet2
from warpcert.naming import import_object, names_code
from warpcert.storage import write_atomically

FORMAT_VERSION = 1
ARCHITECTURES: dict[str, type[Network]] = {
    network.architecture: network for network in (PointNet, TNetPointNet, AlignedPointNet, PointNet2, DGCNN, CurveNet)
}
BUNDLED = {path.stem: path for path in sorted(Path(__file__).with_name("bundled").glob("*.safetensors"))}
_WRAPPERS = ("model_param", "model_state_dict", "state_dict", "model")
_USUAL_CLASSES = {len(names): names for names in (MODELNET40, MODELNET10, SCANOBJECTNN)}

Location = str | os.PathLike[str]


def load_model(
    source: Location,
    weights: Location | None = None,
    *,
    points: int | None = None,
    up: str | None = None,
    classes: Sequence[str] | None = None,
    k: int | None = None,
    pooling: str | None = None,
) -> Network:
    """Load a checkpoint, a bundled model, or `package.module:factory` with its `weights`, in eval mode.

    The keywords override what the file says or cannot say. `up` is the axis that the network was trained with.
    """
    overrides = {name: value for name, value in {"k": k, "pooling": pooling}.items() if value is not None}
    if names_code(str(source)) and not Path(source).exists():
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
            network = _from_file(path, overrides)
    if points is not None:
        require_between("points", points, 1, MAX_POINTS)
    card = network.card
    network.card = replace(
        card,
        points=points or card.points,
        up=checked_axis(up or card.up),
        classes=tuple(classes) if classes else card.classes,
    )
    return network.eval()


def save_model(model: nn.Module, path: Location, half: bool = False) -> None:
    """Write safetensors with the model's card. `half` rounds the weight matrices to float16, for half the size."""
    network = as_network(model)
    owner = network.module if isinstance(network, ForeignNetwork) else network
    tensors = {
        name: tensor.detach()
        .to("cpu", torch.float16 if half and tensor.ndim > 1 else tensor.dtype, copy=True)
        .contiguous()
        for name, tensor in owner.state_dict().items()
    }
    header = {"format_version": FORMAT_VERSION, "architecture": network.architecture, "settings": network.settings}
    with write_atomically(Path(path)) as file:
        file.write(safetensors.torch.save(tensors, {"warpcert": json.dumps({**header, "card": asdict(network.card)})}))


def model_hash(network: Network) -> str:
    """Identifies the function: its structure, its up axis and every tensor."""
    digest = hashlib.sha256(
        json.dumps([network.architecture, network.structure(), network.card.up], sort_keys=True).encode()
    )
    for name, tensor in sorted(network.state_dict().items()):
        if isinstance(tensor, Tensor) and not name.endswith("num_batches_tracked"):
            digest.update(name.encode() + tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _from_factory(reference: str, weights: Location | None, overrides: dict[str, Any]) -> Network:
    if overrides:
        raise WarpcertError(f"{', '.join(overrides)} cannot be set on a network of your own")
    factory = import_object(reference)
    try:
        model = factory if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise WarpcertError(f"{reference}() failed: {first_line(error)}") from error
    network = as_network(model)
    if weights is not None:
        with blame(weights):
            state, header = _read(Path(weights))
            _fill(network.module if isinstance(network, ForeignNetwork) else network, state)
            network.card = _card(header) if header else network.card
    return network


def _from_file(path: Path, overrides: dict[str, Any]) -> Network:
    state, header = _read(path)
    if header:
        if header["architecture"] == ForeignNetwork.architecture:
            raise WarpcertError(
                "it holds weights for a network of your own; use --model package.module:factory --weights FILE"
            )
        kind, settings = look_up("architecture", header["architecture"], ARCHITECTURES), header["settings"]
        card = _card(header)
    else:
        layout, (kind, settings), state = translate(state)
        names = _USUAL_CLASSES.get(settings["classes"])
        up, normalization = ("y", None) if names == SCANOBJECTNN else (layout.up, layout.normalization)
        card = Card(DEFAULT_POINTS, up, normalization, names, layout=layout.name)
    if unknown := overrides.keys() - settings.keys():
        raise WarpcertError(f"{kind.architecture} has no setting {', '.join(unknown)}")
    settings = settings | overrides
    require_between("k", settings.get("k", 1), 1, 1024)
    look_up("pooling", settings.get("pooling", "max"), {"max": None, "mean": None})
    with torch.device("meta"):  # Nothing is allocated until the shapes are known to match the file's.
        network = kind(**settings)
    _fill(network, state, assign=True)
    network.card = card
    return network


def _card(header: dict[str, Any]) -> Card:
    card = Card(**header["card"])
    noise = header["card"]["noise"]
    noise = noise and TrainingNoise(noise["deformation"], noise["smoothing"], tuple(noise["sigma"]))
    return replace(card, classes=card.classes and tuple(card.classes), noise=noise)


def _fill(module: nn.Module, state: dict[str, Tensor], assign: bool = False) -> None:
    state, filled = dict(state), {}
    for name, own in module.state_dict().items():
        tensor = state.pop(name, state.pop(_unprefixed(name), None))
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


def _unprefixed(name: str) -> str:
    return re.sub(r"^(module\.|_orig_mod\.)+", "", name)


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    check_file(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if not is_safetensors:
        return {_unprefixed(name): tensor for name, tensor in _read_pickled(path).items()}, None
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads((file.metadata() or {}).get("warpcert", "null"))
        state = {_unprefixed(name): file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if header and header["format_version"] > FORMAT_VERSION:
        raise WarpcertError(f"it has format version {header['format_version']}; upgrade warpcert to read it")
    return state, header


def _read_pickled(path: Path) -> Mapping[str, Tensor]:
    # Training scripts save their accuracy as a NumPy scalar, under NumPy 1's module name or NumPy 2's.
    scalar = np.float64().__reduce__()[0]
    allowed: list[Any] = [np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefd"}]
    allowed += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise WarpcertError(
                f"it holds a pickled {found[1]}, which could run code; save model.state_dict()"
            ) from error
        raise WarpcertError("it is not a PyTorch or safetensors checkpoint") from error
    while isinstance(content, Mapping) and (
        key := next((key for key in _WRAPPERS if isinstance(content.get(key), Mapping)), None)
    ):
        content = content[key]
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        raise WarpcertError(f"it holds no state dict, by itself or under {', '.join(_WRAPPERS)}")
    return {str(name): value for name, value in content.items() if isinstance(value, Tensor)}
