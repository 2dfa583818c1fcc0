"""Branch and bound over a deformation's parameters, with boxes batched across objects."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from warpcert import assumptions
from warpcert.checkpoints.graph import Unreadable
from warpcert.data.cloud import Cloud, as_cloud
from warpcert.deformations import Deformation
from warpcert.errors import WarpcertError, look_up, require_between
from warpcert.inference import Classifier
from warpcert.inference.batching import checked_batch_size
from warpcert.ops.devices import true_float32
from warpcert.verification.boxes import Boxes
from warpcert.verification.derivatives import derivative_bounds
from warpcert.verification.jitter import worst_moves
from warpcert.verification.margins import BoxBounds, Margins, Objects
from warpcert.verification.question import DEFAULT_BUDGET, DEFAULT_TOLERANCE, Question, Verdict

MAX_POINTS = 4096
#: Boxes that one object offers to a round. It is fixed, so that a verdict does not depend on the other objects.
_TURN = 64
#: A counterexample must lose by this much, so that it stays one however the network's sums are ordered.
_CLEAR = 1e-4
_MOST_STARTED = 4096
#: On each object, a PointNet that was read from a user's network is compared with it at this many parameters.
_COMPARED = 4
_ALWAYS_EXACT = {"auto": False, "float32": False, "float64": True}


@dataclass
class _Search:
    cloud: Tensor
    label: int
    open: Boxes
    #: Everything nearer to zero than this, and in no open box, is proved.
    reach: float
    #: What float32 rounding alone costs the bound.
    coarseness: float = 0.0
    counterexample: np.ndarray | None = None
    counterexample_class: int | None = None
    moves: Tensor | None = None
    #: The nearest parameters known that cannot be proved: a counterexample, or under jitter, where the bounds fail.
    obstacle: np.ndarray | None = None
    spent: int = 0


class Verifier:
    def __init__(
        self,
        model: nn.Module | Classifier,
        question: Question,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        precision: str = "auto",
    ) -> None:
        self.classifier = model if isinstance(model, Classifier) else Classifier(model, device, precision="float32")
        self.question, self.device, self.batch_size = question, self.classifier.device, checked_batch_size(batch_size)
        self.always_exact = look_up("precision for verify", precision, _ALWAYS_EXACT)
        self.low, self.high = np.array(question.ranges or [(0.0, 0.0)]).T
        self._points: int | None = None

    def prepare(self, points: int) -> None:
        """Refuse a network that the bounds do not model on clouds of this size."""
        if points != self._points:
            require_between("the number of points for verify", points, 1, MAX_POINTS)
            with _explained():
                self.pointnet = self.classifier.pointnet(points)
            self.margins = Margins(self.pointnet, self.question.deformation, self.device, self.batch_size)
            self._points = points

    def run(self, clouds: Iterable[Tensor]) -> Iterator[Verdict]:
        """A verdict for each cloud, in order. The clouds must be of one size."""
        waiting, started = iter(clouds), deque[_Search]()
        width = 4 * torch.get_num_threads() if self.device.type == "cpu" else 256
        while True:
            with true_float32(self.device), torch.inference_mode():
                room = width - sum(not self._finished(search) for search in started)
                started.extend(map(self._start, itertools.islice(waiting, min(room, _MOST_STARTED - len(started)))))
                active = [search for search in started if not self._finished(search)]
                if active:
                    self._round(active)
            if not started:
                return
            while started and self._finished(started[0]):
                yield self._verdict(started.popleft())

    def _finished(self, search: _Search) -> bool:
        stopped = search.obstacle is not None and self.question.tolerance is None
        return stopped or not len(search.open.low) or search.spent >= self.question.budget

    def _verdict(self, search: _Search) -> Verdict:
        if self.question.jitter and search.obstacle is not None:
            with true_float32(self.device), torch.inference_mode():
                self._attack(search, search.obstacle)
        found, undecided = search.counterexample, len(search.open.low) > 0
        status: Any = "unknown" if undecided or search.obstacle is not None else "proved"
        encloses_radius = not undecided and np.array_equal(found, search.obstacle)  # type: ignore[arg-type]
        if found is not None and (self.question.tolerance is None or encloses_radius):
            status = "refuted"
        points = None if found is None else self.question.deformation(search.cloud, found)
        if points is not None and search.moves is not None:
            points = points + search.moves
        return Verdict(
            status=status,
            prediction=search.label,
            ranges=self.question.ranges,
            proved_bound=float(search.open.distances().min(initial=search.reach)),
            counterexample=None if found is None else found[: len(self.question.ranges)].tolist(),
            counterexample_class=search.counterexample_class,
            boxes=search.spent,
            counterexample_points=None if points is None else points.float().cpu(),
            counterexample_moves=None if search.moves is None else search.moves.cpu(),
        )

    def _start(self, cloud: Tensor) -> _Search:
        """Try a spread of parameters first: most objects that can be refuted are, for the price of a few boxes."""
        self.prepare(len(cloud))
        cloud = cloud.to(self.device, torch.float64)
        logits = self._real_logits(cloud[None])
        label = int(logits.argmax())
        rivals = np.arange(logits.shape[1])[None] != label
        root = Boxes(self.low[None], self.high[None], rivals, np.array([self.always_exact]))
        search = _Search(cloud, label, root, float(np.abs([self.low, self.high]).max()))
        tries = self._first_tries()
        self._check_geometry(cloud, tries)
        self._check_translation(cloud, tries)
        self._consider(search, tries, self._leads(search, tries))
        if not self._finished(search):
            zero = np.zeros((1, len(self.low)))
            at_zero = self.margins.over(_objects([search]), np.zeros(1, np.int64), root._replace(low=zero, high=zero))
            real = self._real_logits(self.question.deformation(cloud, zero))
            assumptions.check_bounds(at_zero.margins[0], real[0].numpy(), label)
            if not self.always_exact:
                search.coarseness = float(logits[0].topk(2).values.diff().abs()) - float(at_zero.margins.min())
        return search

    def _real_logits(self, clouds: Tensor) -> Tensor:
        """Of the network as it was given, in float32."""
        clouds = clouds.float()
        return self.pointnet.as_logits(torch.from_numpy(self.classifier.plain_logits(clouds)), clouds)

    def _check_translation(self, cloud: Tensor, tries: np.ndarray) -> None:
        if not self.classifier.ours:
            clouds = torch.cat([cloud[None], self.question.deformation(cloud, tries[-_COMPARED:])]).float()
            with _explained():
                translated = self.margins.fused(clouds).cpu().numpy()
                assumptions.check_translation(translated, self._real_logits(clouds).numpy())

    def _first_tries(self) -> np.ndarray:
        if not self.question.ranges:
            return self.low[None]
        count = len(self.low)
        spread = torch.quasirandom.SobolEngine(count).draw(16 * 2**count, dtype=torch.float64).numpy()
        tries = self.low + np.concatenate([spread, self.margins.corners]) * (self.high - self.low)
        if self.question.tolerance:
            tries = np.concatenate([tries * scale for scale in (1, 1 / 4, 1 / 16)])
        return tries.clip(self.low, self.high)

    def _check_geometry(self, cloud: Tensor, tries: np.ndarray) -> None:
        deformation = self.question.deformation
        reach = torch.tensor(np.maximum(-self.low, self.high)[None], device=self.device)
        assumptions.check_curvature(
            deformation, cloud, tries, lambda: derivative_bounds(deformation, cloud[None], reach)
        )

    def _round(self, searches: list[_Search]) -> None:
        turns = [self._take_turn(search) for search in searches]
        boxes, owners = Boxes.joined(turns), np.repeat(np.arange(len(searches)), [len(turn.low) for turn in turns])
        objects = _objects(searches)
        bounds = self.margins.over(objects, owners, boxes, self.question.jitter)
        rivals = ~(bounds.margins > 0)  # A NaN proves nothing.
        failed = np.flatnonzero(rivals.any(1))
        if not len(failed):
            return
        boxes, owners = boxes._replace(rivals=rivals).rows(failed), owners[failed]
        bounds = BoxBounds(*(column[failed] for column in bounds))
        # Each box that is not proved is tried at its worst corner and at its centre, and then cut.
        tries = np.stack([bounds.worst_corner, (boxes.low + boxes.high) / 2], 1)
        leads = self._leads_at(objects, owners.repeat(2), tries.reshape(-1, len(self.low))).reshape(-1, 2)
        pieces, parents = _cut(boxes, bounds, leads, np.array([search.coarseness for search in searches])[owners])
        for position, search in enumerate(searches):
            search.open = Boxes.joined([search.open, pieces.rows(owners[parents] == position)]).within(search.reach)
            own = owners == position
            self._consider(search, tries[own].reshape(-1, len(self.low)), leads[own].ravel())

    def _take_turn(self, search: _Search) -> Boxes:
        order = np.argsort(search.open.distances(), kind="stable")
        count = min(_TURN, self.question.budget - search.spent)
        turn, search.open = search.open.rows(order[:count]), search.open.rows(order[count:])
        search.spent += len(turn.low)
        return turn

    def _leads(self, search: _Search, parameters: np.ndarray) -> np.ndarray:
        return self._leads_at(_objects([search]), np.zeros(len(parameters), np.int64), parameters)

    def _leads_at(self, objects: Objects, owners: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """The most that a box around these parameters can prove. Below −_CLEAR, they are an obstacle."""
        if not self.question.jitter:
            return self.margins.at(objects, owners, parameters)
        leads = self.margins.proved_at(objects, owners, parameters, self.question.jitter)
        return np.where(leads > 0, leads, leads - 2 * _CLEAR)

    def _consider(self, search: _Search, tries: np.ndarray, leads: np.ndarray) -> None:
        """Keep the nearest obstacle among `tries`. Without jitter, the original network must confirm it."""
        tolerance, losing = self.question.tolerance, tries[leads < -_CLEAR]
        if not len(losing):
            return
        nearest, step = losing[np.abs(losing).max(1).argmin()], 1.0
        while tolerance and step * np.abs(nearest).max() > tolerance / 4:  # Close in on it along the ray from zero.
            ray = nearest * (1 - step * np.arange(16, -1, -1) / 16)[:, None]
            losing = ray[self._leads(search, ray) < -_CLEAR]
            nearest = losing[0] if len(losing) else nearest
            step /= 16
        size = float(np.abs(nearest).max())
        if search.obstacle is not None and size >= np.abs(search.obstacle).max():
            return
        if self.question.jitter or self._confirm(search, nearest):
            search.obstacle = nearest
            if tolerance:
                search.reach = max(0.0, size - 0.99 * tolerance)
                search.open = search.open.within(search.reach or -1.0)

    def _confirm(self, search: _Search, parameters: np.ndarray, moves: Tensor | None = None) -> bool:
        """Keep these as the counterexample, if the original network gives another class there."""
        cloud = self.question.deformation(search.cloud, parameters[None])
        logits = self._real_logits(cloud if moves is None else cloud + moves)[0]
        answer = int(logits.argmax())
        if answer == search.label or (moves is not None and logits[answer] - logits[search.label] < _CLEAR):
            return False
        search.counterexample, search.counterexample_class, search.moves = parameters, answer, moves
        return True

    def _attack(self, search: _Search, obstacle: np.ndarray) -> None:
        """Move the points inside their balls: where the bounds failed, and where the deformation alone does worst."""
        tries = self._first_tries()
        leads = self.margins.at(_objects([search]), np.zeros(len(tries), np.int64), tries)
        for parameters in [obstacle, *(own for own in tries[leads.argsort()[:2]] if (own != obstacle).any())]:
            cloud = self.question.deformation(search.cloud, parameters[None])
            [moves] = worst_moves(self.margins.network, cloud, search.label, self.question.jitter)
            if self._confirm(search, parameters, moves):
                return


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise WarpcertError(f"verify cannot bound a network with {error}; use certify, which takes any") from error


def _objects(searches: list[_Search]) -> Objects:
    clouds = torch.stack([search.cloud for search in searches])
    return Objects(clouds, torch.tensor([search.label for search in searches], device=clouds.device))


def _cut(boxes: Boxes, bounds: BoxBounds, leads: np.ndarray, coarseness: np.ndarray) -> tuple[Boxes, np.ndarray]:
    """Into as many pieces as each bound's shortfall asks for, in float64 where float32's rounding hides the lead."""
    lead = leads.min(1)
    lost = np.nan_to_num(lead - bounds.margins.min(1) - np.where(boxes.exact, 0, coarseness), nan=np.inf)
    exact = boxes.exact | (lead < 1.5 * coarseness) | ((boxes.high - boxes.low).max(1) < 1e-4)
    # Where the lead all but vanishes the trouble is local, and a fine cut of the whole box would be wasted.
    room = np.maximum(lead, leads.mean(1) / 2) - np.where(exact, 0, coarseness)
    shortfall = np.where(lead > 0, lost / np.maximum(room, 1e-12), 2.0 ** boxes.low.shape[1])
    return boxes._replace(exact=exact).split(shortfall, bounds.sensitivity)


def verify(
    model: nn.Module,
    cloud: Any,
    deformation: str | Deformation | None = None,
    bound: Any = None,
    *,
    jitter: float | str | None = None,
    tolerance: float | str = DEFAULT_TOLERANCE,
    budget: int = DEFAULT_BUDGET,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    precision: str = "auto",
) -> Verdict:
    """Prove that the network itself keeps its class over a range of parameters, or find some where it does not.

    Args:
        model: A PointNet without T-Net: from `load_model` or `train`, or any module that computes one.
        cloud: A `Cloud`, or a tensor or array (points, 3), which is taken as it is.
        deformation: As for `smoothing_for`, with up to four parameters. With `jitter` it may be left out.
        bound: A number b for ±b, or a tuple `(low, high)`, for every parameter; or a list with one of those for each
            parameter or part. Without it, the robust radius is found.
        jitter: How far every point may also move, after the deformation.
        tolerance: How tightly to enclose that radius.
        budget: The most boxes to spend before answering `unknown`.
        device: Where to compute. Default: a GPU, if there is one.
        batch_size: Boxes bounded at once.
        precision: `auto` uses float64 only where float32 is too coarse; `float64` always does.
    """
    question = Question.of(deformation, bound, tolerance, budget, jitter)
    verifier = Verifier(model, question, device, batch_size, precision)
    points = as_cloud(cloud).points
    assumptions.check_scale(points, verifier.classifier.card, on_purpose=isinstance(cloud, Cloud))
    return next(verifier.run([points]))
