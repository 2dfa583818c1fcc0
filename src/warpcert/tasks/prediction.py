"""Predicting with the very classifier that was certified, in each object's frame."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from warpcert.certification.groups import predict_clouds
from warpcert.certification.procedure import Procedure
from warpcert.data.dataset import Dataset
from warpcert.data.frame import Frame
from warpcert.data.limits import check_file
from warpcert.deformations import Deformation, deformation_for, known_deformation
from warpcert.errors import WarpcertError, blame
from warpcert.inference import Classifier
from warpcert.progress import Progress
from warpcert.runs.jobs import FORMAT_VERSION
from warpcert.runs.reading import read_runs
from warpcert.runs.settings import Behaviour, geometries_agree, models_agree, one_or_list
from warpcert.runs.store import is_run
from warpcert.smoothing.choice import smoothing_for
from warpcert.smoothing.smoothing import Smoothing
from warpcert.units import numbers

_NEEDED = {"name", "frame", "radius", "sigma", "deformation", "protocol", "model_hash"}


@dataclass(frozen=True)
class _Certified:
    """What `predict` needs of one JSON record."""

    name: str
    frame: Any
    radius: float
    deformation: str
    geometry: Behaviour
    sigma: tuple[float, ...]
    protocol: str
    model_hash: str
    model_behaviour: Behaviour
    points: int
    #: How many certificates of this object hold together.
    alpha_split: int

    @classmethod
    def of(cls, record: dict[str, Any]) -> "_Certified":
        return cls(
            name=record["name"],
            frame=record["frame"],
            radius=float(record["radius"]),
            deformation=record["deformation"],
            geometry=tuple(map(float, record.get("geometry", ()))),
            sigma=numbers(record["sigma"]),
            protocol=record["protocol"],
            model_hash=record["model_hash"],
            model_behaviour=tuple(map(float, record.get("model_behaviour", ()))),
            points=int(record["points"]),
            # Format 1 divided α for every unlabelled object, and did not say by what.
            alpha_split=int(record.get("alpha_split", sys.maxsize if record.get("label") is None else 1)),
        )

    @property
    def noise(self) -> str:
        return f"{self.deformation} at σ = {'+'.join(f'{part:.15g}' for part in self.sigma)}, {self.protocol} protocol"


class Certificates:
    """The certificates in `certify --json` output or in a run, narrowed to a model and to whatever noise is named."""

    def __init__(
        self, path: Path, classifier: Classifier, deformation: str | None, sigma: str | None, protocol: str | None
    ) -> None:
        self.classifier, self.protocol = classifier, protocol
        self.deformation = deformation_for(deformation) if deformation else None
        self.sigma = numbers(sigma) if sigma else None
        self.by_name: dict[str, list[_Certified]] = {}
        self._smoothings: dict[tuple[str, Behaviour], Smoothing] = {}
        with blame(path):
            for record in _records(path):
                if record.keys() >= _NEEDED:
                    self.by_name.setdefault(record["name"], []).append(_Certified.of(record))
            if not self.by_name:
                raise WarpcertError("it has no certificates; make them with certify --json or --out")

    def frame(self, name: str) -> Frame:
        return Frame.from_json(self._chosen(name).frame)

    def smoothing(self, name: str) -> Smoothing:
        chosen = self._chosen(name)
        key = chosen.noise, chosen.geometry
        if key not in self._smoothings:
            self._smoothings[key] = smoothing_for(self._deformation(chosen), chosen.sigma, chosen.protocol)
        return self._smoothings[key]

    def _deformation(self, certified: _Certified) -> Deformation:
        deformation = self.deformation or known_deformation(certified.deformation)
        if deformation is None:
            raise WarpcertError(f"say where {certified.deformation} is defined, with --deformation package.module:name")
        if not geometries_agree(deformation.behaviour(), certified.geometry):
            raise WarpcertError(
                f"{deformation.name} has changed since it was certified; the certificate is for the old"
            )
        return deformation

    def _chosen(self, name: str) -> _Certified:
        """A lone certified object matches any name."""
        own = next(iter(self.by_name.values())) if len(self.by_name) == 1 else self.by_name.get(name)
        if own is None:
            raise WarpcertError(f"no certified object is named {name}; keep its name, or give only its certificate")
        if any(certified.frame != own[0].frame for certified in own):
            raise WarpcertError(f"several certified objects are named {own[0].name}; give only the right one")
        own = list(filter(self._is_about_the_model, own))
        if not own:
            raise WarpcertError("the certificate is for other weights or code, and says nothing about this model")
        matching = list(filter(self._is_named, own))
        if not matching:
            raise WarpcertError(f"the certificate is for {own[0].noise}, and says nothing about other noise")
        noises = list(dict.fromkeys(certified.noise for certified in matching))
        if len(noises) > min(certified.alpha_split for certified in matching):
            raise WarpcertError(
                f"{own[0].name} has {len(noises)} certificates that each spent all of α, so the best of them proves "
                f"nothing. Choose one noise for all objects with --sigma, such as {noises[0]}"
            )
        return max(matching, key=lambda certified: certified.radius)

    def _is_about_the_model(self, certified: _Certified) -> bool:
        model_hash, behaviour = self.classifier.identity(certified.points)
        return certified.model_hash == model_hash and models_agree(certified.model_behaviour, behaviour)

    def _is_named(self, certified: _Certified) -> bool:
        return (
            (self.deformation is None or self.deformation.name == certified.deformation)
            and self.sigma in (None, certified.sigma)
            and self.protocol in (None, certified.protocol)
        )


def _records(path: Path) -> Iterator[dict[str, Any]]:
    """JSON objects come one to a line, or indented over several."""
    check_file(path)
    if is_run(path):
        return (record for job in read_runs([path]).jobs for record in job.records())
    return map(json.loads, re.split(r"\n(?=\{)", path.read_text(encoding="utf-8-sig").strip()))


def predictions(
    classifier: Classifier, data: Dataset, smoothings: Sequence[Smoothing], procedure: Procedure
) -> Iterator[dict[str, Any]]:
    """A JSON record for each object, under its own smoothing. Neighbours that agree in that share batches."""
    with Progress("Predicting", len(data)) as progress:
        for smoothing, positions in groupby(range(len(data)), smoothings.__getitem__):
            part = data.subset(positions)
            answers = predict_clouds(classifier, smoothing, procedure, part.clouds)
            for index, label, cloud, (answer, votes, precision) in zip(part.indices, part.labels, part.clouds, answers):
                progress.advance()
                yield {
                    "index": index,
                    "name": cloud.name,
                    "label": label,
                    "prediction": answer,
                    "class_name": data.classes[answer] if data.classes and answer is not None else None,
                    "votes": votes,
                    "deformation": smoothing.deformation.name,
                    "smoothing": smoothing.name,
                    "protocol": smoothing.protocol,
                    "sigma": one_or_list(smoothing.sigmas),
                    "alpha": procedure.alpha,
                    "samples": sum(votes.values()),
                    "max_samples": procedure.samples,
                    "model_hash": classifier.identity(len(cloud.points)).hash,
                    "precision": precision,
                    "points": len(cloud.points),
                    "format_version": FORMAT_VERSION,
                    "frame": cloud.frame.to_json(),
                }
