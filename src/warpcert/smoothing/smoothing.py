"""A smoothing: a noise for each part of a deformation, and the region that they certify together."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from warpcert.deformations import Deformation, is_built_in
from warpcert.deformations.deformation import Alone
from warpcert.errors import WarpcertError, look_up, whole_number
from warpcert.features import NORMALS, Features
from warpcert.smoothing.confidence import Bounds, bounds_from_votes
from warpcert.smoothing.draws import Draws, GaussianLaw, Law, fresh_keys, point_noise
from warpcert.smoothing.edits import NO_EDITS, Edits, with_edits
from warpcert.smoothing.noises import NOISES, LogProfile, Noise, Normals
from warpcert.smoothing.regions import Extent, Free, Region, region_of
from warpcert.smoothing.whole_scan import WholeScan
from warpcert.units import METRES, Numbers, number, pieces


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
        raise WarpcertError(
            f"cannot smooth {deformation.name}: its noises do not commute. These compose: twisting, tapering and "
            "rotation-z; a rotation, translation, and gaussian-noise or jitter; a rotation and scaling"
        )
    return [part.noise for part in declared]


@dataclass(frozen=True)
class Smoothing:
    """Made by `smoothing_for`."""

    deformation: Deformation
    #: One value, or one for each part of a composition.
    sigmas: tuple[float, ...]
    protocol: str = "default"
    whole_scan: WholeScan | None = None
    #: The clouds' columns after x, y and z.
    features: Features = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "sigmas", self.per_part("σ", self.sigmas))
        _ = self.noises  # Refuses now what cannot be smoothed.
        if NORMALS in self.features and any(isinstance(noise, LogProfile) for noise in self.noises):
            raise WarpcertError("tapering's noise does not cover its effect on normals; use a model without them")
        if self.whole_scan:
            self._check_whole_scan()

    def _check_whole_scan(self) -> None:
        name = self.deformation.name
        if not is_built_in(self.deformation) or self.protocol == "paper":
            raise WarpcertError("a whole scan takes only the built-in deformations, and the default protocol")
        if any(noise.sums_points for noise in self.noises):
            raise WarpcertError(f"a draw may take a point twice, so {name} has no whole-scan radius; use jitter")

    @cached_property
    def noises(self) -> list[Noise]:
        names = _noise_names(self.deformation, self.protocol)
        parts = self.deformation.components
        return [NOISES[name](part, sigma) for name, part, sigma in zip(names, parts, self.sigmas)]

    @property
    def normalises(self) -> bool:
        """Each draw is centred and scaled after the noise."""
        return self.whole_scan is not None and self.whole_scan.normalization != "none"

    @property
    def needs_frame(self) -> bool:
        """A deformed object must be read with the centre and scale that were certified."""
        return not self.whole_scan or (self.normalises and not self.deformation.needs_no_frame)

    @property
    def region_names(self) -> list[str]:
        return [
            Free.name if self._undone(noise) == len(noise.deformation.parameters) else noise.region.name
            for noise in self.noises
        ]

    def _undone(self, noise: Noise) -> int:
        return noise.deformation.undone if self.normalises else 0

    @cached_property
    def region(self) -> Region:
        return region_of(self.region_names, self.sigmas)

    @property
    def units(self) -> str | None:
        return self.whole_scan.units if self.whole_scan else None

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

    def fitted(self, points: int, normalization: str | None, features: Features) -> Self:
        """With a model's features, and its values for whatever the whole-scan sampler left open."""
        own = self.whole_scan
        sampler = own and WholeScan(own.points or points, own.normalization or normalization or "sphere", own.units)
        return replace(self, whole_scan=sampler, features=features)

    def in_units(self, units: str | None) -> Self:
        """The same noise, for scans in other units."""
        if not self.whole_scan or not self.units or not units:
            return self
        sampler = replace(self.whole_scan, units=units)
        parts, factor = self.deformation.components, METRES[self.units] / METRES[units]
        sigmas = tuple(sigma * factor if part.unit == "length" else sigma for sigma, part in zip(self.sigmas, parts))
        return replace(self, sigmas=sigmas, whole_scan=sampler)

    def per_part(self, what: str, given: Numbers) -> tuple[float, ...]:
        """Read one positive number for each part, in that part's unit."""
        texts, parts = pieces(given), self.deformation.components
        if len(texts) != len(parts):
            wanted = f"one {what} for each of its {len(parts)} parts, joined by +" if parts[1:] else f"one {what}"
            raise WarpcertError(f"{self.deformation.name} takes {wanted}, not {len(texts)}")
        values = tuple(number(text, part.unit, self.units) for text, part in zip(texts, parts))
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

    @cached_property
    def law(self) -> Law:
        if not self.deformation.parts:
            return self.noises[0].law
        ends = np.cumsum([len(noise.scales) for noise in self.noises])
        return GaussianLaw(tuple(int(end) - 1 for end, noise in zip(ends, self.noises) if noise.deformation.per_point))

    def normals_needed(self, points: int) -> int:
        """For the noise on each point. At most one part has any."""
        return points * max(noise.normals_per_point for noise in self.noises)

    def draw(self, generator: np.random.Generator, count: int) -> Draws:
        return Draws(self.law.sample(generator, self.scales, count), fresh_keys(generator, count))

    def apply(self, clouds: Tensor, draws: Draws) -> Tensor:
        """The noisy copies (draws, N, 3) of one cloud, or of one cloud to a draw. σ is in the draws, not read here."""
        values = torch.as_tensor(draws.values).to(clouds.dtype).to(clouds.device)
        with torch.autocast(clouds.device.type, enabled=False):
            return self.perturb(clouds, values, partial(point_noise, torch.as_tensor(draws.keys, device=clouds.device)))

    def perturb(self, clouds: Tensor, values: Tensor, normals: Normals) -> Tensor:
        """For a whole scan, `clouds` are the rows that each draw took, in float64."""
        if self.normalises and not self.needs_frame:
            # Far from the origin, the noise would round the detail away.
            clouds = _with_coordinates(clouds, clouds[..., :3] - clouds[..., :1, :3])
        for noise, own in zip(self.noises, values.split([len(noise.scales) for noise in self.noises], 1)):
            move = partial(noise.perturb, values=own, normals=normals)
            clouds = noise.deformation.carry(clouds, self.features, move)
        if not self.whole_scan:
            return clouds
        return _with_coordinates(clouds, normalised(clouds[..., :3], self.whole_scan.normalization or "sphere")).float()

    def bounds(self, votes: int, rival_votes: int, samples: int, alpha: float) -> Bounds:
        return bounds_from_votes(votes, rival_votes, samples, alpha, self.protocol)

    def radius(self, bounds: Bounds, extent: Extent) -> float:
        return self.region.radius(bounds, extent)

    def covers(self, parameters: Any, bounds: Bounds, extent: Extent, edits: Edits = NO_EDITS) -> bool:
        sizes = self._sizes(parameters, extent.scan_points or extent.points)
        return with_edits(self.region, edits).reaches(sizes, bounds, extent)

    def checked_edits(self, added: int, deleted: int) -> Edits:
        edits = Edits(whole_number("added", added, 0, 10**9), whole_number("deleted", deleted, 0, 10**9))
        if any(edits) and not self.whole_scan:
            raise WarpcertError("added and deleted points are covered only for a whole scan; give --whole-scan")
        return edits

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
            own = np.array(
                [number(text, noise.deformation.unit, self.units) for text in texts[: count if whole else 1]]
            )
            texts = texts[len(own) :]
            sizes.append(noise.size(own[: count - self._undone(noise)]) if len(own) == count else abs(float(own[0])))
        return sizes


def _with_coordinates(clouds: Tensor, coordinates: Tensor) -> Tensor:
    return torch.cat([coordinates, clouds[..., 3:]], -1) if clouds.shape[-1] > 3 else coordinates


def normalised(clouds: Tensor, normalization: str) -> Tensor:
    """Centre and scale each cloud. Equal points become zeros, and so does a cloud that the noise made infinite."""
    if normalization == "none":
        return clouds
    centred = clouds - clouds[..., :1, :]
    centred = centred - centred.mean(-2, keepdim=True)
    scaled = centred / centred.abs().amax((-2, -1), keepdim=True)  # First to the cube, so that no square overflows.
    if normalization == "sphere":
        scaled = scaled / (scaled * scaled).sum(-1, keepdim=True).amax(-2, keepdim=True).sqrt()
    return torch.where(scaled.abs() < 2, scaled, torch.zeros_like(scaled))
