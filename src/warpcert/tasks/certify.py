"""Certify each object at each σ of a grid."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from warpcert.certification import algorithms
from warpcert.certification.certificate import check_can_certify
from warpcert.certification.groups import certify_clouds
from warpcert.certification.procedure import Procedure
from warpcert.certification.sampling import Sampler
from warpcert.data.dataset import Dataset
from warpcert.deformations import Deformation
from warpcert.inference import Classifier
from warpcert.models import Card, Network
from warpcert.runs.records import CertificateRecord, Record
from warpcert.runs.settings import CertifySettings, PartNoise
from warpcert.smoothing.regions import Extent
from warpcert.smoothing.smoothing import Smoothing
from warpcert.smoothing.source import check_proportion, extent_of
from warpcert.smoothing.whole_scan import WholeScan
from warpcert.tasks.noise import NoiseSpec
from warpcert.tasks.task import Task


@dataclass(frozen=True)
class Certify(Task):
    #: One smoothing at each σ, ascending.
    levels: tuple[Smoothing, ...]
    procedure: Procedure
    precision: str = "auto"
    alpha_split: int = 1

    title = "Certifying"

    @classmethod
    def of(cls, card: Card, noise: NoiseSpec, procedure: Procedure, precision: str = "auto") -> Self:
        levels = noise.levels_for(card)
        asked = None if noise.radius is None else levels[0].asked_sizes(noise.radius)
        edits = levels[0].checked_edits(noise.added, noise.deleted)
        return cls(levels, replace(procedure, radius=asked, edits=edits), precision)

    @property
    def deformation(self) -> Deformation:
        return self.levels[0].deformation

    @property
    def vote_precision(self) -> str:
        return self.precision

    @property
    def whole_scan(self) -> WholeScan | None:
        return self.levels[0].whole_scan

    def suited_to(self, data: Dataset) -> Self:
        """Whoever certifies loose clouds will take each one's best σ, so those certificates must hold together."""
        if data.labelled:
            return self
        split = len(self.levels)
        return replace(self, procedure=replace(self.procedure, alpha=self.procedure.alpha / split), alpha_split=split)

    def check(self, classifier: Classifier, data: Dataset) -> None:
        largest = max(data.clouds, key=lambda cloud: cloud.frame.scan or ())  # It stands edits best.
        for level in self.levels:
            check_can_certify(level, self.procedure, extent_of(largest, level))
        check_proportion(self.levels[0], largest)

    def settings(self, **shared: Any) -> CertifySettings:
        first = self.levels[0]
        if first.whole_scan:
            shared["length_unit"] = first.units or "scan units"
        return CertifySettings(
            **shared,
            precision=self.precision,
            smoothing=first.name,
            protocol=first.protocol,
            guarantee=first.guarantee,
            norm=first.norm,
            noises=tuple(PartNoise(name, noise.norm) for name, noise in zip(first.region_names, first.noises)),
            sigmas=tuple(level.sigmas for level in self.levels),
            procedure=self.procedure,
            alpha_split=self.alpha_split,
            whole_scan=first.whole_scan,
            framed=first.needs_frame,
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
