"""Looks for the smallest change that wins. It proves nothing, so it may be as rough as it likes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpcert.attacks.spaces import FEW, Deformations, Edits, Space
from warpcert.attacks.targets import Target

#: Draws for each size that is tried along a line.
_ALONG = 96
#: Sizes on the way out lie at least this far apart: for one parameter, and for more.
_FINE, _COARSE = 1.02, 1.25


class Ray(NamedTuple):
    direction: Tensor
    size: float


def search(target: Target, space: Space, start: float | None = None) -> Ray | None:
    """No size under `start` is tried until something wins."""
    start, ray = start or target.start(space), None
    if isinstance(space, Deformations) and space.dimensions > FEW:
        ray = _descend(target, space, start)
    if ray is None:
        ray = _go_out(target, space, start)
        if ray and space.dimensions > 1:
            ray = _evolve(target, space, ray)
    return ray and _close_in(target, space, ray)


def wins(target: Target, space: Space, ray: Ray) -> bool:
    return bool(target.read(space, ray.direction[None], _sizes([ray.size]), _ALONG).wins[0])


def farther(target: Target, space: Space, ray: Ray, growth: float) -> Ray | None:
    """After a find that was not confirmed: the next size along its ray that seems to win."""
    while ray.size < space.largest and target.left > 2 * _ALONG:
        ray, growth = Ray(ray.direction, min(max(ray.size * growth, space.smallest), space.largest)), growth**1.3
        if wins(target, space, ray):
            return ray
    return None


def _sizes(values: object) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64)


def _go_out(target: Target, space: Space, start: float) -> Ray | None:
    """Try many directions at growing sizes, until one wins."""
    effort = target.effort
    directions = space.starts(target.generator, effort.starts * min(space.dimensions, FEW))
    growth, most = (_FINE, 2 * effort.levels) if space.dimensions == 1 else (_COARSE, effort.levels)
    sizes = np.geomspace(
        start, space.largest, min(most, int(np.ceil(np.log(space.largest / start) / np.log(growth))) + 1)
    )
    for some in _sizes(sizes).split(max(1, effort.at_once // len(directions))):
        if target.left < 4 * _ALONG:
            break
        tried = directions.repeat(len(some), 1), some.repeat_interleave(len(directions))
        best, won = target.first_win(space, *tried)
        if won:
            return Ray(tried[0][best], float(tried[1][best]))
    return None


def _evolve(target: Target, space: Space, best: Ray) -> Ray:
    """Try directions around the leader, at a size under the best so far. A win shrinks that, and a loss widens it."""
    effort, (leader, size) = target.effort, best
    for fade in np.geomspace(1, 0.1, effort.rounds):
        if target.left < 2.5 * target.procedure.samples:  # The rest is for the tests.
            break
        size = best.size * (1 - 0.2 * fade) if size == best.size else (size + best.size) / 2
        moves = 0.6 * fade * space.random(target.generator, effort.neighbours // 2)
        directions = space.unit(torch.cat([leader[None], leader + moves, leader - moves]))
        chosen, won = target.first_win(space, directions, _sizes([size] * len(directions)))
        leader = directions[chosen]
        if won:
            best = Ray(leader, size)
    return best


def _descend(target: Target, space: Deformations, start: float) -> Ray | None:
    """Turn towards the steepest direction, while the size grows on a loss and shrinks on a win.

    Each restart begins against another rival. The turn is a Frank-Wolfe step, which needs no projection in any norm.
    """
    effort, best = target.effort, None
    directions, sizes = space.random(target.generator, effort.restarts), _sizes([start] * effort.restarts)
    has_won, momentum = np.zeros(effort.restarts, bool), torch.zeros_like(directions)
    # Until a search first wins, it grows fast enough to reach the end in half its steps.
    growth = (space.largest / start) ** (2 / effort.steps)
    for step, fade in enumerate(np.geomspace(1, 0.08, effort.steps)):
        ranks = torch.arange(effort.restarts) * torch.from_numpy(~has_won)
        found = target.slopes(space, directions, sizes, ranks)
        if found is None or not (step or found[1].any()):
            return best
        won, slopes = found
        for direction, size in zip(directions[won], sizes[won].tolist()):
            best = Ray(direction, size) if best is None or size < best.size else best
        has_won |= won
        momentum = 0.6 * momentum - torch.nn.functional.normalize(slopes, dim=1, eps=1e-300)
        directions = space.unit(directions.lerp(space.steepest(momentum), 0.4 * fade if step else 1.0))
        change = np.where(won, 1 - 0.25 * fade, np.where(has_won, 1 + 0.15 * fade, growth))
        sizes = (sizes * _sizes(change)).clamp(max=space.largest)
    return best and _last_turn(target, space, best, directions[int(sizes.argmin())])


def _last_turn(target: Target, space: Space, best: Ray, latest: Tensor) -> Ray:
    """A win on few draws may be luck, and later directions have seen more."""
    directions = torch.stack([best.direction, latest])
    return Ray(directions[target.first_win(space, directions, _sizes([best.size] * 2))[0]], best.size)


def _close_in(target: Target, space: Space, ray: Ray) -> Ray | None:
    """The smallest size along the ray that wins."""
    found = ray if wins(target, space, ray) else farther(target, space, ray, 1.1)
    if found is None:
        return None
    effort, low, high = target.effort, 0.0 if found is ray else ray.size, found.size
    for _ in range(effort.cuts):
        is_close = high - low < (1 if isinstance(space, Edits) else effort.tolerance * high)
        if is_close or target.left < target.procedure.samples:
            break
        sizes = np.linspace(low, high, effort.pieces + 1)
        inner = target.read(space, ray.direction.expand(effort.pieces - 1, -1), _sizes(sizes[1:-1]), _ALONG).wins
        first = int(np.append(inner, True).argmax())
        low, high = sizes[first : first + 2].tolist()
    return Ray(ray.direction, high)
