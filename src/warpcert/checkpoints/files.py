"""The file formats: warpcert's own safetensors with a card, and PyTorch's pickles, read without running them."""

import json
import logging
import os
import pickle
import re
import warnings
from argparse import Namespace
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from warpcert.checkpoints.programs import program_kind
from warpcert.data.limits import check_file
from warpcert.errors import WarpcertError
from warpcert.features import checked_features
from warpcert.models import Card, as_network
from warpcert.models.foreign import ForeignNetwork
from warpcert.models.network import TrainingNoise
from warpcert.storage import Output, write_atomically

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
TRAINED_MODEL = Output(
    "a model that warpcert trained", rb'(?s)\A.{8}\{"__metadata__":\{"warpcert":.*?\\"training\\": \{'
)
_WRAPPERS = ("model_param", "model_state_dict", "state_dict", "model")
_POINT_COUNTS = ("num_points", "num_point")
_PATHS = [f"{module}.{system}Path" for module in ("pathlib", "pathlib._local") for system in ("Posix", "Windows")]
#: The dictionary in which Lightning keeps `hyper_parameters`, under each name that it has had.
_HYPER_PARAMETERS = [
    f"{module}.AttributeDict"
    for module in (
        "lightning.fabric.utilities.data",
        "lightning_fabric.utilities.data",
        "lightning.pytorch.utilities.parsing",
        "pytorch_lightning.utilities.parsing",
    )
]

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
    if isinstance(network, ForeignNetwork) and network.digest:
        raise WarpcertError("a model from an ONNX, TorchScript or .pt2 file has no weights to save; keep that file")
    for name, tensor in network.owner.state_dict().items():
        dtype = torch.float16 if half and tensor.ndim > 1 else tensor.dtype
        tensors[name] = tensor.detach().to("cpu", dtype, copy=True).contiguous()
    header = {
        "format_version": FORMAT_VERSION,
        "architecture": network.architecture,
        "settings": network.settings,
        "card": asdict(network.card, dict_factory=_in_use),
    }
    with write_atomically(Path(path)) as file:
        file.write(safetensors.torch.save(tensors, {"warpcert": json.dumps(header)}))


def _in_use(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """So that a model which needs nothing newer opens in every release that reads its format."""
    return {name: value for name, value in fields if value or name not in ("features", "whole_scan", "units")}


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def is_onnx(path: Path) -> bool:
    """It has no magic number, but starts with the field for its version."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".onnx" or (file.read(1) == b"\x08" and not _is_safetensors(path))


def read_checkpoint(path: Path) -> Checkpoint:
    check_file(path)
    if kind := "an ONNX model" if is_onnx(path) else program_kind(path):
        raise WarpcertError(f"it is {kind}, not weights; give it as --model")
    checkpoint = _read_safetensors(path) if _is_safetensors(path) else _read_pickled(path)
    return checkpoint._replace(state={unprefixed(name): tensor for name, tensor in checkpoint.state.items()})


def unprefixed(name: str) -> str:
    return re.sub(r"^(module\.|_orig_mod\.)+", "", name)


def under_prefix(state: dict[str, Tensor], signs: Collection[Collection[str]]) -> dict[str, Tensor]:
    """The tensors of the one network that has all the names of one of the `signs`, under whatever prefix."""
    prefixes = {
        prefix
        for first, *rest in filter(None, signs)
        for prefix in (name.removesuffix(first) for name in state if f".{name}".endswith(f".{first}"))
        if all(prefix + name in state for name in rest)
    }
    if not prefixes or "" in prefixes:
        return state
    if len(prefixes) > 1:
        raise WarpcertError(f"it holds several networks, under {' and '.join(sorted(prefixes))}; save one by itself")
    [prefix] = prefixes
    if others := [name for name in state if not name.startswith(prefix)]:
        log.warning(f"The network is the one under {prefix!r}. Left out: {shorten(', '.join(others), 120)}.")
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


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
    return replace(
        card, classes=card.classes and tuple(card.classes), noise=noise, features=checked_features(card.features)
    )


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
    allowed += [(dict, name) for name in _HYPER_PARAMETERS]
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
