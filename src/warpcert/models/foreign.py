"""Any PyTorch classifier, behind the interface of our own networks."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from warpcert.errors import WarpcertError, first_line
from warpcert.models.network import Network


class ForeignNetwork(Network):
    """Finds out whether the module wants (batch, points, 3) or (batch, 3, points), and takes the logits it returns."""

    architecture = "foreign"

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self._channels_first: bool | None = None
        self._squeezes = False

    @property
    def owner(self) -> nn.Module:
        return self.module

    def structure(self) -> object:
        """The layers, and the source of the user's own module classes where it can be read."""
        sources = set()
        for kind in {type(module) for module in self.module.modules()}:
            if not kind.__module__.startswith("torch."):
                with suppress(OSError, TypeError):
                    sources.add(inspect.getsource(kind))
        return [re.sub(r"0x[0-9a-f]+", "", repr(self.module)), sorted(sources)]

    def classify(self, points: Tensor) -> Tensor:
        if len(points) > 1:
            return self._in_its_layout(points)
        if not self._squeezes:
            try:
                return self._in_its_layout(points)
            except WarpcertError:  # Many networks squeeze a batch of one away.
                self._squeezes = True
        return self._in_its_layout(points.repeat(2, 1, 1))[:1]

    def _in_its_layout(self, points: Tensor) -> Tensor:
        failures = []
        for channels_first in (False, True) if self._channels_first is None else (self._channels_first,):
            try:
                logits = self._logits(points, channels_first)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                failures.append(f"({first_line(error)})")
            else:
                self._channels_first = channels_first
                return logits
        raise WarpcertError(
            f"the model fails on clouds of shape {tuple(points.shape)} {' and transposed '.join(failures)}"
        )

    def _logits(self, points: Tensor, channels_first: bool) -> Tensor:
        # A copy, since a module may change its input in place.
        output: Any = self.module(points.mT.contiguous() if channels_first else points.clone())
        if isinstance(output, Mapping):
            output = output["logits"]
        logits = output[0] if isinstance(output, tuple | list) else output
        if logits.ndim != 2 or len(logits) != len(points) or logits.shape[1] < 2:
            raise WarpcertError(
                f"it returns shape {tuple(logits.shape)}, not (batch, classes) with two classes or more"
            )
        return logits


def as_network(model: object) -> Network:
    if isinstance(model, nn.DataParallel):
        model = model.module
    if not isinstance(model, nn.Module):
        raise WarpcertError(f"a model is a torch.nn.Module, not {type(model).__name__}; load_model reads checkpoints")
    return model if isinstance(model, Network) else ForeignNetwork(model)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each submodule is in the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training
