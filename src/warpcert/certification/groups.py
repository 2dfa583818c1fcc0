"""Joins the algorithms to a network: groups of clouds that fill its batches, under the audit of their votes."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import TypeVar

import numpy as np

from warpcert import assumptions
from warpcert.certification import algorithms
from warpcert.certification.certificate import Certificate, Prediction
from warpcert.certification.procedure import Procedure
from warpcert.certification.sampling import BLOCK, Sampler
from warpcert.data.cloud import Cloud
from warpcert.inference.classifier import Classifier, Vote
from warpcert.smoothing.draws import Draws
from warpcert.smoothing.smoothing import Smoothing
from warpcert.smoothing.source import Source, extent_of, size_of

Result = TypeVar("Result")
_MOST_OBJECTS = 512
#: The audit redoes a few draws in a hundred, and those need a group this large to fill a batch of their own.
_LOADS_A_GROUP = 4
#: Where the votes may stop early: an object's draws in one look, and about how many it takes to prove a radius.
_EARLY_DRAWS, _RADIUS_DRAWS = 16, 200


def certify_clouds(
    classifier: Classifier,
    smoothings: Sequence[Smoothing],
    procedure: Procedure,
    clouds: Sequence[Cloud],
    indices: Sequence[int],
) -> Iterator[list[Certificate]]:
    """For each cloud in turn, a certificate at each σ. The smoothings differ in σ alone."""
    shared = procedure.share and not procedure.radius
    chains = [smoothings] if shared else [[smoothing] for smoothing in smoothings]
    at_once = _EARLY_DRAWS if procedure.radius else min(procedure.samples, BLOCK) * (3 + len(chains[0])) // 4
    each = min(procedure.samples, _RADIUS_DRAWS) if procedure.radius else procedure.samples
    in_all = each * (3 + len(smoothings)) // 4

    def certify_group(members: slice) -> list[list[Certificate]]:
        group = _Group(classifier, clouds[members], indices[members], procedure.seed, in_all)
        certificates: list[list[Certificate]] = [[] for _ in group.clouds]
        for chain in chains:
            results = group.run(chain, partial(_certify, chain, procedure))
            for own, cloud, (found, precision) in zip(certificates, group.clouds, results):
                own += [replace(certificate, precision=precision, frame=cloud.frame) for certificate in found]
        return certificates

    for certificates in classifier.map_groups(certify_group, _groups(classifier, smoothings[0], clouds, at_once)):
        yield from certificates


def _certify(chain: Sequence[Smoothing], procedure: Procedure, sampler: Sampler) -> list[list[Certificate]]:
    if procedure.radius:
        return [[certificate] for certificate in algorithms.certify_radius(sampler, chain[0], procedure)]
    return algorithms.certify(sampler, chain, procedure)


def predict_clouds(
    classifier: Classifier,
    smoothing: Smoothing,
    procedure: Procedure,
    clouds: Sequence[Cloud],
    seed: int | None = None,
    draws: int = _EARLY_DRAWS,
) -> Iterator[Prediction]:
    """Without a `seed` the noise is fresh: an attacker who knew it could aim at it. About `draws` are expected."""
    for members in _groups(classifier, smoothing, clouds, _EARLY_DRAWS):
        own_seed = secrets.randbits(128) if seed is None else seed
        group = _Group(classifier, clouds[members], range(len(clouds))[members], own_seed, draws)
        for found, precision in group.run(
            [smoothing], lambda sampler: algorithms.predict(sampler, smoothing, procedure)
        ):
            yield found._replace(precision=precision)


def _groups(classifier: Classifier, smoothing: Smoothing, clouds: Sequence[Cloud], draws: int) -> Iterator[slice]:
    """Neighbours of one size, as many as keep the device busy with `draws` each."""
    start = 0
    for points, same in groupby(size_of(cloud, smoothing) for cloud in clouds):
        stop = start + len(list(same))
        size = max(1, min(_MOST_OBJECTS, _LOADS_A_GROUP * classifier.batcher.capacity(points) // draws))
        yield from (slice(first, min(first + size, stop)) for first in range(start, stop, size))
        start = stop


@dataclass(frozen=True)
class _Group:
    classifier: Classifier
    clouds: Sequence[Cloud]
    indices: Sequence[int]
    seed: int
    #: About how many each object will get.
    draws: int

    def run(self, chain: Sequence[Smoothing], algorithm: Callable[[Sampler], list[Result]]) -> list[tuple[Result, str]]:
        """Each object's result, and the precision of its votes."""
        smoothing = chain[0]
        source = Source(self.clouds, smoothing, self.classifier.device)
        size, all_extents = source.size, [extent_of(cloud, smoothing) for cloud in self.clouds]
        for cloud in self.clouds:
            assumptions.check_deformation(
                smoothing.deformation, {chain[0].sigma, chain[-1].sigma}, cloud.points, smoothing.features
            )
        classes = self.classifier.classes(size)

        def on_some(objects: Sequence[int], vote: Vote) -> list[Result]:
            def votes(owners: np.ndarray, draws: Draws) -> np.ndarray:
                sources = np.asarray(objects)[owners]
                return vote(owners, draws.keys, lambda rows: source.noisy(sources[rows], draws.rows(rows)))

            extents = [all_extents[cloud] for cloud in objects]
            return algorithm(Sampler(votes, classes, extents, self.seed, [self.indices[cloud] for cloud in objects]))

        return self.classifier.audited(on_some, len(self.clouds), size, self.draws)
