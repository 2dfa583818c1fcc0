"""Clouds of one size with their labels, in memory."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from warpcert.data.classes import positions
from warpcert.data.cloud import Cloud
from warpcert.data.scan import as_scan
from warpcert.features import Features


@dataclass(frozen=True, eq=False)
class Dataset:
    """`dataset[i]` is `(points, label)`; the label is None where there are none."""

    clouds: Sequence[Cloud]
    labels: Sequence[int | None]
    #: Each object's place in the whole source. It seeds the object's noise, so a subset draws the same.
    indices: Sequence[int]
    classes: tuple[str, ...] | None = None
    normalization: str = "none"
    name: str = ""
    layout: str = ""

    def __len__(self) -> int:
        return len(self.clouds)

    def __getitem__(self, position: int) -> tuple[Tensor, int | None]:
        return self.clouds[position].points, self.labels[position]

    @property
    def labelled(self) -> bool:
        return None not in self.labels

    @property
    def size(self) -> int:
        """Points to a cloud."""
        return len(self.clouds[0].points)

    @property
    def features(self) -> Features:
        return self.clouds[0].frame.features

    @property
    def points(self) -> Tensor:
        return torch.stack([cloud.points for cloud in self.clouds])

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([list(self.labels), list(self.indices)]).encode())
        for cloud in self.clouds:
            digest.update(cloud.points.numpy().tobytes())
            if cloud.whole is not None:
                digest.update(cloud.whole.data)
            digest.update(repr((cloud.name, cloud.frame.centre, cloud.frame.scale, cloud.frame.up)).encode())
        return digest.hexdigest()

    def named(self, name: str) -> "Dataset":
        return replace(self, name=name)

    def as_scans(self, points: int, normalization: str, complete: bool = True) -> "Dataset":
        """With each object as a whole scan, beside a sample of `points`. See `as_scan` for `complete`."""
        clouds = [as_scan(cloud, complete, self.features).as_cloud(points, normalization) for cloud in self.clouds]
        return replace(self, clouds=clouds, normalization=normalization)

    def subset(self, chosen: Iterable[int]) -> "Dataset":
        chosen = list(chosen)
        return replace(
            self,
            clouds=[self.clouds[position] for position in chosen],
            labels=[self.labels[position] for position in chosen],
            indices=[self.indices[position] for position in chosen],
        )

    def adapted(self, normalization: str | None, classes: tuple[str, ...] | None) -> "Dataset":
        """The dataset as a model expects it: with its normalisation, and labels that are its class numbers."""
        dataset = self
        if normalization and "none" not in (normalization, self.normalization) and normalization != self.normalization:
            clouds = [cloud.normalized(normalization) for cloud in self.clouds]
            dataset = replace(dataset, clouds=clouds, normalization=normalization)
        if classes and self.classes and classes != self.classes:
            used = sorted({label for label in self.labels if label is not None})
            renumbered = dict(zip(used, positions([self.classes[label] for label in used], classes)))
            dataset = replace(dataset, labels=[None if label is None else renumbered[label] for label in self.labels])
        return replace(dataset, classes=classes) if classes and classes != self.classes else dataset
