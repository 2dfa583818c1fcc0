"""The file formats: warpcert's own safetensors with a card, and PyTorch's pickles, read without running them."""

import json
import os
import pickle
import re
import warnings
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from warpcert.data.limits import check_file
from warpcert.errors import WarpcertError
from warpcert.models import Card, as_network
from warpcert.models.network import TrainingNoise
from warpcert.storage import Output, write_atomically

FORMAT_VERSION = 1
TRAINED_MODEL = Output(
    "a model that warpcert trained", rb'(?s)\A.{8}\{"__metadata__":\{"warpcert":.*?\\"training\\": \{'
)
_WRAPPERS = ("model_param", "model_state_dict", "state_dict", "model")
_POINT_COUNTS = ("num_points", "num_point")
_PATHS = [f"{module}.{system}Path" for module in ("pathlib", "pathlib._local") for system in ("Posix", "Windows")]

Location = str | os.PathLike[str]


class Header(NamedTuple):
    architecture: str
    settings: dict[str, Any]
    card: Card


class Checkpoint(NamedTuple):
    state: dict[str, Tensor]
    #: Only warpcert's own files have one.
    header: Header | None = None
    #: The number of points that a training script stored beside its weights.
    points: int | None = None


def save_model(model: nn.Module, path: Location, half: bool = False) -> None:
    """Write a model's weights and its card, as safetensors.

    Args:
        model: One of warpcert's networks, or any module.
        path: The file to write or replace.
        half: Round the weight matrices to float16, for half the size.
    """
    network, tensors = as_network(model), {}
    for name, tensor in network.owner.state_dict().items():
        dtype = torch.float16 if half and tensor.ndim > 1 else tensor.dtype
        tensors[name] = tensor.detach().to("cpu", dtype, copy=True).contiguous()
    header = {
        "format_version": FORMAT_VERSION,
        "architecture": network.architecture,
        "settings": network.settings,
        "card": asdict(network.card),
    }
    with write_atomically(Path(path)) as file:
        file.write(safetensors.torch.save(tensors, {"warpcert": json.dumps(header)}))


def read_checkpoint(path: Path) -> Checkpoint:
    check_file(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    checkpoint = _read_safetensors(path) if is_safetensors else _read_pickled(path)
    return checkpoint._replace(state={unprefixed(name): tensor for name, tensor in checkpoint.state.items()})


def unprefixed(name: str) -> str:
    return re.sub(r"^(module\.|_orig_mod\.)+", "", name)


def _read_safetensors(path: Path) -> Checkpoint:
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads((file.metadata() or {}).get("warpcert", "null"))
        state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if not header:
        return Checkpoint(state)
    if header["format_version"] > FORMAT_VERSION:
        raise WarpcertError(f"it has format version {header['format_version']}; upgrade warpcert to read it")
    return Checkpoint(state, Header(header["architecture"], header["settings"], _card(header["card"])))


def _card(fields: dict[str, Any]) -> Card:
    card, noise = Card(**fields), fields["noise"]
    noise = noise and TrainingNoise(**noise | {"sigma": tuple(noise["sigma"])})
    return replace(card, classes=card.classes and tuple(card.classes), noise=noise)


def _read_pickled(path: Path) -> Checkpoint:
    content, points = _unpickled(path), None
    while isinstance(content, Mapping):
        points = points or _stored_points(content)
        wrapper = next((key for key in _WRAPPERS if isinstance(content.get(key), Mapping)), None)
        if wrapper is None:
            break
        content = content[wrapper]
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        raise WarpcertError(f"it holds no state dict, by itself or under {', '.join(_WRAPPERS)}")
    return Checkpoint({str(name): value for name, value in content.items() if isinstance(value, Tensor)}, None, points)


def _unpickled(path: Path) -> Any:
    # Training scripts save their arguments, and their accuracy as a scalar of NumPy 1 or NumPy 2. None runs code.
    scalar = np.float64().__reduce__()[0]
    allowed: list[Any] = [Namespace, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefd"}]
    allowed += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    allowed += [(_as_text, name) for name in _PATHS]
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise WarpcertError(
                f"it holds a pickled {found[1]}, which could run code; save model.state_dict()"
            ) from error
        raise WarpcertError("it is not a PyTorch or safetensors checkpoint") from error


def _as_text(*parts: object) -> str:
    """Stands in for a path among a script's arguments."""
    return "/".join(map(str, parts))


def _stored_points(content: Mapping[Any, Any]) -> int | None:
    """At the top, or among the saved arguments."""
    nested = [vars(value) if isinstance(value, Namespace) else value for value in content.values()]
    for place in [content, *(value for value in nested if isinstance(value, Mapping))]:
        for name in _POINT_COUNTS:
            if isinstance(place.get(name), int | np.integer):
                return int(place[name])
    return None
