"""`predict` for whole scans, in operations that can be exported. Its randomness is an input."""

import math
from bisect import bisect_left

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warpcert.certification.algorithms import prediction_looks
from warpcert.certification.procedure import Procedure
from warpcert.data.axes import to_z_up
from warpcert.features import Features
from warpcert.models import Network
from warpcert.smoothing.confidence import class_wins
from warpcert.smoothing.smoothing import Smoothing

#: Draws that go through the network at once. Every look is a multiple of it.
ROUND = 8
ABSTAIN = -1


class Round(nn.Module):
    """From the rows that some draws took, and their random numbers, to the network's logits."""

    def __init__(self, network: Network, smoothing: Smoothing, points: int) -> None:
        super().__init__()
        self.network, self.smoothing, self.points = network, smoothing, points
        self.register_buffer("scales", torch.from_numpy(smoothing.scales))
        pairs = math.ceil((len(smoothing.scales) + smoothing.normals_needed(points)) / 2)
        #: Uniform numbers for each draw: one to choose each row, and then those that become its noise.
        self.width = points + 2 * pairs

    def noisy(self, taken: Tensor, random: Tensor) -> Tensor:
        uniform, scales = random[:, self.points :], self.get_buffer("scales")
        # Box and Muller's transform: two uniform numbers make two normal ones.
        first, second = uniform.chunk(2, 1)
        length, angle = (-2 * (1 - first).log()).sqrt(), 2 * math.pi * second
        normal, shared = torch.cat([length * angle.cos(), length * angle.sin()], 1), len(scales)
        values = self.smoothing.law.standardised(uniform[:, :shared], normal[:, :shared]) * scales
        return self.smoothing.perturb(taken, values, lambda size: normal[:, shared : shared + size])

    def forward(self, taken: Tensor, random: Tensor) -> Tensor:
        return self.network(self.noisy(taken, random))


class Poll(nn.Module):
    """From a raw scan and uniform random numbers to the class, or −1, and the votes that were cast."""

    def __init__(
        self, round: nn.Module, points: int, classes: int, up: str, features: Features, procedure: Procedure
    ) -> None:
        super().__init__()
        self.features = features
        self.round, self.points, self.classes, self.up, self.samples = round, points, classes, up, procedure.samples
        looks = prediction_looks(procedure)
        self.register_buffer("is_look", torch.tensor([seen in looks for seen in range(0, self.samples + 1, ROUND)]))
        self.register_buffer("enough", _winning_counts(self.samples, procedure.alpha / len(looks)))

    def forward(self, scan: Tensor, random: Tensor, frame: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rows = (scan.abs() < math.inf).all(1).nonzero()[:, 0]
        count = torch.ones_like(rows).sum()
        # Outside the loop, which in PyTorch 2.11 cannot read a tensor whose size depends on the data.
        places = torch.minimum((random[:, : self.points] * count).long(), count - 1).clamp(min=0)
        chosen = F.pad(rows, (0, 1)).index_select(0, places.flatten()).view(-1, self.points)  # With no rows too.
        is_look, enough, classes = self.get_buffer("is_look"), self.get_buffer("enough"), torch.arange(self.classes)

        def undecided(done: Tensor, votes: Tensor, answer: Tensor) -> Tensor:
            return (done < self.samples // ROUND) & (answer == ABSTAIN)

        def vote(done: Tensor, votes: Tensor, answer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            draws = done * ROUND + torch.arange(ROUND)
            own = random.index_select(0, draws)
            taken = scan.index_select(0, chosen.index_select(0, draws).flatten()).view(
                ROUND, self.points, scan.shape[1]
            )
            if frame is not None:
                taken = torch.cat([(taken[..., :3] - frame[:3]) / frame[3], taken[..., 3:]], 2)
            logits = self.round(to_z_up(taken, self.up, self.features), own)
            # A draw whose logits are not numbers votes for nothing.
            cast = (logits.argmax(1, keepdim=True) == classes) & (logits < math.inf).all(1, keepdim=True)
            votes = votes + cast.long().sum(0)
            top = votes.topk(2)
            decided = is_look.index_select(0, done[None] + 1) & (
                top.values[:1] >= enough.index_select(0, top.values[1:])
            )
            return done + 1, votes, torch.where(decided, top.indices[:1], answer[None]).sum()

        start = torch.zeros((), dtype=torch.int64), torch.zeros_like(classes), torch.full((), ABSTAIN)
        _, votes, answer = torch.while_loop(undecided, vote, start)
        return torch.where(_looks_uniform(random[: 2 * ROUND]) & (count > 0), answer, ABSTAIN), votes


def _looks_uniform(random: Tensor) -> Tensor:
    """Zeros, or normal numbers, would make every draw alike or wrong, and the answer would still look sure."""
    return (random.min() >= 0) & (random.max() < 1) & (random.amax(0) - random.amin(0) > 0.05).all()


def _winning_counts(samples: int, alpha: float) -> Tensor:
    """For each count of the runner-up, the least count that beats it."""

    def least(rivals: int) -> int:
        return bisect_left(range(samples + 1), True, lo=rivals, key=lambda votes: class_wins(votes, rivals, alpha))

    return torch.tensor([least(rivals) for rivals in range(samples // 2 + 1)])
