"""Certify each object at each σ of a grid."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from warpcert.certification import algorithms
from warpcert.certification.certificate import check_can_certify
from warpcert.certification.groups import certify_clouds
from warpcert.certification.procedure import Procedure
from warpcert.certification.sampling import Sampler
from warpcert.data.dataset import Dataset
from warpcert.deformations import Deformation, deformation_for
from warpcert.errors import WarpcertError
from warpcert.inference import Classifier
from warpcert.models import Card, Network
from warpcert.runs.records import CertificateRecord, Record
from warpcert.runs.settings import CertifySettings, PartNoise
from warpcert.smoothing.choice import sigma_for_radius, sigma_grid, smoothing_for
from warpcert.smoothing.regions import Extent
from warpcert.smoothing.smoothing import Smoothing
from warpcert.tasks.task import Task
from warpcert.units import Numbers, pieces

log = logging.getLogger(__name__)
_MAX_SIGMAS = 1000


@dataclass(frozen=True)
class Certify(Task):
    #: One smoothing at each σ, ascending.
    levels: tuple[Smoothing, ...]
    procedure: Procedure
    precision: str = "auto"
    alpha_split: int = 1

    title = "Certifying"

    @classmethod
    def of(
        cls,
        card: Card,
        deformation: str | Deformation | None,
        sigmas: Any = None,
        *,
        protocol: str = "default",
        procedure: Procedure,
        radius: Numbers | None = None,
        precision: str = "auto",
    ) -> Self:
        """Without σ: the model's training σ for this noise, else one derived from `radius`, else the default grid."""
        trained = card.noise
        if deformation is None:
            if trained is None or ":" in trained.deformation:
                raise WarpcertError("name a deformation, such as --deformation rotation-z")
            deformation = trained.deformation
        deformation = deformation_for(deformation)
        grid = sigma_grid(deformation, protocol)
        family = Smoothing(deformation, grid[0], protocol)
        asked = None if radius is None else family.asked_sizes(radius)
        is_trained_on = trained and (trained.deformation, trained.smoothing) == (deformation.name, family.name)
        if sigmas is not None:
            grid = _parse_grid(sigmas, family)
        elif trained and is_trained_on and (protocol != "paper" or asked):
            grid = [trained.sigma]
        elif asked:
            grid = [sigma_for_radius(family, asked)]
        levels = tuple(smoothing_for(deformation, sigma, protocol) for sigma in sorted(set(grid)))
        return cls(levels, replace(procedure, radius=asked), precision)

    @property
    def deformation(self) -> Deformation:
        return self.levels[0].deformation

    @property
    def vote_precision(self) -> str:
        return self.precision

    def suited_to(self, data: Dataset) -> Self:
        """Whoever certifies loose clouds will take each one's best σ, so those certificates must hold together."""
        if data.labelled:
            return self
        split = len(self.levels)
        return replace(self, procedure=replace(self.procedure, alpha=self.procedure.alpha / split), alpha_split=split)

    def check(self, classifier: Classifier, data: Dataset) -> None:
        for level in self.levels:
            check_can_certify(level, self.procedure)

    def settings(self, **shared: Any) -> CertifySettings:
        first = self.levels[0]
        return CertifySettings(
            **shared,
            precision=self.precision,
            smoothing=first.name,
            protocol=first.protocol,
            guarantee=first.guarantee,
            norm=first.norm,
            noises=tuple(PartNoise(noise.region.name, noise.norm) for noise in first.noises),
            sigmas=tuple(level.sigmas for level in self.levels),
            procedure=self.procedure,
            alpha_split=self.alpha_split,
        )

    def cost(self, network: Network) -> float:
        procedure = self.procedure
        draws = min(procedure.samples, 200) if procedure.radius else procedure.samples + procedure.selection_samples
        return network.relative_cost * draws * (1 + (len(self.levels) - 1) / 4)

    def planned_evaluations(self) -> int | None:
        """The real procedure runs on made-up votes."""
        if self.procedure.radius:
            return None
        sampler = Sampler(lambda owners, draws: 0 * owners, 2, [Extent(1, 1.0, 1.0)], self.procedure.seed, [0])
        chains = [self.levels] if self.procedure.share else [(level,) for level in self.levels]
        certificates = [own for chain in chains for own in algorithms.certify(sampler, chain, self.procedure)[0]]
        return sum(certificate.evaluations for certificate in certificates)

    def shortened(self, evaluations: int) -> Self:
        procedure = replace(self.procedure, samples=evaluations, selection_samples=1)
        return replace(self, levels=self.levels[:1], procedure=procedure)

    def run(self, classifier: Classifier, data: Dataset) -> list[Record]:
        clean = np.argmax(classifier.plain_logits(data.points, data.indices), 1).tolist()
        certified = certify_clouds(classifier, self.levels, self.procedure, data.clouds, data.indices)
        return [
            CertificateRecord.of(certificate, index, level, clean_prediction)
            for index, clean_prediction, certificates in zip(data.indices, clean, certified)
            for level, certificate in enumerate(certificates)
        ]


def _parse_grid(sigmas: Any, family: Smoothing) -> list[tuple[float, ...]]:
    """Commas separate levels, and `+` a composition's parts. For a composition, a flat list is one level."""
    levels = [pieces(level) for level in (sigmas.split(",") if isinstance(sigmas, str) else pieces(sigmas))]
    if family.deformation.parts and all(len(level) == 1 for level in levels):
        levels = [[level[0] for level in levels]]
    if not 1 <= len(levels) <= _MAX_SIGMAS:
        raise WarpcertError(f"give between 1 and {_MAX_SIGMAS} values of σ")
    return [family.per_part("σ", level) for level in levels]


def mention_other_noise(card: Card, smoothings: set[Smoothing]) -> None:
    trained = card.noise
    used = {(smoothing.deformation.name, smoothing.name, smoothing.sigmas) for smoothing in smoothings}
    if trained and used != {(trained.deformation, trained.smoothing, trained.sigma)}:
        sigma = "+".join(f"{part:.3g}" for part in trained.sigma)
        log.info(
            f"The model was trained on {trained.smoothing} noise for {trained.deformation} at σ = {sigma}, and this "
            "noise differs. The proof holds; the radii may be smaller."
        )
