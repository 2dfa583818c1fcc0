"""A network made ready to vote on a device."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from warpcert import assumptions
from warpcert.checkpoints.graph import Unreadable, read_pointnet
from warpcert.errors import WarpcertError, first_line, look_up
from warpcert.inference.audit import Audit, Request
from warpcert.inference.backends import Autocast, Backend, Fused, Reference, UsersReference
from warpcert.inference.batching import Batcher
from warpcert.inference.pruning import Pruning
from warpcert.inference.translated import Translated
from warpcert.models import Network, as_network
from warpcert.models.architectures import alterations
from warpcert.models.folded import FoldedPointNet
from warpcert.models.foreign import ForeignNetwork, in_eval_mode
from warpcert.models.identity import model_hash, traits_of
from warpcert.ops.devices import choose_device, inference_dtype, true_float32

Group = TypeVar("Group")
Result = TypeVar("Result")
#: The clouds at some rows of a request, on the device.
CloudsAt = Callable[[np.ndarray], Tensor]
#: From each draw's object (numbered within the group), the draws' keys and their clouds, to each draw's vote.
Vote = Callable[[np.ndarray, np.ndarray, CloudsAt], np.ndarray]
_PRECISIONS = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Identity(NamedTuple):
    hash: str
    #: Digests of the logits on probe clouds. Machines round those differently, so they cannot go into the hash.
    behaviour: tuple[float, ...]


class Classifier:
    """Our own networks are copied, so later changes to the model do not reach it. Others are run in place."""

    def __init__(
        self,
        model: nn.Module,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        precision: str = "auto",
    ) -> None:
        network, self.device = as_network(model), choose_device(device)
        # With a hook or a changed attribute, one of our architectures is a module like any other.
        self.ours = not alterations(network)
        if self.ours or not _is_ready(network, self.device):
            network = copy.deepcopy(network).to(self.device).float()
        if self.ours:
            network.eval().requires_grad_(False)
        self.network, self.card = network, network.card
        self.batcher = Batcher(network, self.device, batch_size, thread_safe=self.ours)
        self.reference = (Reference if self.ours else UsersReference)(network, self.batcher)
        self.dtype = look_up("precision", precision, _PRECISIONS)
        if self.dtype == torch.float16 and self.device.type == "cpu":
            raise WarpcertError("float16 is for GPUs; on a CPU the precision is auto, float32 or bfloat16")
        # Each of these is by the number of points, since a user's network may be another for each.
        self._backends: dict[int, list[Backend]] = {}
        self._pointnets: dict[int, FoldedPointNet] = {}
        self.pruning = Pruning(wanted=precision == "auto" and self.device.type == "cpu")
        #: While the device votes on one group of objects, the host can prepare and count another.
        self.groups_at_once = 2 if self.ours and self.device.type != "cpu" else 1
        self._probed: dict[int, np.ndarray] = {}
        self._identities: dict[int, Identity] = {}
        #: Told how many draws each request had.
        self.on_votes: Callable[[int], None] = lambda count: None

    def _shortcuts(self, network: Network, batcher: Batcher) -> list[Backend]:
        """For one of warpcert's networks, from the fastest to the most exact."""
        reduced = self.dtype or inference_dtype(self.device)
        return [Fused(network, batcher, own) for own in (reduced, torch.float32) if own]

    def backends(self, points: int) -> list[Backend]:
        """The shortcuts, then the reference."""
        if points not in self._backends:
            self._backends[points] = self._backends_at(points)
        return self._backends[points]

    def _fastest_first(self, points: int, draws: int) -> list[Backend]:
        return (
            [self.reference] if self.reference.random else self.pruning.added_to(self.backends(points), points, draws)
        )

    def _backends_at(self, points: int) -> list[Backend]:
        if self.dtype == torch.float32:
            return [self.reference]
        if self.ours:
            return [*self._shortcuts(self.network, self.batcher), self.reference]
        if isinstance(self.network, ForeignNetwork):
            with suppress(Unreadable):
                pointnet = self.pointnet(points)
                twin = pointnet.network(self.device)
                batcher = Batcher(twin, self.device, self.batcher.batch_size, thread_safe=True)
                return [*self._shortcuts(twin, batcher), Translated(twin, batcher, pointnet, self.reference)]
        # How any other module takes rounding cannot be known, so it gets 16 bits only on request.
        return [Autocast(self.network, self.batcher, self.dtype), self.reference] if self.dtype else [self.reference]

    def pointnet(self, points: int) -> FoldedPointNet:
        """What the network computes on clouds of this size, if that is a PointNet. Otherwise it is refused."""
        if points not in self._pointnets:
            if isinstance(self.network, ForeignNetwork):
                self._pointnets[points] = self._read(self.network, points)
            else:
                self._pointnets[points] = FoldedPointNet.of(assumptions.verifiable(self.network))
        return self._pointnets[points]

    def _read(self, network: ForeignNetwork, points: int) -> FoldedPointNet:
        outputs = torch.from_numpy(self.probe_logits(points))
        if self.reference.random:
            raise Unreadable("random operations, such as dropout that is left on")
        clouds = assumptions.probe_clouds(points, len(outputs), self.card.features).to(self.device)
        with self._running():
            pointnet = read_pointnet(network, clouds)
            translated = pointnet.network(self.device)(clouds)
            assumptions.check_translation(translated.cpu().numpy(), pointnet.as_logits(outputs, clouds).numpy())
        return pointnet

    def probe_logits(self, points: int) -> np.ndarray:
        """On fixed clouds of this size. The first call refuses a network that does not run, or voids the proof."""
        if points not in self._probed:
            logits = self.plain_logits(assumptions.probe_clouds(points, 1 if self.ours else 8, self.card.features))
            if self.card.classes and len(self.card.classes) != logits.shape[1]:
                raise WarpcertError(
                    f"the model has {logits.shape[1]} classes, but {len(self.card.classes)} class names"
                )
            self._probed[points] = logits
        return self._probed[points]

    def classes(self, points: int) -> int:
        return self.probe_logits(points).shape[1]

    def identity(self, points: int) -> Identity:
        """What results are about. warpcert's own networks need no probe: their hash says it all."""
        if points not in self._identities:
            self._identities[points] = (
                Identity(model_hash(self.network, {}), ()) if self.ours else self._identity_by_probing(points)
            )
        return self._identities[points]

    def _identity_by_probing(self, points: int) -> Identity:
        logits = np.nan_to_num(self.probe_logits(points), neginf=0)
        digests = logits @ np.cos(np.outer(np.arange(logits.shape[1]), [1, 2]))
        behaviour = tuple(float(f"{digest:.6g}") for digest in digests.ravel())
        if self.reference.random and self.device.type != "cpu":  # Other generators draw other numbers.
            behaviour = ()
        # What changes as the network runs, such as a counter or its last features, is not what it is.
        traits = []
        for scale in (1, 0.5):
            self.plain_logits(scale * assumptions.probe_clouds(points, 1, self.card.features))
            traits.append(traits_of(self.network).items())
        return Identity(model_hash(self.network, dict(traits[0] & traits[1])), behaviour)

    def plain_logits(self, clouds: Tensor, keys: Sequence[int] | None = None) -> np.ndarray:
        """From the network as it was given. `keys` seed one that is random; by default they count the clouds."""
        rows, seeds = np.arange(len(clouds)), np.arange(len(clouds)) if keys is None else np.array(keys)
        with self._running():
            return self._logits(clouds.shape[1], seeds, lambda rows: clouds[rows].to(self.device), self.reference, rows)

    def rough_logits(self, clouds: Tensor, keys: np.ndarray, draws: int) -> np.ndarray:
        """From the fastest backend for a job of `draws`, under no audit: enough to steer a search, and no evidence."""
        points = clouds.shape[1]
        self.probe_logits(points)
        backend = self._fastest_first(points, draws)[0]
        with self._running():
            logits = self._logits(
                points, keys, lambda rows: clouds[rows].to(self.device), backend, np.arange(len(keys))
            )
        return logits if np.isfinite(logits.max(1)).all() else self.plain_logits(clouds, keys.tolist())

    def __call__(self, clouds: Tensor) -> np.ndarray:
        """The class of each cloud in (batch, points, 3), audited as if they were one object's draws."""
        owners, keys = np.zeros(len(clouds), np.int64), np.arange(len(clouds)) << 32

        def classify(objects: Sequence[int], vote: Vote) -> list[np.ndarray]:
            return [vote(owners, keys, lambda rows: clouds[rows].to(self.device))]

        return self.audited(classify, 1, clouds.shape[1], len(clouds))[0][0]

    def audited(
        self, procedure: Callable[[Sequence[int], Vote], list[Result]], objects: int, points: int, draws: int
    ) -> list[tuple[Result, str]]:
        """Run `procedure` on a group of objects, and again, more exactly, on those that fail their audit.

        Each gets about `draws` draws. Returns each one's result, and the lowest precision that its votes were allowed.
        """
        self.probe_logits(points)
        results: dict[int, tuple[Result, str]] = {}
        waiting, backends = list(range(objects)), self._fastest_first(points, draws)
        while waiting:
            if self.reference.random:  # No shortcut would draw the same numbers.
                backends = [self.reference]
            audit = Audit(backends, len(waiting))
            with self._running():
                found = procedure(waiting, partial(self._vote, audit, points))
            for place, number in enumerate(waiting):
                results[number] = found[place], audit.precision(place)
            waiting, backends = [number for number, failed in zip(waiting, audit.failed) if failed], backends[1:]
        return [results[number] for number in range(objects)]

    def map_groups(self, function: Callable[[Group], Result], groups: Iterable[Group]) -> Iterable[Result]:
        """`map`, for a function that calls `audited`."""
        if self.groups_at_once == 1:
            return map(function, groups)
        # The precision switches are global, so they are held here while the threads set and restore them.
        with true_float32(self.device), ThreadPoolExecutor(self.groups_at_once) as pool:
            return list(pool.map(function, groups))

    def _vote(self, audit: Audit, points: int, owners: np.ndarray, keys: np.ndarray, clouds: CloudsAt) -> np.ndarray:
        votes = audit.votes(Request(owners, keys, partial(self._logits, points, keys, clouds)))
        self.on_votes(len(votes))
        return votes

    def _logits(
        self, points: int, keys: np.ndarray, clouds_at: CloudsAt, backend: Backend, rows: np.ndarray
    ) -> np.ndarray:
        """A device's worth of clouds at a time, so that memory does not grow with the draws."""
        found = []
        while len(rows):
            some = rows[: backend.batcher.capacity(points)]
            try:
                found.append(self._run(backend, clouds_at(some), keys[some]))
                rows = rows[len(some) :]
            except torch.OutOfMemoryError:
                backend.batcher.shrink(points)
        return np.concatenate(found) if found[1:] else found[0]

    def _run(self, backend: Backend, clouds: Tensor, keys: np.ndarray) -> np.ndarray:
        assumptions.check_finite(clouds)
        if isinstance(backend, Reference):
            logits = backend.logits(clouds, keys)
            assumptions.check_logits(logits)
            return logits.cpu().numpy()
        try:
            return backend.logits(clouds, keys).cpu().numpy()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The audit trusts no NaN, and so passes these draws on.
            backend.report_drop(f"failed on some draws ({first_line(error)})")
            return np.full((len(clouds), self.classes(clouds.shape[1])), np.nan, np.float32)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with in_eval_mode(self.network), true_float32(self.device), torch.inference_mode():
            yield


def _is_ready(network: Network, device: torch.device) -> bool:
    tensors = [*network.parameters(), *network.buffers()]
    in_float32 = all(tensor.dtype == torch.float32 for tensor in tensors if tensor.is_floating_point())
    return in_float32 and all(tensor.device == device for tensor in tensors)
