"""What the proofs assume about the networks, deformations and clouds that users bring. Each check refuses or passes.

| a certificate assumes | checked by |
|:--|:--|
| Each draw is deformed by itself, and for the input guarantee, parameters add. | `check_deformation` |
| Each vote depends on its own draw alone. | `check_independent`, `check_repeatable` |
| A vote is the largest of real numbers. | `check_finite`, `check_logits` |
| The network gets what it was made for. | `check_scale` |
| A deformed scan has the certified rows. | `Frame.apply`, in `data/frame.py` |

| an exact proof assumes | checked by |
|:--|:--|
| The network is one that the bounds model. | `verifiable` or `checkpoints/graph`; `check_translation`, `check_bounds` |
| So is the deformation. | `check_curvature`, and `Majorant`, which has only the modelled operations |

Whether a fast path casts the network's own votes is measured on each object, in `inference/audit.py`.
"""

import logging
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from warpcert.checkpoints.graph import Unreadable
from warpcert.deformations import Deformation, is_built_in
from warpcert.errors import WarpcertError, first_line
from warpcert.features import NORMALS, WIDTHS, Features
from warpcert.models import Card, Network
from warpcert.models.architectures import alterations
from warpcert.models.pointnet import PointNet

log = logging.getLogger(__name__)

Forward = Callable[[Tensor], Tensor]
#: Parameters are tried up to this many σ, which is past any noise that is drawn and any radius that is earned.
_SIGMAS = (0.01, 1.0, 3.0, 8.0)
_TRIALS = 8
#: Shares of the logits' size: what rounding moves them by, and what it does if it also changes a nearest neighbour.
_ROUNDING, _NEIGHBOUR_SWAP = 1e-4, 2e-2
#: How many times larger or smaller than a unit object a cloud may be, deformation included.
_SCALE = 8.0


def probe_clouds(points: int, count: int, features: Features = ()) -> Tensor:
    """Seeded surfaces between a sphere and a box, of many proportions. Being fixed, they keep runs repeatable."""
    seeded = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float32, "device": "cpu"}
    directions = torch.randn(count, points, 3, **seeded)  # type: ignore[call-overload]
    roundness = torch.rand(count, 1, 1, **seeded)  # type: ignore[call-overload]
    proportions = 0.05 + 0.7 * torch.rand(count, 1, 3, **seeded)  # type: ignore[call-overload]
    size = torch.lerp(directions.abs().amax(2, keepdim=True), directions.norm(dim=2, keepdim=True), roundness)
    columns = [directions / size * proportions]
    for feature in features:
        values = torch.rand(count, points, WIDTHS[feature], **seeded)  # type: ignore[call-overload]
        columns.append(directions / directions.norm(dim=2, keepdim=True) if feature == NORMALS else values)
    return torch.cat(columns, 2)


def check_deformation(
    deformation: Deformation, sigmas: Iterable[float], cloud: Tensor | None = None, features: Features = ()
) -> None:
    """Try a user's deformation at each σ: on `cloud`, or on probe clouds, among clouds of other sizes."""
    if is_built_in(deformation):
        return
    own = probe_clouds(16, _TRIALS) if cloud is None else cloud[:, :3].expand(_TRIALS, -1, -1)
    clouds = torch.cat([own, 3 * own[:1] + 1, own[:1] / 3]).double()
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    size = deformation.size(clouds.shape[1])
    try:
        if deformation.additive and not _close(deformation(clouds, torch.zeros(len(clouds), size)), clouds):
            raise WarpcertError(f"{deformation.name} is declared additive, but zero parameters move the points")
        for sigma in sigmas:
            for scale in _SIGMAS:
                first, second = scale * sigma * draw(2, len(clouds), size).clamp(-1, 1)
                _check_one_by_one(deformation, clouds, first)
                if NORMALS in features:
                    _check_point_by_point(deformation, clouds, first)
                if deformation.additive:
                    _check_additive(deformation, clouds[:_TRIALS], first[:_TRIALS], second[:_TRIALS])
    except WarpcertError:
        raise
    except Exception as error:
        raise WarpcertError(f"{deformation.name} fails on a batch of clouds: {first_line(error)}") from error


def _check_one_by_one(deformation: Deformation, clouds: Tensor, parameters: Tensor) -> None:
    alone = torch.cat([deformation(*pair) for pair in zip(clouds.split(1), parameters.split(1))])
    if not _close(deformation(clouds, parameters), alone):
        raise WarpcertError(
            f"what {deformation.name} does to a cloud depends on the rest of its batch, or on chance, which voids the "
            "proof; reduce over a cloud's own points only, as in z.abs().amax(-1, keepdim=True)"
        )


def _check_point_by_point(deformation: Deformation, clouds: Tensor, parameters: Tensor) -> None:
    """Only then has it a Jacobian at each point."""
    alone = deformation(clouds[:, :, None], parameters[:, None])[:, :, 0]
    if not _close(deformation(clouds, parameters), alone):
        raise WarpcertError(f"{deformation.name} moves a point by what the others are, so normals cannot follow it")


def _check_additive(deformation: Deformation, clouds: Tensor, first: Tensor, second: Tensor) -> None:
    halfway = deformation(clouds, first)
    if not _close(deformation(halfway, second), deformation(clouds, first + second), halfway):
        raise WarpcertError(
            f"{deformation.name} is declared additive, but δ then ε differs from δ + ε, "
            f"for parameters up to {float(first.abs().max()):.3g} and coordinates up to {float(clouds.abs().max()):.3g}"
        )


def _close(a: Tensor, b: Tensor, *steps: Tensor) -> bool:
    """To the rounding of the largest coordinate that each cloud had on the way."""
    size = torch.cat([a, b, *steps], 1).nan_to_num(0, 0, 0).abs().amax((1, 2), keepdim=True)
    return bool((((a - b).abs() <= 1e-9 * size) | (a == b) | (a.isnan() & b.isnan())).all())


def check_finite(clouds: Tensor) -> None:
    """A fused ReLU would turn the NaN of an overflow into an ordinary zero."""
    if not clouds.sum().isfinite():
        raise WarpcertError("the noise took a cloud beyond float32's range; normalise the clouds, or lower σ")


def check_logits(logits: Tensor) -> None:
    """A class may be ruled out with −∞, as the logarithm of a softmax does."""
    if not logits.amax(1).isfinite().all():
        raise WarpcertError("the model returns infinite or NaN logits; check its weights, the clouds' scale, and σ")


def logits_differ(a: Tensor, b: Tensor, share: float = _NEIGHBOUR_SWAP) -> bool:
    size = torch.cat([a, b]).nan_to_num(0, 0, 0).abs().amax(1).view(2, -1).amax(0)
    return bool(((a - b).nan_to_num(0).abs().amax(1) > share * size + 1e-12).any())


def check_repeatable(forward: Forward, clouds: Tensor) -> None:
    """`forward` has seeded all the generators that warpcert knows."""
    first = forward(clouds)
    if any(logits_differ(forward(clouds), first, _ROUNDING) for _ in range(3)):
        raise WarpcertError(
            "the model gives other logits each time for the same clouds, which voids the proof; let it keep no state, "
            "and draw only from the global generators of torch, numpy.random or random, which warpcert seeds"
        )


def check_independent(forward: Forward, clouds: Tensor) -> None:
    """Every cloud of the batch must get the same logits among unlike clouds, and the same alone."""
    check_repeatable(forward, clouds)
    together, count = forward(clouds), len(clouds)
    shapes = probe_clouds(clouds.shape[1], count).repeat(1, 1, clouds.shape[2])[..., : clouds.shape[2]]
    unlike = 3 * shapes.to(clouds.device) * clouds.abs().max() + 1
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    for kept in order.tensor_split(min(2, count)):
        mixed = unlike.index_copy(0, kept.to(clouds.device), clouds[kept])
        _refuse_if(logits_differ(forward(mixed)[kept], together[kept], _ROUNDING))
    for row in {0, count - 1, *order[:_TRIALS].tolist()}:
        _refuse_if(logits_differ(forward(clouds[row, None]), together[row, None]))


def _refuse_if(dependent: bool) -> None:
    if dependent:
        raise WarpcertError(
            "the model's answer for a cloud depends on the rest of its batch, which voids the proof; look for batch "
            "norm without running statistics, a recurrent or attention layer without batch_first, or a batch-wide max"
        )


def check_scale(points: Tensor, card: Card, on_purpose: bool = False) -> None:
    """A model trained on unit objects answers nonsense in millimetres. `on_purpose`: normalising was turned off."""
    if not card.wants_normalising or not (card.normalization or card.layout):
        return
    points = points[:, :3]
    centre = points.mean(0)
    size, offset = float((points - centre).norm(dim=1).max()), float(centre.norm())
    if 1 / _SCALE < size < _SCALE and offset < _SCALE:
        return
    fault = f"the model takes objects of radius 1 at the origin, and this one has radius {size:.3g}, {offset:.3g} away"
    if card.normalization and not on_purpose:
        raise WarpcertError(f"{fault}; normalise the clouds with load_cloud, which also takes an array")
    log.warning(f"The answer may mean nothing: {fault}.")


def verifiable(network: Network) -> PointNet:
    """Of warpcert's own networks, the bounds model a plain PointNet, and nothing else."""
    faults = alterations(network)
    if type(network) is not PointNet:
        name = "a network of your own" if faults else network.architecture
        raise WarpcertError(f"verify handles PointNets without T-Net, not {name}; use certify, which takes any network")
    if network.pooling not in ("max", "mean"):
        faults.append(f"pooling = {network.pooling!r}, which is neither 'max' nor 'mean'")
    if faults:
        raise WarpcertError(f"verify cannot bound a PointNet with {faults[0]}; use certify, which takes any network")
    return network


def check_translation(translated: np.ndarray, real: np.ndarray) -> None:
    """The PointNet that was read from a network must have that network's margins on the same clouds."""
    errors = translated - real
    if not (np.ptp(errors, axis=1) <= 10 * _ROUNDING * np.ptp(real, axis=1) + _ROUNDING).all():
        raise Unreadable("logits other than those that its operations should give")


def check_bounds(bounds: np.ndarray, logits: np.ndarray, label: int) -> None:
    """The bound on each rival's margin at one point must lie under the margin that the real network has there."""
    excess = np.delete(bounds - (logits[label] - logits), label)
    if (excess > _ROUNDING * np.abs(logits).max()).any():
        raise WarpcertError("the network does not compute what its weights say, so verify cannot bound it; use certify")


def check_curvature(
    deformation: Deformation, cloud: Tensor, tries: np.ndarray, bounds: Callable[[], tuple[Tensor, Tensor, Tensor]]
) -> None:
    """A user's function, run on real numbers, must bend no more between `tries` than it did when run on bounds."""
    if is_built_in(deformation):
        return
    _, curvature, rounding = bounds()
    for axis in range(tries.shape[1]):
        low, middle, high = tries.copy(), tries.copy(), tries.copy()
        high[:, axis] = np.roll(tries[:, axis], 1)
        middle[:, axis] = (low[:, axis] + high[:, axis]) / 2
        ends = (deformation(cloud, low) + deformation(cloud, high)) / 2
        widths = torch.as_tensor(high - low, device=cloud.device)[:, axis, None, None]
        allowed = curvature[..., axis] * widths**2 / 8 + 4 * rounding + 1e-12 * (1 + ends.abs())
        if ((deformation(cloud, middle) - ends).abs() > allowed).any():
            raise WarpcertError(
                f"cannot bound {deformation.name}: it does other things to numbers than to their bounds"
            )
