"""Fills the network's batches with draws from many objects, and hands each object its votes."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from warpcert.smoothing import Smoothing
from warpcert.smoothing.noise import Draws

Result = TypeVar("Result")
#: A procedure for one object: it yields draws, is sent the class voted under each, and returns its result.
Poll = Generator[Draws, np.ndarray, Result]
_MAX_OPEN = 4096


class Voter(Protocol):
    device: torch.device

    def capacity(self, points: int) -> int: ...

    def shrink(self, points: int) -> None: ...

    def __call__(self, clouds: Tensor) -> Tensor: ...


@dataclass
class _Open:
    cloud: Tensor
    poll: Poll[Any]
    draws: Draws | None
    result: Any = None


def run_polls(voter: Voter, smoothing: Smoothing, polls: Iterable[tuple[Tensor, Poll[Result]]]) -> Iterator[Result]:
    """Run each cloud's poll and yield the results in order. The clouds must be of one size."""
    waiting, started = iter(polls), deque[_Open]()
    while True:
        asking = [entry for entry in started if entry.draws is not None]
        wanted = sum(len(entry.draws.keys) for entry in asking if entry.draws)
        while len(started) < _MAX_OPEN and (not asking or wanted < voter.capacity(len(asking[0].cloud))):
            if (following := next(waiting, None)) is None:
                break
            draws = next(following[1])
            asking.append(_Open(*following, draws))
            started.append(asking[-1])
            wanted += len(draws.keys)
        if not asking:
            return
        for entry, votes in zip(asking, _votes(voter, smoothing, asking)):
            try:
                entry.draws = entry.poll.send(votes)
            except StopIteration as stop:
                entry.draws, entry.result = None, stop.value
        while started and started[0].draws is None:
            yield started.popleft().result


def _votes(voter: Voter, smoothing: Smoothing, asking: list[_Open]) -> list[np.ndarray]:
    requests = [entry.draws for entry in asking if entry.draws]
    values, keys = (np.concatenate(column) for column in zip(*requests))
    counts = [len(draws.keys) for draws in requests]
    clouds = torch.stack([entry.cloud for entry in asking]).to(voter.device)
    owners = torch.from_numpy(np.repeat(np.arange(len(asking)), counts)).to(voter.device)
    votes, start = np.empty(len(keys), np.int64), 0
    while start < len(keys):
        rows = slice(start, start + voter.capacity(clouds.shape[1]))
        try:
            votes[rows] = voter(smoothing.apply(clouds[owners[rows]], Draws(values[rows], keys[rows]))).cpu().numpy()
            start = rows.stop
        except torch.OutOfMemoryError:
            voter.shrink(clouds.shape[1])
    return np.split(votes, np.cumsum(counts)[:-1])
