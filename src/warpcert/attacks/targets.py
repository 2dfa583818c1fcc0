"""What is attacked: the network itself, or its smoothed vote. Each reads changes fast, and confirms with care."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor, nn

from warpcert.attacks.spaces import Space
from warpcert.certification.algorithms import prediction_looks
from warpcert.certification.certificate import Prediction
from warpcert.certification.groups import predict_clouds
from warpcert.certification.procedure import Procedure
from warpcert.checkpoints.graph import Unreadable
from warpcert.data.cloud import Cloud
from warpcert.errors import WarpcertError
from warpcert.inference import Classifier
from warpcert.inference.randomness import Generators
from warpcert.models.foreign import in_eval_mode
from warpcert.ops.devices import true_float32
from warpcert.smoothing.draws import Draws, row_choices
from warpcert.smoothing.smoothing import Smoothing

#: An attack decides at most this many classes by vote: the clean object's, and its finds'. They share α equally.
TESTS = 5
#: A certificate's seeds have the phases 0 and 1.
_SEARCH, _TEST = 2, 3
#: The plain network must prefer the new class by this share of its logits' size, however its sums are ordered.
_CLEAR = 1e-5
_GRADIENT_DRAWS = 16


class Test(NamedTuple):
    """All that decides one vote on a class, so that an audit can hold it again."""

    number: int = 0
    samples: int = 1000
    alpha: float = 0.001


class Reading(NamedTuple):
    #: For each change, whether it seems to give another class clearly enough to be confirmed.
    wins: np.ndarray
    #: A smooth lead of the clean class. Lower is nearer to a win.
    scores: np.ndarray


class Effort(NamedTuple):
    """How a search spends its evaluations."""

    #: Directions to start from, for each dimension; and tries around the best, in each of so many rounds.
    starts: int
    neighbours: int
    rounds: int
    #: The most sizes to go out through; and of those, how many changes are read at once.
    levels: int
    at_once: int
    #: A line is cut into this many pieces, up to that many times, until a piece is this share of the size.
    pieces: int
    cuts: int
    tolerance: float
    #: Gradient steps, and the searches that take them side by side.
    steps: int
    restarts: int


class Target(ABC):
    effort: ClassVar[Effort]
    #: The class to get away from, and the scale of its logits.
    label: int
    temperature: float

    def __init__(self, classifier: Classifier, procedure: Procedure, index: int) -> None:
        self.classifier, self.procedure, self.index = classifier, procedure, index
        self.generator = np.random.default_rng(np.random.SeedSequence(procedure.seed, spawn_key=(index, _SEARCH)))
        #: Clouds evaluated so far, and the most that may be.
        self.spent, self.budget = 0, math.inf
        self._differentiable: nn.Module = classifier.network

    @property
    def left(self) -> float:
        return self.budget - self.spent

    @abstractmethod
    def decide(self, cloud: Cloud, test: Test) -> Prediction:
        """The class, from nothing that the search has seen."""

    @abstractmethod
    def first_win(self, space: Space, directions: Tensor, sizes: Tensor) -> tuple[int, bool]:
        """Which change is best, the smallest wins first; and whether it wins."""

    @abstractmethod
    def inputs(
        self, space: Space, directions: Tensor, sizes: Tensor, draws: int
    ) -> Iterator[tuple[Tensor, np.ndarray]]:
        """What the network gets, in batches (changes, draws, points, channels), with the draws' keys."""

    def start(self, space: Space) -> float:
        return space.smallest

    def aim_at(self, label: int, cloud: Cloud) -> None:
        self.label, self.spent = label, self.spent + 1
        logits = self.classifier.plain_logits(cloud.points[None])
        self.temperature = float(logits[np.isfinite(logits)].std()) / 4 or 1.0

    def _shares(self, logits: Tensor) -> Tensor:
        """(changes, classes): the logarithm of each class's softened share of the draws."""
        return (logits.double().clamp(min=-1e30) / self.temperature).log_softmax(2).logsumexp(1)

    def _scores(self, logits: Tensor, ranks: Tensor | int = 0) -> Tensor:
        """The clean class's lead over its rival of that rank."""
        shares = self._shares(logits)
        rivals = torch.cat([shares[:, : self.label], shares[:, self.label + 1 :]], 1).sort(1, descending=True).values
        return shares[:, self.label] - rivals[torch.arange(len(rivals)), torch.as_tensor(ranks) % rivals.shape[1]]

    @abstractmethod
    def _wins(self, logits: np.ndarray) -> np.ndarray: ...

    def slopes(
        self, space: Space, directions: Tensor, sizes: Tensor, ranks: Tensor
    ) -> tuple[np.ndarray, Tensor] | None:
        """Whether each change wins, and its score's gradient by direction. None if the network has no gradients."""
        device, generators = self.classifier.device, Generators(self.classifier.device)
        with torch.inference_mode(False), torch.enable_grad(), true_float32(device), generators.borrowed():
            varied = directions.clone().requires_grad_()
            clouds = torch.cat([batch for batch, _ in self.inputs(space, varied, sizes, _GRADIENT_DRAWS)])
            for network in self._networks(clouds.shape[2]):
                generators.seed(self.spent)
                # It ran without gradients, so it is they that it cannot take.
                with suppress(RuntimeError, ValueError), in_eval_mode(network):
                    logits = network(clouds.flatten(0, 1).to(device)).cpu().unflatten(0, clouds.shape[:2])
                    [slopes] = torch.autograd.grad(self._scores(logits, ranks).sum(), varied)
                    self.spent += clouds.shape[:2].numel()
                    self._differentiable = network
                    return self._wins(logits.detach().numpy()), slopes.nan_to_num(0, 0, 0)
        return None

    def _networks(self, points: int) -> Iterator[nn.Module]:
        """An ONNX file has no gradients, but the PointNet that is read from it has."""
        yield self._differentiable
        with suppress(WarpcertError, Unreadable):
            yield self.classifier.pointnet(points).network(self.classifier.device)

    def _logits(self, space: Space, directions: Tensor, sizes: Tensor, draws: int) -> np.ndarray:
        found = []
        for _, same_size in groupby(self.inputs(space, directions, sizes, draws), lambda own: own[0].shape[1:]):
            batches, keys = zip(*same_size)
            clouds = torch.cat(batches)
            logits = self._evaluate(clouds.flatten(0, 1), np.tile(keys[0], len(clouds)))
            found.append(logits.reshape(*clouds.shape[:2], -1))
            self.spent += len(logits)
        return np.concatenate(found)

    @abstractmethod
    def _evaluate(self, clouds: Tensor, keys: np.ndarray) -> np.ndarray: ...

    def read(self, space: Space, directions: Tensor, sizes: Tensor, draws: int) -> Reading:
        logits = self._logits(space, directions, sizes, draws)
        return Reading(self._wins(logits), self._scores(torch.from_numpy(logits)).numpy())


class Plain(Target):
    effort = Effort(
        starts=24,
        neighbours=24,
        rounds=24,
        levels=200,
        at_once=64,
        pieces=8,
        cuts=8,
        tolerance=1e-3,
        steps=80,
        restarts=4,
    )

    def decide(self, cloud: Cloud, test: Test) -> Prediction:
        self.spent += 1
        return Prediction(int(self.classifier.plain_logits(cloud.points[None]).argmax()), {})

    def inputs(
        self, space: Space, directions: Tensor, sizes: Tensor, draws: int
    ) -> Iterator[tuple[Tensor, np.ndarray]]:
        """One key for all: a network that is itself random is attacked under one seed."""
        return ((clouds.float(), np.zeros(1, np.int64)) for clouds in space.clouds(directions, sizes, None))

    def _evaluate(self, clouds: Tensor, keys: np.ndarray) -> np.ndarray:
        return self.classifier.plain_logits(clouds, keys.tolist())

    def _wins(self, logits: np.ndarray) -> np.ndarray:
        size = np.abs(np.nan_to_num(logits[:, 0], neginf=0)).max(1)
        return logits[:, 0].max(1) - logits[:, 0, self.label] > _CLEAR * size

    def first_win(self, space: Space, directions: Tensor, sizes: Tensor) -> tuple[int, bool]:
        wins, scores = self.read(space, directions, sizes, 1)
        best = int(np.lexsort((scores, np.where(wins, sizes.numpy(), np.inf)))[0])
        return best, bool(wins[best])


class Smoothed(Target):
    effort = Effort(
        starts=6, neighbours=10, rounds=8, levels=12, at_once=1, pieces=2, cuts=10, tolerance=0.04, steps=30, restarts=1
    )

    def __init__(self, classifier: Classifier, procedure: Procedure, index: int, smoothing: Smoothing) -> None:
        super().__init__(classifier, procedure, index)
        self.smoothing = smoothing
        looks = len(prediction_looks(replace(procedure, alpha=procedure.alpha / TESTS)))
        #: The lead in votes that a test will most likely confirm.
        self.margin = min(0.9, -float(ndtri(procedure.alpha / TESTS / looks / 2)) / math.sqrt(procedure.samples) + 0.06)

    def decide(self, cloud: Cloud, test: Test) -> Prediction:
        seeds = np.random.SeedSequence(self.procedure.seed, spawn_key=(self.index, _TEST, test.number))
        procedure, seed = Procedure(test.samples, alpha=test.alpha), int.from_bytes(seeds.generate_state(4).tobytes())
        [answer] = predict_clouds(self.classifier, self.smoothing, procedure, [cloud], seed, self.procedure.samples)
        self.spent += sum(answer.votes.values())
        return answer

    def start(self, space: Space) -> float:
        """Far below σ, votes cannot tell one direction from another."""
        return max(
            space.smallest, min(min(self.smoothing.sigmas) / 2 if space.differentiable else 0, space.largest / 8)
        )

    def inputs(
        self, space: Space, directions: Tensor, sizes: Tensor, draws: int
    ) -> Iterator[tuple[Tensor, np.ndarray]]:
        """All changes get the same draws, so that a few draws can rank them."""
        noise, sampler = self.smoothing.draw(self.generator, draws), self.smoothing.whole_scan
        choices = row_choices(noise.keys, sampler.points or 1) if sampler else None
        for clouds in space.clouds(directions, sizes, choices):
            clouds = (clouds if sampler else clouds.float()).expand(-1, draws, -1, -1)
            noisy = self.smoothing.apply(clouds.flatten(0, 1), Draws.joined([noise] * len(clouds)))
            yield noisy.nan_to_num(0, 0, 0).unflatten(0, clouds.shape[:2]), noise.keys

    def _evaluate(self, clouds: Tensor, keys: np.ndarray) -> np.ndarray:
        return self.classifier.rough_logits(clouds, keys, self.procedure.samples)

    def _wins(self, logits: np.ndarray) -> np.ndarray:
        """A test needs a clear winner, so a tie between two rivals is no win."""
        shares = (logits.argmax(2)[..., None] == np.arange(logits.shape[2])).mean(1)
        second, first = np.sort(shares, 1)[:, -2:].T
        return (shares.argmax(1) != self.label) & (first - second > self.margin * np.sqrt(first + second))

    def first_win(self, space: Space, directions: Tensor, sizes: Tensor) -> tuple[int, bool]:
        """A race: the more a change promises, the more draws it gets."""
        running = np.arange(len(directions))
        for draws, kept in ((4, 4), (12, 1), (48, 1)):
            if len(running) > kept or draws == 48:
                wins, scores = self.read(space, directions[running], sizes[running], draws)
                running, is_hopeless = running[scores.argsort()[:kept]], scores.min() > 2
                if is_hopeless:
                    return int(running[0]), False
        return int(running[0]), bool(wins[0])
