"""Draws the noise for a group of objects, and counts their votes. Their draws share the network's batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from warpcert.smoothing.draws import Draws
from warpcert.smoothing.regions import Extent
from warpcert.smoothing.smoothing import Smoothing

SELECTION, ESTIMATION = 0, 1
#: Draws come in blocks of this many, each with its own seed, so that memory does not grow with the samples.
BLOCK = 1024


class Counts(NamedTuple):
    #: (objects, σ, classes).
    votes: np.ndarray
    #: (objects, σ): how many of the draws were new at that σ.
    evaluations: np.ndarray


@dataclass(frozen=True)
class Sampler:
    #: From each draw's object and the draws, to the class that the network gives under each.
    vote: Callable[[np.ndarray, Draws], np.ndarray]
    classes: int
    extents: Sequence[Extent]
    seed: int
    #: Each object's place in its dataset. With the seed, it decides the object's noise.
    indices: Sequence[int]

    @property
    def objects(self) -> range:
        return range(len(self.indices))

    def count_votes(self, smoothings: Sequence[Smoothing], phase: int, samples: int) -> Counts:
        """Each σ gets `samples` independent draws of its own noise. It keeps what it can of the σ before."""
        shape = (len(self.objects), len(smoothings))
        counts = Counts(np.zeros((*shape, self.classes), np.int64), np.zeros(shape, np.int64))
        for block, start in enumerate(range(0, samples, BLOCK)):
            size = min(BLOCK, samples - start)
            chains = [_chain(smoothings, self.generator(cloud, phase, block), size) for cloud in self.objects]
            answers = self.votes_on(self.objects, [chain.draws for chain in chains])
            for cloud, (chain, fresh) in enumerate(zip(chains, answers)):
                votes, tallies = np.empty(size, np.int64), []
                for slots in chain.slots:
                    votes[slots], fresh = fresh[: len(slots)], fresh[len(slots) :]
                    tallies.append(np.bincount(votes, minlength=self.classes))
                counts.votes[cloud] += tallies
                counts.evaluations[cloud] += [len(slots) for slots in chain.slots]
        return counts

    def start_poll(self, smoothing: Smoothing, samples: int) -> "Poll":
        return Poll(self, smoothing, samples)

    def generator(self, cloud: int, phase: int, block: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self.indices[cloud], phase, block)))

    def votes_on(self, objects: Sequence[int], draws: Sequence[Draws]) -> list[np.ndarray]:
        sizes = [len(own.keys) for own in draws]
        return np.split(self.vote(np.repeat(objects, sizes), Draws.joined(draws)), np.cumsum(sizes)[:-1])


class _Chain(NamedTuple):
    #: All that must be voted on, one σ after another.
    draws: Draws
    #: For each σ, the slots whose draws it replaces.
    slots: list[np.ndarray]


def _chain(smoothings: Sequence[Smoothing], generator: np.random.Generator, size: int) -> _Chain:
    values, keys = smoothings[0].draw(generator, size)
    slots, fresh = [np.arange(size)], [values.copy()]
    for old, new in pairwise(smoothings):
        slots.append(new.law.move(generator, values, old.scales, new.scales))
        fresh.append(values.take(slots[-1], 0))
    return _Chain(Draws(np.concatenate(fresh), keys[np.concatenate(slots)]), slots)


class Poll:
    """The estimation draws of one σ, in a fixed order. None is shared: the draws that are kept are the mild ones."""

    def __init__(self, sampler: Sampler, smoothing: Smoothing, samples: int) -> None:
        self.sampler, self.smoothing, self.samples = sampler, smoothing, samples
        self.votes = np.zeros((len(sampler.objects), sampler.classes), np.int64)
        self.seen = 0
        self._block: dict[int, Draws] = {}

    def votes_after(self, total: int, objects: Sequence[int]) -> np.ndarray:
        """(objects, classes), once these objects have had `total` draws. One that is left out must stay out."""
        for rows in self._rows_up_to(total, objects):
            answers = self.sampler.votes_on(objects, [self._block[cloud].rows(rows) for cloud in objects])
            self.votes[objects] += [np.bincount(votes, minlength=self.sampler.classes) for votes in answers]
        return self.votes[objects]

    def _rows_up_to(self, total: int, objects: Sequence[int]) -> Iterator[slice]:
        while self.seen < total:
            block, start = divmod(self.seen, BLOCK)
            if not start:
                size = min(BLOCK, self.samples - self.seen)
                generators = {cloud: self.sampler.generator(cloud, ESTIMATION, block) for cloud in objects}
                self._block = {cloud: self.smoothing.draw(own, size) for cloud, own in generators.items()}
            stop = min(BLOCK, start + total - self.seen)
            self.seen += stop - start
            yield slice(start, stop)
