"""Predicting with the very classifier that was certified, in each object's frame."""

import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from warpcert.certification.groups import predict_clouds
from warpcert.certification.procedure import Procedure
from warpcert.data.dataset import Dataset
from warpcert.data.frame import Frame
from warpcert.data.limits import check_file
from warpcert.deformations import DEFORMATIONS, PAPER_NAMES, Deformation, deformation_for, known_deformation
from warpcert.errors import WarpcertError, blame
from warpcert.inference import Classifier
from warpcert.progress import Progress
from warpcert.runs.jobs import FORMAT_VERSION
from warpcert.runs.reading import read_runs
from warpcert.runs.settings import Behaviour, geometries_agree, models_agree, one_or_list
from warpcert.runs.store import is_run
from warpcert.smoothing.choice import smoothing_for
from warpcert.smoothing.smoothing import Smoothing
from warpcert.smoothing.source import size_of
from warpcert.smoothing.whole_scan import WholeScan
from warpcert.units import Unit, number, numbers, pieces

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
    whole_scan: WholeScan | None
    #: How many certificates of this object hold together.
    alpha_split: int

    @classmethod
    def of(cls, record: dict[str, Any]) -> "_Certified":
        points, whole = int(record["points"]), record.get("whole_scan")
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
            points=points,
            whole_scan=WholeScan(points, record["normalization"], record["units"]) if whole else None,
            # Format 1 divided α for every unlabelled object, and did not say by what.
            alpha_split=int(record.get("alpha_split", sys.maxsize if record.get("label") is None else 1)),
        )

    @property
    def is_for_any_scan(self) -> bool:
        """Its classifier takes nothing from the object that was certified."""
        deformation = known_deformation(self.deformation)
        if not self.whole_scan or not deformation:
            return False
        return not Smoothing(deformation, self.sigma, self.protocol, self.whole_scan).needs_frame

    @property
    def noise(self) -> str:
        return (
            f"{self.deformation} at σ = {'+'.join(f'{part:.15g}' for part in self.sigma)}, {self.protocol} protocol"
            + (f", on {self.points} points of a whole scan" if self.whole_scan else "")
        )


class Certificates:
    """The certificates in `certify --json` output or in a run, narrowed to a model and to whatever noise is named."""

    def __init__(
        self, path: Path, classifier: Classifier, deformation: str | None, sigma: str | None, protocol: str | None
    ) -> None:
        self.classifier, self.protocol = classifier, protocol
        self.deformation = deformation_for(deformation) if deformation else None
        self.sigma = sigma
        self.by_name: dict[str, list[_Certified]] = {}
        self._smoothings: dict[object, Smoothing] = {}
        with blame(path):
            for record in _records(path):
                if record.keys() >= _NEEDED:
                    self.by_name.setdefault(record["name"], []).append(_Certified.of(record))
            if not self.by_name:
                raise WarpcertError("it has no certificates; make them with certify --json or --out")

    def frame(self, name: str) -> Frame:
        return Frame.from_json(self._chosen(name).frame)

    def smoothing(self, name: str) -> Smoothing:
        return self._smoothing(self._chosen(name))

    def _smoothing(self, chosen: _Certified) -> Smoothing:
        key = chosen.noise, chosen.geometry, chosen.whole_scan
        if key not in self._smoothings:
            smoothing = smoothing_for(self._deformation(chosen), chosen.sigma, chosen.protocol)
            self._smoothings[key] = replace(
                smoothing, whole_scan=chosen.whole_scan, features=self.classifier.card.features
            )
        return self._smoothings[key]

    @cached_property
    def _one_of_each_noise(self) -> list[_Certified]:
        """No object chose among these, so none of them shares its α."""
        every = (certified for own in self.by_name.values() for certified in own)
        distinct = {(own.noise, own.whole_scan, own.model_hash, own.model_behaviour): own for own in every}
        return [replace(certified, alpha_split=1) for certified in distinct.values()]

    def deployed(self) -> tuple[Smoothing, str]:
        """The one whole-scan smoothing that the certificates are about, and their scans' up axis."""
        chosen = self._narrowed(self._one_of_each_noise)
        if not chosen.whole_scan:
            raise WarpcertError("only a whole-scan classifier takes a raw scan; certify with --whole-scan first")
        return self._smoothing(chosen), chosen.frame["up"]

    def _deformation(self, certified: _Certified) -> Deformation:
        # A record without geometry is from when only the paper's were built in, so its "scaling" is the user's own.
        built_in = DEFORMATIONS if certified.geometry else PAPER_NAMES
        deformation = self.deformation or known_deformation(certified.deformation, built_in)
        if deformation is None:
            raise WarpcertError(f"say where {certified.deformation} is defined, with --deformation package.module:name")
        if not geometries_agree(deformation.behaviour(), certified.geometry):
            raise WarpcertError(
                f"{deformation.name} has changed since it was certified; the certificate is for the old"
            )
        return deformation

    def _chosen(self, name: str) -> _Certified:
        """A lone certified object matches any name. So does a whole-scan classifier that keeps no frame."""
        own = next(iter(self.by_name.values())) if len(self.by_name) == 1 else self.by_name.get(name)
        is_unique = own is not None and all(certified.frame == own[0].frame for certified in own)
        if own and is_unique:
            return self._narrowed(own)
        if general := [certified for certified in self._one_of_each_noise if certified.is_for_any_scan]:
            return self._narrowed(general)
        if own:
            raise WarpcertError(f"several certified objects are named {own[0].name}; give only the right one")
        raise WarpcertError(f"no certified object is named {name}; keep its name, or give only its certificate")

    def _narrowed(self, own: list[_Certified]) -> _Certified:
        own = list(filter(self._is_about_the_model, own))
        if not own:
            raise WarpcertError("the certificate is for other weights or code, and says nothing about this model")
        matching = list(filter(self._is_named, own))
        if not matching:
            raise WarpcertError(f"the certificate is for {own[0].noise}, and says nothing about other noise")
        noises = list(dict.fromkeys(certified.noise for certified in matching))
        if len(noises) > min(certified.alpha_split for certified in matching):
            raise WarpcertError(
                f"there are {len(noises)} certified classifiers, and the best of them for each object proves nothing. "
                f"Choose one noise for all objects with --sigma, such as {noises[0]}"
            )
        return max(matching, key=lambda certified: certified.radius)

    def _is_about_the_model(self, certified: _Certified) -> bool:
        model_hash, behaviour = self.classifier.identity(certified.points)
        return certified.model_hash == model_hash and models_agree(certified.model_behaviour, behaviour)

    def _is_named(self, certified: _Certified) -> bool:
        return (
            (self.deformation is None or self.deformation.name == certified.deformation)
            and self.protocol in (None, certified.protocol)
            and (self.sigma is None or self._has_sigma(certified, pieces(self.sigma)))
        )

    def _has_sigma(self, certified: _Certified, texts: list[str]) -> bool:
        deformation = self.deformation or known_deformation(certified.deformation)
        kinds: list[Unit] = [part.unit for part in deformation.components] if deformation else ["rad"]
        units = certified.whole_scan.units if certified.whole_scan else None
        wanted = [number(text, kind, units) for text, kind in zip(texts, kinds)]
        return len(texts) == len(certified.sigma) and all(map(math.isclose, wanted, certified.sigma))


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
                size = size_of(cloud, smoothing)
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
                    "model_hash": classifier.identity(size).hash,
                    "precision": precision,
                    "points": size,
                    "whole_scan": smoothing.whole_scan is not None,
                    "format_version": FORMAT_VERSION,
                    "frame": cloud.frame.to_json(),
                }
