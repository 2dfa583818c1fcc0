"""The inference plan: the votes of the plain float32 network, at a fraction of its cost.

A plan is a ladder of ever slower, more exact forms of the network. A cloud moves to the next rung when its top two
logits are closer than that rung can be trusted, which is measured on probe clouds before any vote is cast.
"""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from warpcert.errors import WarpcertError, first_line, look_up, require_between
from warpcert.models.checkpoints import model_hash
from warpcert.models.foreign import ForeignNetwork, as_network, in_eval_mode
from warpcert.ops.devices import choose_device, reduced_dtype, true_float32
from warpcert.ops.fused import fuse
from warpcert.ops.workers import map_batches
from warpcert.progress import say

Forward = Callable[[Tensor], Tensor]
_PRECISIONS = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
#: A rung is trusted with margins this many times the typical error that the probe found.
_SAFETY = 3.0
#: A rung that would pass on margins above this share of the logits' spread saves nothing, or is wrong.
_USELESS = 0.15
#: Compiling takes about this many seconds, so it is tried once a foreign module has run for as long.
_COMPILE_AFTER = 30.0


class Rung(NamedTuple):
    forward: Forward
    #: Margins below this share of the logits' spread go to the next rung.
    tolerance: float


class Classifier:
    """Our own networks are copied, so later changes to the model do not reach it. Others are run in place."""

    def __init__(
        self,
        model: nn.Module,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        precision: str = "auto",
    ) -> None:
        if batch_size is not None:
            require_between("batch_size", batch_size, 1, 2**24)
        self.device, self.batch_size = choose_device(device), batch_size
        network = as_network(model)
        self.card, self.foreign = network.card, isinstance(network, ForeignNetwork)
        tensors = [*network.parameters(), *network.buffers()]
        in_place = all(
            t.device == self.device and (t.dtype == torch.float32 or not t.is_floating_point()) for t in tensors
        )
        self.network = network if self.foreign and in_place else copy.deepcopy(network).to(self.device).float()
        if not self.foreign:
            self.network.eval().requires_grad_(False)
        # How a foreign module takes rounding cannot be known, so it gets 16 bits only on request.
        automatic = None if self.foreign else reduced_dtype(self.device)
        self.dtype = look_up("precision", precision, _PRECISIONS) or automatic or torch.float32
        if self.dtype != torch.float32 and self.device.type == "cpu":
            self.dtype = look_up("CPU precision", self.precision, {"bfloat16": torch.bfloat16})
        self._ladders: dict[int, list[Rung]] = {}
        self._classes: dict[int, int] = {}
        self._eager_seconds = 0.0
        #: Told how many clouds each call classified.
        self.on_votes: Callable[[int], None] = lambda count: None

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def hash(self) -> str:
        return model_hash(self.network)

    def classes(self, points: int) -> int:
        self._ladder(points)
        return self._classes[points]

    def capacity(self, points: int) -> int:
        """How many clouds to hand over at once to keep the device busy."""
        if self.device.type == "cpu":
            return max(self._batch(points), 2**19 * torch.get_num_threads() // points)
        return 4 * self._batch(points)

    def shrink(self, points: int) -> None:
        """Halve the batch, after the device ran out of memory."""
        if self._batch(points) == 1:
            raise WarpcertError(f"{self.device} runs out of memory on a single cloud")
        self.batch_size = self._batch(points) // 2

    def __call__(self, clouds: Tensor) -> Tensor:
        """The class of each cloud in (batch, points, 3)."""
        ladder, clouds = self._ladder(clouds.shape[1]), clouds.to(self.device)
        if not clouds.sum().isfinite():  # A fused ReLU would turn the resulting NaN into an ordinary zero.
            raise WarpcertError("the noise took a cloud beyond float32's range; normalise the clouds, or lower σ")
        started = time.monotonic()
        with self._running():
            votes = torch.empty(len(clouds), dtype=torch.int64, device=self.device)
            open_rows = torch.arange(len(clouds), device=self.device)
            for rung in ladder:
                if not len(clouds):
                    break
                logits = self._in_batches(rung.forward, clouds)
                votes[open_rows] = logits.argmax(1)
                if rung is ladder[-1]:
                    _require_numbers(logits)
                    break
                first, second = logits.topk(2).values.unbind(1)
                unsure = ~(first - second > rung.tolerance * _spread(logits))
                open_rows, clouds = open_rows[unsure], clouds[unsure]
        if self.foreign and self._eager_seconds <= _COMPILE_AFTER:
            self._eager_seconds += time.monotonic() - started
            if self._eager_seconds > _COMPILE_AFTER:
                self.try_compiling(clouds.shape[1])
        self.on_votes(len(votes))
        return votes

    def plain_logits(self, clouds: Tensor) -> Tensor:
        """From the network as it was given, in float32."""
        with self._running():
            return self._in_batches(self.network, clouds.to(self.device))

    @contextmanager
    def _running(self) -> Iterator[None]:
        with in_eval_mode(self.network), true_float32(self.device), torch.inference_mode():
            yield

    def try_compiling(self, points: int) -> None:
        """Put `torch.compile` of a foreign module at the top of the ladder, if it agrees and is faster."""
        ladder, size = self._ladder(points), self._batch(points)
        probe = _probe_clouds(points, size).to(self.device)
        compiled = torch.compile(self.network, dynamic=False, options={"freezing": True})

        def forward(clouds: Tensor) -> Tensor:  # One batch size, so that it compiles once.
            return self._autocast(compiled, clouds[torch.arange(size, device=self.device) % len(clouds)])[: len(clouds)]

        with self._running():
            try:
                rung = self._measured(forward, probe, self.network(probe))
            except Exception as error:
                return say(f"torch.compile failed ({first_line(error)}); going on without it")
            if rung.tolerance < _USELESS and _seconds(forward, probe) < 0.9 * _seconds(ladder[0].forward, probe):
                ladder[:-1] = [rung]
        return None

    def _ladder(self, points: int) -> list[Rung]:
        if points not in self._ladders:
            with self._running():
                self._ladders[points] = self._build_ladder(points)
        return self._ladders[points]

    def _build_ladder(self, points: int) -> list[Rung]:
        probe = _probe_clouds(points, max(4, min(64, 2**14 // points))).to(self.device)
        exact = self.plain_logits(probe)
        _require_numbers(exact)
        self._classes[points] = exact.shape[1]
        if self.card.classes and len(self.card.classes) != exact.shape[1]:
            raise WarpcertError(f"the model has {exact.shape[1]} classes, but {len(self.card.classes)} class names")
        forwards: list[Forward]
        if self.foreign:
            self._require_independent_clouds(probe[:4])
            forwards = [partial(self._autocast, self.network)] * (self.dtype != torch.float32)
        else:
            forwards = [fuse(self.network, dtype) for dtype in dict.fromkeys([self.dtype, torch.float32])]
        ladder = []
        for forward in forwards:
            try:
                rung = self._measured(forward, probe, exact)
            except WarpcertError:
                raise
            except Exception as error:
                say(f"A fast path failed ({first_line(error)}); using a slower one")
                continue
            if rung.tolerance < _USELESS:
                ladder.append(rung)
            else:
                say("A fast path disagrees with the plain network on probe clouds; using a slower one")
        return [*ladder, Rung(self.network, 0.0)]

    def _measured(self, forward: Forward, probe: Tensor, exact: Tensor) -> Rung:
        error = self._in_batches(forward, probe) - exact
        # The most that any margin moved in each cloud, as a share of the spread.
        moved = (error.amax(1) - error.amin(1)).nan_to_num(0.0, 0.0) / _spread(exact).clamp(min=1e-30)
        moved = moved.where(error.isfinite().all(1) | ~exact.isfinite().all(1), torch.inf)
        return Rung(forward, max(self.network.rounding_tolerance, _SAFETY * float(moved.median())))

    def _autocast(self, forward: Forward, clouds: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return forward(clouds)

    def _require_independent_clouds(self, probe: Tensor) -> None:
        """Draws that influence each other's votes void the proof."""
        logits = []
        for others in (probe[1:], 3 * probe[1:] + 1):
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                logits.append(self.network(torch.cat([probe[:1], others]))[:1].float())
        if (logits[0] - logits[1]).nan_to_num(0.0).abs().max() > 1e-3 * _spread(logits[0]) + 1e-6:
            raise WarpcertError(
                "the model's answer for a cloud depends on the rest of its batch, which voids the proof; "
                "look for batch norm without running statistics"
            )

    def _batch(self, points: int) -> int:
        if self.batch_size:
            return self.batch_size
        if self.device.type == "cpu":
            budget = 2**10 * torch.get_num_threads() if self.foreign else self.network.points_per_core
            return max(1 + self.foreign, min(256, budget // points))
        return max(2, 2**22 // (points * self.network.relative_cost))

    def _in_batches(self, forward: Forward, clouds: Tensor) -> Tensor:
        points = clouds.shape[1]
        # A foreign module may not be safe to call from two threads.
        if self.device.type == "cpu" and not self.foreign:
            return torch.cat(map_batches(forward, self._batch(points), clouds))
        while True:
            try:
                return torch.cat([forward(batch).float() for batch in clouds.split(self._batch(points))])
            except torch.OutOfMemoryError:
                self.shrink(points)


def _spread(logits: Tensor) -> Tensor:
    """The range of each row, and at least a share of its size, so that two close logits alone are not trusted."""
    return torch.maximum(logits.amax(1) - logits.amin(1), logits.abs().amax(1)).clamp(min=1.0)


def _require_numbers(logits: Tensor) -> None:
    if logits.isnan().any():
        raise WarpcertError("the model returns NaN logits; check its weights, the scale of the clouds, and σ")


def _probe_clouds(points: int, count: int) -> Tensor:
    """Seeded surfaces between a sphere and a box, of many proportions. Being fixed, they keep runs repeatable."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(count, points, 3, generator=generator)
    roundness = torch.rand(count, 1, 1, generator=generator)
    size = torch.lerp(directions.abs().amax(2, keepdim=True), directions.norm(dim=2, keepdim=True), roundness)
    return directions / size * (0.05 + 0.7 * torch.rand(count, 1, 3, generator=generator))


def _seconds(forward: Forward, clouds: Tensor) -> float:
    started = time.perf_counter()
    for _ in range(5):
        forward(clouds).cpu()
    return time.perf_counter() - started
