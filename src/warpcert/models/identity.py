"""A hash of a network's function: its weights, and for code of the user's, that code and the values that it reads."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import site
import sysconfig
import types
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from warpcert.models.architectures import alterations, attributes
from warpcert.models.foreign import ForeignNetwork
from warpcert.models.network import Network

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, PurePath, torch.dtype, np.generic)
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)


def model_hash(network: Network, traits: Mapping[str, str] | None = None) -> str:
    """Of the structure, the input, every tensor and the traits, which are `traits_of(network)` unless given."""
    header = [network.architecture, network.structure(), network.card.up, *network.card.features]
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(network.state_dict().items()):
        if isinstance(tensor, Tensor) and not name.endswith("num_batches_tracked"):
            digest.update(name.encode() + _bytes_of(tensor))
    for trait in sorted((traits_of(network) if traits is None else traits).items()):
        digest.update(json.dumps(trait).encode())
    return digest.hexdigest()


def traits_of(network: Network) -> dict[str, str]:
    """As text: each attribute, hook, global and function that the network may use and its structure does not show."""
    if isinstance(network, ForeignNetwork):
        return {} if network.digest else _Reader().traits(network.module)
    changes = alterations(network)
    return _Reader().traits(network) | {"alterations": repr(changes)} if changes else {}


def _bytes_of(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def _is_users(thing: Any) -> bool:
    """Defined outside the installed libraries, whose code is not followed."""
    if isinstance(thing, types.FunctionType):
        file = thing.__code__.co_filename
    else:
        module = inspect.getmodule(thing)
        file = getattr(module, "__file__", None) or ("" if module and module.__name__ == "__main__" else "<frozen")
    return not file.startswith((*_LIBRARIES, "<frozen"))


def _names_in(code: types.CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*nested)


class _Reader:
    """Walks from a module to all that it can read. Each value is an entry of its own, so that one can be left out."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        self.followed: set[int] = set()
        self.open: list[int] = []

    def traits(self, root: nn.Module) -> dict[str, str]:
        self.followed |= {id(module) for module in root.modules()}
        for path, module in root.named_modules():
            own = attributes(module)
            if type(module).__module__.startswith("torch."):  # The structure shows the rest of these.
                own = {name: value for name, value in own.items() if name in ("hooks", "forward")}
            for name, value in own.items():
                self.found[f"{path}.{name}"] = self.text(value)
            self.follow_class(type(module), with_source=False)
        return self.found

    def text(self, value: Any) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, Tensor):
            return hashlib.sha256(_bytes_of(value)).hexdigest()
        if isinstance(value, np.ndarray) and value.dtype != object:
            return hashlib.sha256(value.tobytes()).hexdigest()
        if id(value) in self.open:
            return "..."
        self.open.append(id(value))
        text = self.compound_text(value)
        self.open.pop()
        return text

    def compound_text(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return self.text(sorted([self.text(key), self.text(item)] for key, item in value.items()))
        if isinstance(value, set | frozenset):
            return self.text(sorted(map(self.text, value)))
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.text, value))}]"
        if isinstance(value, functools.partial):
            return self.text([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.text([value.__func__, value.__self__])
        if isinstance(value, nn.Module):
            return "module" if id(value) in self.followed else self.text([repr(value), value.state_dict()])
        if isinstance(value, type):
            self.follow_class(value, with_source=True)
        elif isinstance(inspect.unwrap(value), types.FunctionType):
            return self.function_text(inspect.unwrap(value))
        elif isinstance(value, Namespace | types.SimpleNamespace) or _is_record(value):
            self.follow_class(type(value), with_source=True)
            return self.text(getattr(value, "__dict__", {}))
        return getattr(value, "__name__", type(value).__name__)

    def function_text(self, function: types.FunctionType) -> str:
        if not _is_users(function):
            return function.__qualname__
        self.follow_function(function)
        return self.text([_source(function), function.__defaults__, function.__kwdefaults__])

    def follow_class(self, kind: type, with_source: bool) -> None:
        for base in filter(_is_users, kind.__mro__):
            if id(base) in self.followed:
                continue
            self.followed.add(id(base))
            # The structure has the source of a module's own class, where Python can find it.
            shown = base is kind and not with_source and _source(base)
            for name, member in vars(base).items():
                member = getattr(member, "__func__", getattr(member, "fget", member))
                if name.startswith("__") and name != "__call__":
                    continue
                if shown and isinstance(member, types.FunctionType):
                    self.follow_function(member)
                else:
                    self.found[f"{base.__qualname__}:{name}"] = self.text(member)

    def follow_function(self, function: types.FunctionType) -> None:
        if id(function) in self.followed:
            return
        self.followed.add(id(function))
        for name, value in _values_read_by(function):
            is_code = isinstance(value, type | types.ModuleType) or inspect.isroutine(value)
            if name != "__class__" and (not is_code or _is_users(inspect.unwrap(value))):
                entry = f"{function.__qualname__}:{name}"
                while entry in self.found:  # Closures of one function each have their own values.
                    entry += "'"
                self.found[entry] = ""
                self.found[entry] = self.text(value)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) or _is_users(type(value))


def _values_read_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Its closure, the globals that it names, and what it names in the user's own Python modules."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # An empty cell.
            yield name, cell.cell_contents
    names, spaces, seen = sorted(_names_in(function.__code__)), [function.__globals__], set()
    for space in spaces:
        for name in filter(space.__contains__, names):
            value = space[name]
            if not isinstance(value, types.ModuleType):
                yield name, value
            elif _is_users(value) and value not in seen:
                seen.add(value)
                spaces.append(vars(value))


def _source(code: Any) -> str:
    """A function typed at a prompt has no source, so its instructions stand in."""
    with suppress(OSError, TypeError):
        return inspect.getsource(code)
    if not isinstance(code, types.FunctionType):
        return ""
    constants = [constant for constant in code.__code__.co_consts if not isinstance(constant, types.CodeType)]
    return repr([code.__code__.co_code, constants, code.__code__.co_names])
