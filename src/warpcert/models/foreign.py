"""Any PyTorch classifier, behind the interface of our own networks."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from warpcert.errors import WarpcertError, first_line
from warpcert.features import is_a_width
from warpcert.models.calling import Call, calls_to_try, exported_shape
from warpcert.models.network import Card, Network
from warpcert.models.products import FasterProducts


class ForeignNetwork(Network):
    """Finds out how the module wants its clouds, and takes the logits that it returns."""

    architecture = "foreign"

    def __init__(self, module: nn.Module, shape: Sequence[int | None] | None = None, digest: str | None = None) -> None:
        """A program may fix the `shape` of its input. One from a file is known by that file's `digest`."""
        super().__init__()
        self.module, self.digest = module, digest
        self.training = getattr(module, "training", False)  # A frozen script has no mode.
        self.fixed_batch, *sizes = shape or exported_shape(module) or (None, None, None)
        self.channels_first = sizes[1] != 3 and (sizes[0] == 3 or not is_a_width(sizes[1]))
        self.fixed_points, self._channels = sizes[::-1] if self.channels_first else sizes
        self.card = Card(points=self.fixed_points)
        self._call: Call | None = None
        self._squeezes = False
        self._with_faster_products = FasterProducts()

    @property
    def owner(self) -> nn.Module:
        return self.module

    @property
    def channels(self) -> int | None:
        return self._channels

    @property
    def smallest_batch(self) -> int:
        return self.fixed_batch or (2 if self._squeezes else 1)

    def train(self, mode: bool = True) -> Self:
        try:
            return super().train(mode)
        except NotImplementedError:  # An exported module refuses: its graph keeps the mode that it was exported in.
            for module in self.modules():
                module.training = mode
            return self

    def structure(self) -> object:
        """The layers, and the source of the user's own module classes and graphs where it can be read."""
        if self.digest:
            return self.digest
        sources = set()
        for kind in {type(module) for module in self.module.modules()}:
            if not kind.__module__.startswith("torch."):
                with suppress(OSError, TypeError):
                    sources.add(inspect.getsource(kind))
        for module in self.module.modules():
            if isinstance(module, torch.jit.ScriptModule | fx.GraphModule):
                sources.add(re.sub(r"___torch_mangle_\d+\.", "", getattr(module, "code", "")))
        return [re.sub(r"0x[0-9a-f]+", "", repr(self.module)), sorted(sources)]

    def in_plain_sight(self, points: Tensor) -> Tensor:
        """One batch through PyTorch's own operations, for the graph reader to watch."""
        return self._in_its_layout(points)

    def classify(self, points: Tensor) -> Tensor:
        return self._with_faster_products(self._in_its_batches, points)

    def _in_its_batches(self, points: Tensor) -> Tensor:
        if self.fixed_batch:
            spare = points[-1:].expand(-len(points) % self.fixed_batch, -1, -1)
            batches = torch.cat([points, spare]).split(self.fixed_batch)
            return torch.cat([self._in_its_layout(batch) for batch in batches])[: len(points)]
        if len(points) > 1:
            return self._several(points)
        if not self._squeezes:
            try:
                return self._in_its_layout(points)
            except WarpcertError:  # Many networks squeeze a batch of one away.
                self._squeezes = True
        return self._in_its_layout(points.repeat(2, 1, 1))[:1]

    def _several(self, points: Tensor) -> Tensor:
        try:
            return self._in_its_layout(points)
        except WarpcertError:
            if not isinstance(self.module, torch.jit.ScriptModule):
                raise
        self.fixed_batch = 1  # Tracing often bakes in the single cloud that it was shown.
        return self._in_its_batches(points)

    def _in_its_layout(self, points: Tensor) -> Tensor:
        failures = []
        for words, call in ({"": self._call} if self._call else calls_to_try(self.module, self.card.features)).items():
            try:
                logits = self._logits(points, call)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                failures.append(f"{words} ({first_line(error)})".strip())
            else:
                self._call = call
                return logits
        hint = (
            "" if self._call or self.card.features else "; if it takes normals, colours or intensity, give --features"
        )
        raise WarpcertError(f"the model fails on clouds of shape {tuple(points.shape)} {' and '.join(failures)}{hint}")

    def _logits(self, points: Tensor, call: Call) -> Tensor:
        output: Any = call(self.module, points)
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
    if type(model).__name__ == "ExportedProgram":
        model = model.module()  # type: ignore[attr-defined]
    if not isinstance(model, nn.Module):
        raise WarpcertError(f"a model is a torch.nn.Module, not {type(model).__name__}; load_model reads checkpoints")
    return model if isinstance(model, Network) else ForeignNetwork(model)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each submodule is in the mode that it had."""
    modes = [(module, getattr(module, "training", False)) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training
