"""A smoothing: a noise for each part of a deformation, and the region that they certify together."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from warpcert.deformations import Deformation, is_built_in
from warpcert.deformations.deformation import Alone
from warpcert.errors import WarpcertError, look_up
from warpcert.smoothing.confidence import Bounds, bounds_from_votes
from warpcert.smoothing.draws import Draws, Law, fresh_keys
from warpcert.smoothing.noises import NOISES, Noise
from warpcert.smoothing.regions import Extent, Region, region_of
from warpcert.units import Numbers, number, pieces


def declared_noise(deformation: Deformation, protocol: str) -> Alone:
    choices = {"default": deformation.noise, "paper": deformation.paper_noise or deformation.noise}
    declared = look_up("protocol", protocol, choices)
    if is_built_in(deformation):
        return declared
    return Alone("point-gaussian" if deformation.per_point else "gaussian")


def _noise_names(deformation: Deformation, protocol: str) -> list[str]:
    alone = declared_noise(deformation, protocol)
    if not deformation.parts:
        return [alone.noise]
    if protocol == "paper":
        raise WarpcertError("the paper's protocol has no compositions; use the default protocol")
    declared = [part.as_part for part in deformation.parts if part.as_part and is_built_in(part)]
    roles = {part.role for part in declared}
    if len(roles) < len(deformation.parts) or not frozenset.intersection(*(part.families for part in declared)):
        raise WarpcertError(f"cannot smooth {deformation.name}: only twisting, tapering and rotation-z commute")
    return [part.noise for part in declared]


@dataclass(frozen=True)
class Smoothing:
    """Made by `smoothing_for`."""

    deformation: Deformation
    #: One value, or one for each part of a composition.
    sigmas: tuple[float, ...]
    protocol: str = "default"

    def __post_init__(self) -> None:
        object.__setattr__(self, "sigmas", self.per_part("σ", self.sigmas))
        _ = self.noises  # Refuses now what cannot be smoothed.

    @cached_property
    def noises(self) -> list[Noise]:
        names = _noise_names(self.deformation, self.protocol)
        parts = self.deformation.components
        return [NOISES[name](part, sigma) for name, part, sigma in zip(names, parts, self.sigmas)]

    @cached_property
    def region(self) -> Region:
        return region_of([noise.region.name for noise in self.noises], self.sigmas)

    @property
    def name(self) -> str:
        return "composite" if self.deformation.parts else self.noises[0].name

    @property
    def sigma(self) -> float:
        return self.sigmas[0]

    @property
    def guarantee(self) -> Literal["input", "parameter"]:
        return "input" if all(noise.guarantee == "input" for noise in self.noises) else "parameter"

    @property
    def norm(self) -> str:
        return "l2" if self.deformation.parts else self.noises[0].norm

    def with_sigma(self, sigma: Numbers) -> Self:
        return replace(self, sigmas=self.per_part("σ", sigma))

    def per_part(self, what: str, given: Numbers) -> tuple[float, ...]:
        """Read one positive number for each part, in that part's unit."""
        texts, parts = pieces(given), self.deformation.components
        if len(texts) != len(parts):
            wanted = f"one {what} for each of its {len(parts)} parts, joined by +" if parts[1:] else f"one {what}"
            raise WarpcertError(f"{self.deformation.name} takes {wanted}, not {len(texts)}")
        values = tuple(number(text, part.unit) for text, part in zip(texts, parts))
        if not all(1e-9 <= value <= 1e6 for value in values):
            raise WarpcertError(f"{what} must be positive (from 1e-9 to 1e6), not {'+'.join(map(str, values))}")
        return values

    def asked_sizes(self, radius: Numbers) -> tuple[float, ...]:
        sizes = self.per_part("radius", radius)
        for size, part in zip(sizes, self.deformation.components):
            if part.rotation and size > math.pi + 1e-3:  # 3.1416 is meant as π.
                raise WarpcertError(
                    f"a radius of {size:g} radians is {math.degrees(size):.0f}°, and 180° is every rotation; "
                    f"for degrees write {size:g}deg"
                )
        return sizes

    @cached_property
    def scales(self) -> np.ndarray:
        return np.concatenate([noise.scales for noise in self.noises])

    @property
    def law(self) -> Law:
        return self.noises[0].law

    def draw(self, generator: np.random.Generator, count: int) -> Draws:
        return Draws(self.law.sample(generator, self.scales, count), fresh_keys(generator, count))

    def apply(self, clouds: Tensor, draws: Draws) -> Tensor:
        """The noisy copies (draws, N, 3) of one cloud, or of one cloud to a draw. σ is in the draws, not read here."""
        values = torch.as_tensor(draws.values).to(clouds.dtype).to(clouds.device)
        keys = torch.as_tensor(draws.keys, device=clouds.device)
        widths = [len(noise.scales) for noise in self.noises]
        with torch.autocast(clouds.device.type, enabled=False):
            for noise, own in zip(self.noises, values.split(widths, 1)):
                clouds = noise.perturb(clouds, own, keys)
        return clouds

    def bounds(self, votes: int, rival_votes: int, samples: int, alpha: float) -> Bounds:
        return bounds_from_votes(votes, rival_votes, samples, alpha, self.protocol)

    def radius(self, bounds: Bounds, extent: Extent) -> float:
        return self.region.radius(bounds, extent)

    def covers(self, parameters: Any, bounds: Bounds, extent: Extent) -> bool:
        return self.region.reaches(self._sizes(parameters, extent.points), bounds, extent)

    def _sizes(self, parameters: Any, points: int) -> list[float]:
        """How large each part is, from all the parameters or from one size for each part."""
        if isinstance(parameters, Tensor):
            parameters = parameters.detach().cpu().numpy()
        texts = pieces(parameters if isinstance(parameters, str) else np.array(parameters, object).ravel())
        counts = [noise.deformation.size(points) for noise in self.noises]
        if len(texts) not in (sum(counts), len(counts)):
            raise WarpcertError(
                f"{self.deformation.name} takes {sum(counts)} parameters, or one size for each part, "
                f"not {len(texts)} numbers"
            )
        sizes, whole = [], len(texts) == sum(counts)
        for noise, count in zip(self.noises, counts):
            own = np.array([number(text, noise.deformation.unit) for text in texts[: count if whole else 1]])
            texts = texts[len(own) :]
            sizes.append(noise.size(own) if len(own) == count else abs(float(own[0])))
        return sizes
