"""Smoothed predictions as records, for scans read afresh or in the frames of their certificates."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from warpcert.certification import SmoothedClassifier
from warpcert.data import Dataset, Frame
from warpcert.data.files import blame, check_file
from warpcert.deformations import deformation_for
from warpcert.errors import WarpcertError
from warpcert.models import Network, model_hash
from warpcert.naming import numbers
from warpcert.progress import Progress
from warpcert.report.records import known_deformation
from warpcert.report.results import load_results
from warpcert.report.wording import sigma_text
from warpcert.smoothing import Smoothing, smoothing_for
from warpcert.study.store import FORMAT_VERSION, is_run

Record = dict[str, Any]
_NEEDED = {"name", "frame", "radius", "sigma", "deformation", "protocol", "model_hash"}


class Certificates:
    """The certificates in `certify --json` output or in a run, narrowed to a model and to whatever noise is named."""

    def __init__(
        self, path: Path, network: Network, deformation: str | None, sigma: str | None, protocol: str | None
    ) -> None:
        self.model_hash, self.deformation = model_hash(network), deformation_for(deformation) if deformation else None
        self.wanted = {"deformation": self.deformation and self.deformation.name, "sigma": sigma, "protocol": protocol}
        self.by_name: dict[str, list[Record]] = {}
        with blame(path):
            check_file(path)
            for record in load_results(path).records() if is_run(path) else _json_objects(path):
                if record.keys() >= _NEEDED:
                    self.by_name.setdefault(record["name"], []).append(record)
            if not self.by_name:
                raise WarpcertError("it has no certificates; make them with certify --json or --out")

    def frame(self, name: str) -> Frame:
        return Frame.from_json(self._best(name)["frame"])

    def smoothing(self, name: str) -> Smoothing:
        record = self._best(name)
        deformation = self.deformation or known_deformation(record["deformation"])
        if deformation is None:
            raise WarpcertError(f"say where {record['deformation']} is defined, with --deformation package.module:name")
        return smoothing_for(deformation, record["sigma"], record["protocol"])

    def _best(self, name: str) -> Record:
        """The object's certificate with the largest radius. A lone certified object matches any name."""
        own = next(iter(self.by_name.values())) if len(self.by_name) == 1 else self.by_name.get(name)
        if own is None:
            raise WarpcertError(f"no certified object is named {name}; keep its name, or give only its certificate")
        if any(record["frame"] != own[0]["frame"] for record in own):
            raise WarpcertError(f"several certified objects are named {own[0]['name']}; give only the right one")
        if not (own := [record for record in own if record["model_hash"] == self.model_hash]):
            raise WarpcertError("the certificate is for other weights, and says nothing about this model")
        matching = [
            record for record in own if all(_same(record[key], value) for key, value in self.wanted.items() if value)
        ]
        if not matching:
            noise = (
                f"{own[0]['deformation']} at σ = {sigma_text(numbers(own[0]['sigma']))}, {own[0]['protocol']} protocol"
            )
            raise WarpcertError(f"the certificate is for {noise}, and says nothing about other noise")
        return max(matching, key=lambda record: record["radius"])


def _json_objects(path: Path) -> list[Record]:
    """One to a line, or indented over several."""
    return [json.loads(text) for text in re.split(r"\n(?=\{)", path.read_text(encoding="utf-8-sig").strip())]


def _same(stored: Any, wanted: Any) -> bool:
    return stored == wanted if isinstance(stored, str) else numbers(stored) == numbers(wanted)


def predictions(
    smoothed: SmoothedClassifier, data: Dataset, smoothings: Sequence[Smoothing], samples: int, alpha: float
) -> Iterator[Record]:
    """Each object under its own smoothing. Neighbours that agree in that, and in size, share batches."""
    with Progress("Predicting", len(data)) as progress:
        for (smoothing, size), group in groupby(range(len(data)), lambda i: (smoothings[i], len(data[i][0]))):
            smoothed.smoothing, part = smoothing, data.subset(group)
            answers = smoothed.predict_all(part.clouds, samples, alpha)
            for index, label, cloud, answer in zip(part.indices, part.labels, part.clouds, answers):
                progress.advance()
                yield {
                    "index": index,
                    "name": cloud.name,
                    "label": label,
                    "prediction": answer,
                    "class_name": data.classes[answer] if data.classes and answer is not None else None,
                    "deformation": smoothing.deformation.name,
                    "smoothing": smoothing.name,
                    "protocol": smoothing.protocol,
                    "sigma": smoothing.sigmas if len(smoothing.sigmas) > 1 else smoothing.sigma,
                    "alpha": alpha,
                    "samples": samples,
                    "model_hash": smoothed.classifier.hash,
                    "precision": smoothed.classifier.precision,
                    "points": size,
                    "format_version": FORMAT_VERSION,
                    "frame": cloud.frame.to_json(),
                }
