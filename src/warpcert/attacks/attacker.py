"""An attack from start to end: decide the clean class, search, and confirm the find."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from warpcert import assumptions
from warpcert.attacks.changes import Edit, Subject
from warpcert.attacks.search import Ray, farther, search, wins
from warpcert.attacks.spaces import FEW, Deformations, Edits, Measure, Shape, Space
from warpcert.attacks.targets import TESTS, Plain, Smoothed, Target, Test
from warpcert.certification.algorithms import prediction_looks
from warpcert.certification.procedure import Procedure
from warpcert.certification.smoothed import SmoothedClassifier
from warpcert.data.cloud import MAX_POINTS, Cloud, as_cloud
from warpcert.data.scan import Scan
from warpcert.deformations import Deformation, deformation_for
from warpcert.errors import WarpcertError, look_up, whole_number
from warpcert.inference import Classifier
from warpcert.smoothing.confidence import class_wins
from warpcert.smoothing.edits import Edits as Allowance
from warpcert.smoothing.edits import MostEdits
from warpcert.smoothing.noises import NOISES, Noise
from warpcert.smoothing.smoothing import Smoothing, declared_noise
from warpcert.units import number
from warpcert.verification.question import STILL

#: What stands for the deformation when only points are edited.
NO_DEFORMATION = replace(STILL, name="none")
#: On few parameters a smoothed attack costs at most this many certificates, of at least the default size.
_CERTIFICATES = 5


@dataclass(frozen=True)
class Attack:
    """The smallest change that was found and confirmed. The true smallest is no larger."""

    #: The class before the attack; None if the smoothed vote is too close to call, and then nothing is searched.
    clean_prediction: int | None
    #: In the radius's norm, or for an `edit` a number of points. Infinite if nothing was found.
    size: float = math.inf
    #: The class of `points`.
    prediction: int | None = None
    parameters: list[float] | None = field(default=None, repr=False)
    #: The changed object, z up: as the network gets it, or a whole scan in its own units.
    points: Tensor | None = field(default=None, compare=False, repr=False)
    #: The size of each part of the deformation.
    part_sizes: tuple[float, ...] = field(default=(), repr=False)
    edit: Edit = field(default=Edit(), repr=False)
    #: Against a smoothed classifier, the fresh votes that confirmed `prediction`, and their test.
    votes: dict[int, int] = field(default_factory=dict, repr=False)
    test: Test | None = field(default=None, repr=False)
    evaluations: int = field(default=0, repr=False)


@dataclass(frozen=True)
class Claim:
    """What was proved about the object."""

    label: int
    covers: Callable[[Attack], bool]
    #: Where the smallest change is not the likeliest to be covered: a set like the proved one, to search first.
    shape: Shape | None = None
    #: How many claims are attacked together. A covered find must pass at α divided by this.
    among: int = 1


@dataclass(frozen=True)
class Attacker:
    deformation: Deformation = NO_DEFORMATION
    #: None attacks the plain network.
    smoothing: Smoothing | None = None
    #: Its `edits` are points that may be added and deleted along with the deformation.
    procedure: Procedure = Procedure()
    #: Find the fewest points `added`, `deleted` or `moved` instead of a deformation.
    edit: str | None = None
    max_size: float | None = None

    @classmethod
    def of(
        cls,
        against: Smoothing | str | Deformation | None,
        procedure: Procedure,
        edit: str | None = None,
        added: int = 0,
        deleted: int = 0,
        max_size: float | str | None = None,
    ) -> "Attacker":
        smoothing = against if isinstance(against, Smoothing) else None
        if edit is not None:
            look_up("edit", edit, dict.fromkeys(MostEdits._fields))
        if edit and (added or deleted or (against and not smoothing)):
            raise WarpcertError(
                "--edit finds the fewest points by themselves; with a deformation, give --added or --deleted"
            )
        if not against and not edit:
            raise WarpcertError("name a deformation, such as --deformation rotation-z, or an --edit")
        deformation = (
            against.deformation if isinstance(against, Smoothing) else deformation_for(against or NO_DEFORMATION)
        )
        assumptions.check_deformation(deformation, [0.1])
        edits = Allowance(whole_number("added", added, 0, 10**7), whole_number("deleted", deleted, 0, 10**9))
        units = smoothing.units if smoothing else None
        largest = None if max_size is None else number(max_size, "ratio" if edit else deformation.unit, units)
        if largest is not None and not (1 if edit else 1e-9) <= largest <= 1e6:
            raise WarpcertError(f"the largest size must be from {1 if edit else 1e-9} to 1e6, not {largest:g}")
        return cls(deformation, smoothing, replace(procedure, edits=edits), edit, largest)

    @cached_property
    def noises(self) -> list[Noise]:
        """They measure each part. For the plain network they are those that would certify it."""
        if self.smoothing:
            return self.smoothing.noises
        return [NOISES[declared_noise(part, "default").noise](part, 1.0) for part in self.deformation.components]

    @cached_property
    def shape(self) -> Shape:
        return Shape([Measure.of(noise, bool(self.smoothing and self.smoothing.normalises)) for noise in self.noises])

    @property
    def norm(self) -> str:
        return "points" if self.edit else "l2" if self.deformation.parts else self.noises[0].norm

    def subject(self, cloud: Cloud) -> Subject:
        smoothing = self.smoothing
        return Subject(cloud, True, smoothing.needs_frame) if smoothing and smoothing.whole_scan else Subject(cloud)

    def target(self, classifier: Classifier, index: int) -> Target:
        if self.smoothing:
            return Smoothed(classifier, self.procedure, index, self.smoothing)
        return Plain(classifier, self.procedure, index)

    def check(self, classifier: Classifier, cloud: Cloud, among: int = 1) -> None:
        points = len(self.subject(cloud).points_of(cloud))
        if self.smoothing:
            prediction_looks(replace(self.procedure, alpha=self.procedure.alpha / TESTS / among))
        if self.procedure.edits.deleted >= points:
            raise WarpcertError(f"{self.procedure.edits.deleted:,} points cannot be deleted from {points:,}")
        resizes = self.edit in ("added", "deleted") or self.procedure.edits.added != self.procedure.edits.deleted
        if resizes and not self.subject(cloud).whole_scan and getattr(classifier.network, "fixed_points", None):
            raise WarpcertError(
                f"the model takes exactly {points} points, so they can only be moved; or use --whole-scan"
            )
        moves_each = self.deformation.per_point and not self.edit
        if (moves_each or not self.subject(cloud).whole_scan) and points + self.procedure.edits.added > MAX_POINTS:
            raise WarpcertError(f"an attack with {self.deformation.name} takes at most {MAX_POINTS:,} points")

    def run(self, classifier: Classifier, cloud: Cloud, index: int = 0, claim: Claim | None = None) -> Attack:
        target = self.target(classifier, index)
        attempt = _Attempt(self, target, self.subject(cloud), claim)
        label = claim.label if claim else target.decide(cloud, attempt.next_test(1)).prediction
        if label is None:
            return Attack(None, evaluations=target.spent)
        target.aim_at(label, cloud)
        return replace(attempt.best() or Attack(label), evaluations=target.spent)

    def part_sizes(self, parameters: Sequence[float], points: int) -> tuple[float, ...]:
        ends = np.cumsum([part.size(points) for part in self.deformation.components])
        return tuple(noise.size(own) for noise, own in zip(self.noises, np.split(np.array(parameters), ends[:-1])))

    def described(self, subject: Subject, label: int, edit: Edit, parameters: list[float]) -> Attack:
        """A change with its size, before any class is decided."""
        if self.edit:
            return Attack(label, max(edit.added, edit.deleted), parameters=[], edit=edit)
        sizes = self.part_sizes(parameters, len(subject.points_of(subject.cloud)) + edit.added - edit.deleted)
        return Attack(label, math.hypot(*sizes), parameters=parameters, part_sizes=sizes, edit=edit)


class _Attempt:
    """One object's attack, and the tests that it has used."""

    def __init__(self, attacker: Attacker, target: Target, subject: Subject, claim: Claim | None) -> None:
        self.attacker, self.target, self.subject, self.claim = attacker, target, subject, claim
        self.points, self.tests = subject.points(), 0

    def next_test(self, among: int) -> Test:
        procedure, self.tests = self.attacker.procedure, self.tests + 1
        samples = min(procedure.samples, self.target.left)
        return Test(self.tests - 1, int(samples), procedure.alpha / TESTS / among)

    def best(self) -> Attack | None:
        attacker, claim = self.attacker, self.claim
        if attacker.edit:
            edits = Edits(self.points, attacker.edit)
            edits.largest = min(edits.largest, attacker.max_size or math.inf)
            ray = search(self.target, edits) if edits.largest else None
            return self._confirmed(edits, ray, lambda ray: (edits.edit(*ray), []), TESTS)
        edit, features = self._allowed_edit(), self.subject.cloud.frame.features
        space = Deformations(edit(self.points), attacker.deformation, attacker.shape, attacker.max_size, features)
        if attacker.smoothing and space.dimensions <= FEW and edit == Edit():
            self.target.budget = _CERTIFICATES * (max(attacker.procedure.samples, 1000) + 100)
        if edit != Edit() or not space.dimensions:
            still = Ray(torch.zeros(space.dimensions, dtype=torch.float64), 0.0)
            found = self._deformed(space, edit, still if wins(self.target, space, still) else None, self.tests + 1)
            if found or not space.dimensions:
                return found
        if claim and claim.shape:
            inside = Deformations(space.points, attacker.deformation, claim.shape, 0.999, features)
            found = self._deformed(inside, edit, search(self.target, inside, inside.largest), self.tests + 2)
            if found and claim.covers(found):
                return found
        return self._deformed(space, edit, search(self.target, space), TESTS)

    def _allowed_edit(self) -> Edit:
        """As many points as are allowed, at the places where the fewest would change the class by themselves."""
        places = {}
        for kind, count in self.attacker.procedure.edits._asdict().items():
            if count:
                space = Edits(self.points, kind)
                ray = search(self.target, space) or Ray(space.random(self.target.generator, 1)[0], 0)
                places[kind] = space.edit(ray.direction, count)
        return Edit(*places.get("added", Edit())[:2], *places.get("deleted", Edit())[2:])

    def _deformed(self, space: Deformations, edit: Edit, ray: Ray | None, last_test: int) -> Attack | None:
        def change(ray: Ray) -> tuple[Edit, list[float]]:
            parameters = space.parameters(ray.direction[None], torch.tensor([ray.size], dtype=torch.float64))[0]
            return edit, [float(f"{value:.9g}") for value in parameters.tolist()]  # Shorter to store.

        return self._confirmed(space, ray, change, last_test)

    def _confirmed(
        self, space: Space, ray: Ray | None, change: Callable[[Ray], tuple[Edit, list[float]]], last_test: int
    ) -> Attack | None:
        target, deformation = self.target, self.attacker.deformation
        while ray and self.tests < last_test:
            edit, parameters = change(ray)
            found = self.attacker.described(self.subject, target.label, edit, parameters)
            test = self.next_test(self.claim.among if self.claim and self.claim.covers(found) else 1)
            if self.attacker.smoothing and not class_wins(max(0, test.samples), 0, test.alpha):
                return None
            cloud = self.subject.changed(edit, deformation, parameters)
            answer, votes, _ = target.decide(cloud, test)
            if answer not in (None, target.label):
                points = self.subject.points_of(cloud)
                return replace(found, prediction=answer, points=points, votes=votes, test=test if votes else None)
            ray = farther(target, space, ray, 1 + (0.04 if votes else 0.001) * 2**self.tests)
        return None


def attack(
    model: nn.Module,
    cloud: Any,
    deformation: str | Deformation | None = None,
    *,
    edit: str | None = None,
    added: int = 0,
    deleted: int = 0,
    max_size: float | str | None = None,
    samples: int = 1000,
    alpha: float = 0.001,
    seed: int = 0,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
) -> Attack:
    """Search for the smallest deformation that changes the class. Finding none proves nothing.

    Args:
        model: Any network, or a `SmoothedClassifier`.
        cloud: As for `SmoothedClassifier.certify`.
        deformation: As for `smoothing_for`, and any parts may be composed. A smoothed classifier has its own.
        edit: Find instead the fewest points that must be `added`, `deleted` or `moved`.
        added: Points that may be added along with the deformation.
        deleted: And that may be deleted.
        max_size: Search no farther than this.
        samples: The most fresh votes that confirm a find against a smoothed classifier.
        alpha: The chance, at most, that the smoothed classifier does not give the two classes that are reported.
        seed: Decides the search and the votes.
        device: Where a plain network runs. Default: a GPU, if there is one.
        batch_size: Clouds that it evaluates at once.
    """
    against: Smoothing | str | Deformation | None = deformation
    if isinstance(model, SmoothedClassifier):
        classifier, against, taken = model.classifier, model.smoothing, model.taken(cloud)
        if deformation is not None and deformation_for(deformation) != model.smoothing.deformation:
            raise WarpcertError(
                f"this classifier is smoothed against {model.smoothing.deformation.name}, and is attacked with that"
            )
    elif isinstance(cloud, Scan):
        raise WarpcertError("a Scan needs a classifier smoothed with whole_scan=True; for a network, use load_cloud")
    else:
        classifier = Classifier(model, device, batch_size, "float32")
        taken = as_cloud(cloud, classifier.card.features)
        assumptions.check_scale(taken.points, classifier.card, on_purpose=isinstance(cloud, Cloud))
    attacker = Attacker.of(against, Procedure(samples, alpha=alpha, seed=seed), edit, added, deleted, max_size)
    attacker.check(classifier, taken)
    return attacker.run(classifier, taken)
