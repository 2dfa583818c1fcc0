"""The noise that a user asks for, with what they leave open taken from the model's card."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from warpcert import assumptions
from warpcert.data.cloud import DEFAULT_POINTS
from warpcert.deformations import Deformation, deformation_for
from warpcert.errors import WarpcertError
from warpcert.models import Card
from warpcert.models.network import UNIT_OBJECTS
from warpcert.smoothing.choice import sigma_for_radius, sigma_grid
from warpcert.smoothing.regions import Free
from warpcert.smoothing.smoothing import Smoothing
from warpcert.smoothing.whole_scan import WholeScan
from warpcert.units import METRES, Numbers, pieces

log = logging.getLogger(__name__)
_MAX_SIGMAS = 1000
Sigma = tuple[float, ...]


@dataclass(frozen=True)
class NoiseSpec:
    """As `sweep` documents these."""

    deformation: str | Deformation | None = None
    sigmas: Any = None
    protocol: str = "default"
    radius: Numbers | None = None
    whole_scan: bool | None = None
    units: str | None = None
    normalize: bool = True
    added: int = 0
    deleted: int = 0

    def levels_for(self, card: Card) -> tuple[Smoothing, ...]:
        """A smoothing at each σ, ascending."""
        sampler = self._sampler(card)
        deformation = self._deformation(card, sampler)
        grid = sigma_grid(deformation, self.protocol)
        family = Smoothing(deformation, grid[0], self.protocol, sampler)
        family = family.fitted(card.points or DEFAULT_POINTS, card.normalization, card.features)
        sigmas = _parse_grid(self.sigmas, family) if self.sigmas is not None else self._usual(card, family, grid)
        assumptions.check_deformation(deformation, {min(sigmas)[0], max(sigmas)[0]})
        return tuple(family.with_sigma(sigma) for sigma in sorted(set(sigmas)))

    def is_whole_scan(self, card: Card) -> bool:
        return bool(card.noise and card.noise.whole_scan) if self.whole_scan is None else self.whole_scan

    def _sampler(self, card: Card) -> WholeScan | None:
        trained = card.noise
        if not self.is_whole_scan(card):
            if self.units:
                raise WarpcertError("--units goes with --whole-scan; otherwise lengths are relative to each object")
            return None
        units = self.units
        if units is None and trained and trained.units in METRES:
            units = trained.units
            log.info(f"The scans are taken to be in {units}, as the model's were; if that is wrong, give --units.")
        return WholeScan(normalization=None if self.normalize else "none", units=units)

    def _deformation(self, card: Card, sampler: WholeScan | None) -> Deformation:
        if self.deformation is not None:
            return deformation_for(self.deformation)
        if card.noise and ":" not in card.noise.deformation:
            return deformation_for(card.noise.deformation)
        if sampler:  # Normalising undoes it, which leaves the sampling as the only noise.
            return deformation_for("translation")
        raise WarpcertError("name a deformation, such as --deformation rotation-z")

    def _usual(self, card: Card, family: Smoothing, grid: list[Sigma]) -> list[Sigma]:
        """The model's training σ for this noise, else one derived from the radius, else the default grid.

        None of them looks at a scan: a σ that was fitted to one would move with the attack.
        """
        trained = _trained(card, family) if self.protocol != "paper" or self.radius else None
        lengths = [
            noise.deformation.unit == "length" and region != Free.name
            for noise, region in zip(family.noises, family.region_names)
        ]
        # A length among unit objects says nothing about one in metres.
        unrelated = any(lengths) and family.units and card.noise and card.noise.units == UNIT_OBJECTS
        if trained and not unrelated:
            return [trained.sigmas]
        if self.radius is not None:
            points = (family.whole_scan.points if family.whole_scan else card.points) or DEFAULT_POINTS
            derived = sigma_for_radius(family, family.asked_sizes(self.radius), points)
            kept = trained.sigmas if trained else derived
            return [tuple(new if is_length else old for new, old, is_length in zip(derived, kept, lengths))]
        if family.whole_scan and any(lengths):
            raise WarpcertError("lengths are in the scans' own units, so no σ is usual; give --sigma or --radius")
        return grid[:1] if set(family.region_names) == {Free.name} else grid


def _trained(card: Card, family: Smoothing) -> Smoothing | None:
    """The noise that the model was trained on, in the family's units, if it is of this family."""
    noise = card.noise
    wanted = family.deformation.name, family.name, family.whole_scan is not None
    if not noise or (noise.deformation, noise.smoothing, noise.whole_scan) != wanted:
        return None
    sampler = family.whole_scan and replace(family.whole_scan, units=noise.units if noise.units in METRES else None)
    return replace(family, sigmas=noise.sigma, whole_scan=sampler).in_units(family.units)


def _parse_grid(sigmas: Any, family: Smoothing) -> list[Sigma]:
    """Commas separate levels, and `+` a composition's parts. For a composition, a flat list is one level."""
    levels = [pieces(level) for level in (sigmas.split(",") if isinstance(sigmas, str) else pieces(sigmas))]
    if family.deformation.parts and all(len(level) == 1 for level in levels):
        levels = [[level[0] for level in levels]]
    if not 1 <= len(levels) <= _MAX_SIGMAS:
        raise WarpcertError(f"give between 1 and {_MAX_SIGMAS} values of σ")
    return [family.per_part("σ", level) for level in levels]


def mention_other_noise(card: Card, smoothings: Iterable[Smoothing]) -> None:
    def is_trained_on(smoothing: Smoothing) -> bool:
        trained = _trained(card, smoothing)
        return trained is not None and trained.sigmas == smoothing.sigmas

    if card.noise and not all(map(is_trained_on, smoothings)):
        sigma = "+".join(f"{part:.3g}" for part in card.noise.sigma)
        log.info(
            f"The model was trained on {card.noise.smoothing} noise for {card.noise.deformation} at σ = {sigma}, and "
            "this noise differs. The proof holds; the radii may be smaller."
        )
