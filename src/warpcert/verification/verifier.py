"""Branch and bound over a deformation's parameters, with boxes batched across objects."""

import copy
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from warpcert.data import as_cloud
from warpcert.data.axes import from_z_up
from warpcert.deformations import Deformation
from warpcert.errors import WarpcertError, look_up, require_between
from warpcert.models import as_network
from warpcert.models.pointnet import PointNet
from warpcert.ops.devices import choose_device, true_float32
from warpcert.ops.fused import fuse
from warpcert.ops.workers import map_batches
from warpcert.verification.boxes import Boxes
from warpcert.verification.derivatives import derivative_bounds
from warpcert.verification.propagation import Bounder
from warpcert.verification.question import DEFAULT_BUDGET, DEFAULT_TOLERANCE, Question, Verdict

MAX_POINTS = 4096
#: Boxes that one object offers to a round. It is fixed, so that a verdict does not depend on the other objects.
_TURN = 64
#: A counterexample must lose by this much, so that it stays one however the network's sums are ordered.
_CLEAR = 1e-4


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
        network = as_network(model)
        if type(network) is not PointNet:
            name = "a network of your own" if network.architecture == "foreign" else network.architecture
            raise WarpcertError(
                f"verify handles PointNets without T-Net, not {name}; use certify, which takes any network"
            )
        if batch_size is not None:
            require_between("batch_size", batch_size, 1, 2**24)
        self.question, self.device, self.batch_size = question, choose_device(device), batch_size
        self.always_exact = look_up(
            "precision for verify", precision, {"auto": False, "float32": False, "float64": True}
        )
        self.network = copy.deepcopy(network).to(self.device).float().eval().requires_grad_(False)
        self.fast = fuse(self.network, torch.float32)
        self.bounders = {
            exact: Bounder(self.network, torch.float64 if exact else torch.float32) for exact in (False, True)
        }
        self.low, self.high = np.array(question.ranges).T
        self.corners = torch.tensor(list(itertools.product((False, True), repeat=len(self.low))), device=self.device)

    def check_size(self, points: int) -> None:
        require_between("the number of points for verify", points, 1, MAX_POINTS)

    def run(self, clouds: Iterable[Tensor]) -> Iterator[Verdict]:
        """A verdict for each cloud, in order. The clouds must be of one size."""
        waiting, started = iter(clouds), deque[_Search]()
        width = 4 * torch.get_num_threads() if self.device.type == "cpu" else 256
        while True:
            with true_float32(self.device), torch.inference_mode():
                active = [search for search in started if not self._finished(search)]
                for cloud in itertools.islice(waiting, min(width - len(active), 4096 - len(started))):
                    started.append(self._start(cloud))
                    active += [started[-1]] * (not self._finished(started[-1]))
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
        bound = float(search.open.distances().min(initial=search.reach))
        points = None if found is None else self.question.deformation(search.cloud, found).float().cpu()
        counterexample = None if found is None else found.tolist()
        return Verdict(
            status,
            search.label,
            self.question.ranges,
            bound,
            counterexample,
            search.counterexample_class,
            search.spent,
            points,
        )

    def _start(self, cloud: Tensor) -> _Search:
        """Try a spread of parameters first: most objects that can be refuted are, for the price of a few boxes."""
        self.check_size(len(cloud))
        cloud = cloud.to(self.device, torch.float64)
        logits = self.network(cloud.float()[None])[0]
        if not logits.isfinite().all():
            raise WarpcertError("the model returns NaN logits; check its weights and the scale of the clouds")
        label = int(logits.argmax())
        rivals = np.arange(len(logits))[None] != label
        root = Boxes(self.low[None], self.high[None], rivals, np.array([self.always_exact]))
        search = _Search(cloud, label, root, float(np.abs(self.question.ranges).max()))
        count = len(self.low)
        spread = torch.quasirandom.SobolEngine(count).draw(16 * 2**count, dtype=torch.float64).numpy()
        tries = self.low + np.concatenate([spread, self.corners.cpu().numpy()]) * (self.high - self.low)
        if self.question.tolerance:
            tries = np.concatenate([tries * scale for scale in (1, 1 / 4, 1 / 16)])
        tries = tries.clip(self.low, self.high)
        self._consider(search, tries, self._margins([search], np.zeros(len(tries), np.int64), tries))
        if not self._finished(search) and not self.always_exact:
            zero = np.zeros((1, count))
            bound, _, _ = self._bounds([search], np.zeros(1, np.int64), root._replace(low=zero, high=zero))
            search.coarseness = float(logits.topk(2).values.diff().abs()) - float(bound.min())
        return search

    def _round(self, searches: list[_Search]) -> None:
        turns = []
        for search in searches:
            order = np.argsort(search.open.distances(), kind="stable")
            count = min(_TURN, self.question.budget - search.spent)
            turns.append(search.open.rows(order[:count]))
            search.open, search.spent = search.open.rows(order[count:]), search.spent + len(turns[-1].low)
        boxes, owners = Boxes.joined(turns), np.repeat(np.arange(len(searches)), [len(turn.low) for turn in turns])
        bounds, worst_corner, sensitivity = self._bounds(searches, owners, boxes)
        rivals = ~(bounds > 0)  # A NaN proves nothing.
        failed = np.flatnonzero(rivals.any(1))
        if not len(failed):
            return
        boxes, owners = boxes._replace(rivals=rivals).rows(failed), owners[failed]
        tries = np.stack([worst_corner[failed], (boxes.low + boxes.high) / 2], 1)
        margins = self._margins(searches, owners.repeat(2), tries.reshape(-1, tries.shape[2])).reshape(-1, 2)
        margin, coarseness = margins.min(1), np.array([search.coarseness for search in searches])[owners]
        rounding = np.where(boxes.exact, 0, coarseness)
        lost = np.nan_to_num(margin - bounds[failed].min(1) - rounding, nan=np.inf)
        exact = boxes.exact | (margin < 1.5 * coarseness) | ((boxes.high - boxes.low).max(1) < 1e-4)
        # Where the margin all but vanishes the trouble is local, and a fine cut of the whole box would be wasted.
        room = np.maximum(margin, margins.mean(1) / 2) - np.where(exact, 0, coarseness)
        shortfall = np.where(margin > 0, lost / np.maximum(room, 1e-12), 2.0 ** len(self.low))
        pieces, parents = boxes._replace(exact=exact).split(shortfall, sensitivity[failed])
        for position, search in enumerate(searches):
            search.open = Boxes.joined([search.open, pieces.rows(owners[parents] == position)]).within(search.reach)
            own = owners == position
            self._consider(search, tries[own].reshape(-1, tries.shape[2]), margins[own].ravel())

    def _consider(self, search: _Search, tries: np.ndarray, margins: np.ndarray) -> None:
        """Keep the nearest counterexample among `tries`, once the original network confirms it."""
        tolerance = self.question.tolerance
        losing = tries[margins < -_CLEAR]
        if not len(losing):
            return
        nearest = losing[np.abs(losing).max(1).argmin()]
        step = 1.0
        while tolerance and step * np.abs(nearest).max() > tolerance / 4:  # Close in on it along the ray from zero.
            ray = nearest * (1 - step * np.arange(16, -1, -1) / 16)[:, None]
            losing = ray[self._margins([search], np.zeros(len(ray), np.int64), ray) < -_CLEAR]
            nearest, step = losing[0] if len(losing) else nearest, step / 16
        size = float(np.abs(nearest).max())
        if search.counterexample is not None and size >= np.abs(search.counterexample).max():
            return
        answer = int(self.network(self.question.deformation(search.cloud, nearest).float()[None]).argmax())
        if answer != search.label:
            search.counterexample, search.counterexample_class = nearest, answer
            if tolerance:
                search.reach = max(0.0, size - 0.99 * tolerance)
                search.open = search.open.within(search.reach or -1.0)

    def _margins(self, searches: list[_Search], owners: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """The label's lead at these parameters, in plain float32."""
        clouds, labels = self._stacked(searches)

        def lead(owners: Tensor, parameters: Tensor) -> Tensor:
            logits, own = self.fast(self.question.deformation(clouds[owners], parameters).float()), labels[owners, None]
            return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).amax(1)

        batch = max(1, 2**14 // clouds.shape[1]) * (1 if self.device.type == "cpu" else 16)
        return torch.cat(map_batches(lead, batch, *self._on_device(owners, parameters))).double().cpu().numpy()

    def _bounds(self, searches: list[_Search], owners: np.ndarray, boxes: Boxes) -> list[np.ndarray]:
        """For each box: a bound on each margin, the worst corner, and how fast each parameter moves the points."""
        clouds, labels = self._stacked(searches)
        results = [np.empty(boxes.rivals.shape), np.empty(boxes.low.shape), np.empty(boxes.low.shape)]
        batch = self.batch_size or max(
            1, (2**14 if self.device.type == "cpu" else 2**18) // (clouds.shape[1] * len(self.corners))
        )
        for exact, bounder in self.bounders.items():
            if len(rows := np.flatnonzero(boxes.exact == exact)):
                columns = self._on_device(owners[rows], *boxes.rows(rows)[:3])
                batches = map_batches(partial(self._bound, bounder, clouds, labels), batch, *columns)
                for result, parts in zip(results, zip(*batches)):
                    result[rows] = torch.cat(parts).cpu().numpy()
        return results

    def _bound(
        self,
        bounder: Bounder,
        clouds: Tensor,
        labels: Tensor,
        owners: Tensor,
        low: Tensor,
        high: Tensor,
        rivals: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        deformation, clouds = self.question.deformation, clouds[owners]
        corners = torch.where(self.corners, high[:, None], low[:, None])
        first, second, rounding = derivative_bounds(deformation, clouds, torch.maximum(-low, high))
        radius = rounding + (second * ((high - low) ** 2 / 8)[:, None, None]).sum(-1)
        deformed, radius = (
            from_z_up(deformation(clouds[:, None], corners), self.network.card.up),
            from_z_up(radius, self.network.card.up).abs(),
        )
        at_corners = torch.full((*rivals.shape, len(self.corners)), torch.inf, dtype=bounder.dtype, device=self.device)
        at_corners[rivals] = bounder.margins(bounder.features(deformed, radius), labels[owners], rivals.nonzero())
        worst = corners[torch.arange(len(corners), device=self.device), at_corners.amin(1).argmin(1)]
        return at_corners.amin(2), worst, first.norm(dim=2).mean(1) + 1e-9

    def _stacked(self, searches: list[_Search]) -> tuple[Tensor, Tensor]:
        labels = torch.tensor([search.label for search in searches], device=self.device)
        return torch.stack([search.cloud for search in searches]), labels

    def _on_device(self, *arrays: np.ndarray) -> list[Tensor]:
        return [torch.from_numpy(array).to(self.device) for array in arrays]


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
    """Prove that the network itself keeps its class for all parameters within `bound`, or find some where it does not.

    `bound` is a number, a `(low, high)` pair, or a list with one of those for each parameter. Without it, the robust
    radius is enclosed to within `tolerance`.
    """
    verifier = Verifier(model, Question.of(deformation, bound, tolerance, budget), device, batch_size, precision)
    return next(verifier.run([as_cloud(cloud).points]))
