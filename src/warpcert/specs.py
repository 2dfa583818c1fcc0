"""Which model and which data: one description of each, for the command line, study files and Python."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from warpcert import assumptions
from warpcert.checkpoints import BUNDLED, load_model
from warpcert.data.cloud import Cloud
from warpcert.data.dataset import Dataset
from warpcert.data.frame import Frame
from warpcert.data.loading import load_dataset, load_in_frames
from warpcert.data.scan import Scan, as_scan
from warpcert.errors import WarpcertError
from warpcert.features import Features, check_same
from warpcert.models import Card, Network
from warpcert.smoothing.whole_scan import WholeScan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSpec:
    """The arguments of `load_model`."""

    source: str
    weights: str | None = None
    points: int | None = None
    up: str | None = None
    classes: tuple[str, ...] | None = None
    k: int | None = None
    pooling: str | None = None
    #: Only the caller grants this, never a study file.
    trust: bool = False
    features: str | tuple[str, ...] | None = None

    @property
    def name(self) -> str:
        path = Path(self.weights or self.source)
        return path.stem if path.suffix in (".safetensors", ".pth", ".onnx", ".pt2") else path.name

    @property
    def files(self) -> list[str | Path | None]:
        return [self.source, self.weights, BUNDLED.get(self.source)]

    def load(self) -> Network:
        network = load_model(**vars(self))
        card = network.card
        if card.layout:
            facts = [f"{card.points} points (--points)", f"trained {card.up} up (--model-up)"]
            facts += [
                f"{name} {value} (--{name})" for name, value in network.settings.items() if name in ("k", "pooling")
            ]
            if card.features:
                facts.append(f"{','.join(card.features)} after x, y, z (--features)")
            if card.classes:
                facts.append(f"classes {card.classes[0]} to {card.classes[-1]} (--classes)")
            log.info(f"{card.layout}. The file cannot tell all of these, so check them: {', '.join(facts)}.")
        return network


@dataclass(frozen=True)
class DataSpec:
    """The arguments of `load_dataset`, but for the number of points, which is the model's."""

    source: Any
    split: str = "test"
    variant: str | None = None
    limit: int | None = None
    stratified: bool = False
    up: str | None = None
    normalize: bool = True
    columns: str | tuple[str | int, ...] | None = None
    seed: int = 0

    @property
    def files(self) -> list[Any]:
        sources = (
            self.source if isinstance(self.source, Sequence) and not isinstance(self.source, str) else [self.source]
        )
        return [source for source in sources if isinstance(source, str | os.PathLike)]

    def load_for(self, card: Card, whole_scan: WholeScan | None = None) -> Dataset:
        """Load the data as that model expects it: its points, its normalisation, and its class numbers.

        Clouds that are already in memory keep their points and their scale.
        """
        if whole_scan and whole_scan.points and whole_scan.normalization:
            scans = self._scans(whole_scan.points, card.features).as_scans(whole_scan.points, whole_scan.normalization)
            check_same(scans.features, card.features)
            return scans.adapted(None, card.classes)
        if any(isinstance(own, Scan) for own in (self.source if isinstance(self.source, list) else [self.source])):
            raise WarpcertError("a Scan needs whole_scan=True; otherwise, use load_cloud")
        if isinstance(self.source, Dataset):
            data = self.source
        elif isinstance(self.source, Cloud):
            data = Dataset([self.source], [None], [0], name=self.source.name)
        elif self.files:
            data = self.load(card.points, card.features, card.wants_normalising)
        else:
            data = self.load(None, card.features, normalize=False)
        check_same(data.features, card.features)
        chosen = bool(self.files) or isinstance(self.source, Dataset | Cloud)
        assumptions.check_scale(data.clouds[0].points, card, on_purpose=chosen)
        return data.adapted(card.normalization, card.classes)

    def _scans(self, points: int, features: Features) -> Dataset:
        if isinstance(self.source, Dataset):
            return self.source
        given = self.source if isinstance(self.source, list) else [self.source]
        if given and all(isinstance(own, Scan | Cloud) for own in given):
            clouds = [as_scan(own, features=features).as_cloud(1, "sphere") for own in given]
            return Dataset(clouds, [None] * len(clouds), range(len(clouds)), name=clouds[0].name or "data")
        return self.load(points, features, whole_scan=True)

    def load_in_frames(self, frame_for: Callable[[str], Frame], card: Card) -> Dataset:
        """Load each object as it was when it was certified."""
        data = load_in_frames(
            self.source,
            frame_for,
            self.split,
            self.variant,
            self.limit,
            columns=self.columns,
            up=self.up,
            seed=self.seed,
            features=card.features,
        )
        return data.adapted(None, card.classes)

    def load(
        self, points: int | None, features: Features = (), normalize: bool = True, whole_scan: bool = False
    ) -> Dataset:
        data = load_dataset(
            points=points,
            features=features,
            whole_scan=whole_scan,
            **vars(replace(self, normalize=self.normalize and normalize)),
        )
        frames = [cloud.frame for cloud in data.clouds]
        dropped = sum(frame.dropped for frame in frames)
        if dropped:
            log.info(f"Dropped {dropped:,} rows that are not finite.")
        short = sum(frame.weights is None and len(set(frame.chosen.tolist())) < data.size for frame in frames)
        if short and not whole_scan:
            log.info(f"Repeated the points of {short:,} of the clouds, to reach {data.size}.")
        if self.up is None and self.files and data.layout == "files":
            axes = " or ".join(sorted({frame.up for frame in frames}))
            log.info(f"The {axes} axis was taken as up; if that is wrong, give --up.")
        return data
