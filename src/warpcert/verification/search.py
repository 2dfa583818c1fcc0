"""Branch and bound over a deformation's parameters, with boxes batched across objects."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from warpcert import assumptions
from warpcert.data.cloud import Cloud, as_cloud
from warpcert.deformations import Deformation
from warpcert.errors import look_up, require_between
from warpcert.inference.batching import checked_batch_size
from warpcert.models import as_network
from warpcert.ops.devices import choose_device, true_float32
from warpcert.verification.boxes import Boxes
from warpcert.verification.derivatives import derivative_bounds
from warpcert.verification.margins import BoxBounds, Margins, Objects
from warpcert.verification.question import DEFAULT_BUDGET, DEFAULT_TOLERANCE, Question, Verdict

MAX_POINTS = 4096
#: Boxes that one object offers to a round. It is fixed, so that a verdict does not depend on the other objects.
_TURN = 64
#: A counterexample must lose by this much, so that it stays one however the network's sums are ordered.
_CLEAR = 1e-4
_MOST_STARTED = 4096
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
    spent: int = 0


class Verifier:
    def __init__(
        self,
        model: nn.Module,
        question: Question,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        precision: str = "auto",
    ) -> None:
        self.question, self.device = question, choose_device(device)
        self.always_exact = look_up("precision for verify", precision, _ALWAYS_EXACT)
        network = assumptions.verifiable(as_network(model))
        self.margins = Margins(network, question.deformation, self.device, checked_batch_size(batch_size))
        self.low, self.high = np.array(question.ranges).T

    def check_size(self, points: int) -> None:
        require_between("the number of points for verify", points, 1, MAX_POINTS)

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
        refuted = search.counterexample is not None and self.question.tolerance is None
        return refuted or not len(search.open.low) or search.spent >= self.question.budget

    def _verdict(self, search: _Search) -> Verdict:
        found, undecided = search.counterexample, len(search.open.low) > 0
        status: Any = "unknown" if undecided else "proved"
        if found is not None and (self.question.tolerance is None or not undecided):
            status = "refuted"
        points = None if found is None else self.question.deformation(search.cloud, found).float().cpu()
        return Verdict(
            status=status,
            prediction=search.label,
            ranges=self.question.ranges,
            proved_bound=float(search.open.distances().min(initial=search.reach)),
            counterexample=None if found is None else found.tolist(),
            counterexample_class=search.counterexample_class,
            boxes=search.spent,
            counterexample_points=points,
        )

    def _start(self, cloud: Tensor) -> _Search:
        """Try a spread of parameters first: most objects that can be refuted are, for the price of a few boxes."""
        self.check_size(len(cloud))
        cloud = cloud.to(self.device, torch.float64)
        logits = self.margins.logits(cloud)
        label = int(logits.argmax())
        rivals = np.arange(logits.shape[1])[None] != label
        root = Boxes(self.low[None], self.high[None], rivals, np.array([self.always_exact]))
        search = _Search(cloud, label, root, float(np.abs(self.question.ranges).max()))
        tries = self._first_tries()
        self._check_geometry(cloud, tries)
        self._consider(search, tries, self._leads(search, tries))
        if not self._finished(search):
            zero = np.zeros((1, len(self.low)))
            at_zero = self.margins.over(_objects([search]), np.zeros(1, np.int64), root._replace(low=zero, high=zero))
            assumptions.check_bounds(at_zero.margins[0], self.margins.logits(cloud, zero)[0].cpu().numpy(), label)
            if not self.always_exact:
                search.coarseness = float(logits[0].topk(2).values.diff().abs()) - float(at_zero.margins.min())
        return search

    def _first_tries(self) -> np.ndarray:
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
        bounds = self.margins.over(objects, owners, boxes)
        rivals = ~(bounds.margins > 0)  # A NaN proves nothing.
        failed = np.flatnonzero(rivals.any(1))
        if not len(failed):
            return
        boxes, owners = boxes._replace(rivals=rivals).rows(failed), owners[failed]
        bounds = BoxBounds(*(column[failed] for column in bounds))
        # Each box that is not proved is tried at its worst corner and at its centre, and then cut.
        tries = np.stack([bounds.worst_corner, (boxes.low + boxes.high) / 2], 1)
        leads = self.margins.at(objects, owners.repeat(2), tries.reshape(-1, len(self.low))).reshape(-1, 2)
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
        return self.margins.at(_objects([search]), np.zeros(len(parameters), np.int64), parameters)

    def _consider(self, search: _Search, tries: np.ndarray, leads: np.ndarray) -> None:
        """Keep the nearest counterexample among `tries`, once the original network confirms it."""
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
        if search.counterexample is not None and size >= np.abs(search.counterexample).max():
            return
        answer = int(self.margins.logits(search.cloud, nearest[None]).argmax())
        if answer != search.label:
            search.counterexample, search.counterexample_class = nearest, answer
            if tolerance:
                search.reach = max(0.0, size - 0.99 * tolerance)
                search.open = search.open.within(search.reach or -1.0)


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
    deformation: str | Deformation,
    bound: Any = None,
    *,
    tolerance: float | str = DEFAULT_TOLERANCE,
    budget: int = DEFAULT_BUDGET,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    precision: str = "auto",
) -> Verdict:
    """Prove that the network itself keeps its class over a range of parameters, or find some where it does not.

    Args:
        model: A PointNet without T-Net, from `load_model` or `train`.
        cloud: A `Cloud`, or a tensor or array (points, 3), which is taken as it is.
        deformation: As for `smoothing_for`, with up to four parameters.
        bound: A number b for ±b, or a tuple `(low, high)`, for every parameter; or a list with one of those for each
            parameter or part. Without it, the robust radius is found.
        tolerance: How tightly to enclose that radius.
        budget: The most boxes to spend before answering `unknown`.
        device: Where to compute. Default: a GPU, if there is one.
        batch_size: Boxes bounded at once.
        precision: `auto` uses float64 only where float32 is too coarse; `float64` always does.
    """
    verifier = Verifier(model, Question.of(deformation, bound, tolerance, budget), device, batch_size, precision)
    points = as_cloud(cloud).points
    assumptions.check_scale(points, verifier.margins.network.card, on_purpose=isinstance(cloud, Cloud))
    return next(verifier.run([points]))
