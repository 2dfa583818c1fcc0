"""All that a job's results depend on, and apart from that, what they are called."""

import hashlib
import json
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, fields
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np

from warpcert.certification.procedure import Procedure
from warpcert.data.frame import Frame
from warpcert.deformations import Deformation
from warpcert.runs.records import AttackRecord, CertificateRecord, StoredObject, VerdictRecord
from warpcert.smoothing.confidence import Bounds
from warpcert.smoothing.edits import MostEdits, most_edits, with_edits
from warpcert.smoothing.regions import Extent, Free, Region, region_of
from warpcert.smoothing.whole_scan import WholeScan
from warpcert.units import Unit, shared_unit

#: Numbers that a function gave on fixed inputs. Machines round them differently, so they are compared, not hashed.
Behaviour = tuple[float, ...]


def models_agree(a: Behaviour, b: Behaviour) -> bool:
    """A run that recorded no behaviour is known by its hash alone."""
    if not a or not b:
        return True
    return len(a) == len(b) and bool(np.allclose(a, b, rtol=0, atol=1e-3 * np.abs(a).max()))


def geometries_agree(a: Behaviour, b: Behaviour) -> bool:
    """On as many digests as both have."""
    return all(np.isclose(first, second, rtol=1e-6, atol=1e-9) for first, second in zip(a, b))


@dataclass(frozen=True)
class Labels:
    """They change no result."""

    model: str
    dataset: str
    #: Other α that the report shows the same votes at.
    alphas: tuple[float, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Part:
    """A deformation, or one part of a composition, as far as its results need to be read."""

    name: str
    unit: Unit
    parameters: int = 1
    measure: str = ""
    per_point: bool = False

    @classmethod
    def each_of(cls, deformation: Deformation) -> tuple["Part", ...]:
        parts = deformation.components
        return tuple(cls(part.name, part.unit, len(part.parameters), part.measure, part.per_point) for part in parts)


@dataclass(frozen=True)
class PartNoise:
    """What a part's votes certify: the name of its region, and the norm that measures its size."""

    region: str
    norm: str


@dataclass(frozen=True, kw_only=True)
class Settings(ABC):
    #: The task's name, and the table, type and key of its records.
    kind: ClassVar[str]
    table: ClassVar[str]
    record: ClassVar[Any]
    key: ClassVar[tuple[str, ...]] = ("object",)

    labels: Labels
    model_hash: str
    model_behaviour: Behaviour = ()
    #: The model has other weights at other σ, and those jobs are one sweep.
    weights_per_sigma: bool = False
    data_hash: str
    #: None where that is not known.
    objects: int | None
    points: int
    features: tuple[str, ...] = ()
    classes: tuple[str, ...] | None = None
    #: What a length of 1 is.
    length_unit: str = field(default="units of the model's input", compare=False)
    parts: tuple[Part, ...]
    geometry: Behaviour = ()
    precision: str = "auto"

    @property
    def deformation(self) -> str:
        return "+".join(part.name for part in self.parts)

    @property
    def title(self) -> str:
        return f"{self.kind} {self.deformation}, {self.labels.model} on {self.labels.dataset}"

    @cached_property
    def unit(self) -> Unit:
        return shared_unit(part.unit for part in self.parts)

    @property
    def levels(self) -> int:
        """Records for each object."""
        return 1

    @property
    def has_evidence(self) -> bool:
        """Its results came with what an audit needs."""
        return True

    @classmethod
    def table_definition(cls) -> str:
        columns = [f"{name} {_COLUMN_TYPES.get(own, 'INTEGER')}" for name, own in cls.record.__annotations__.items()]
        columns += ["seal TEXT", f"PRIMARY KEY (job, {', '.join(cls.key)})"]
        return f"CREATE TABLE {cls.table} (job INTEGER, {', '.join(columns)}) WITHOUT ROWID"

    def to_json(self) -> str:
        return json.dumps({"kind": self.kind, **asdict(self)})

    def differences(self, other: "Settings") -> list[str]:
        """What would make the other job's results differ from this one's, in a user's words."""
        if type(other) is not type(self):
            return ["the task"]
        own, theirs = self._flat(), other._flat()
        found = {_WORDS.get(name, name) for name in own if own[name] != theirs[name]}
        if not models_agree(self.model_behaviour, other.model_behaviour):
            found.add(_WORDS["model_hash"])
        if not geometries_agree(self.geometry, other.geometry):
            found.add("the deformation's geometry")
        return sorted(found)

    @property
    def digest(self) -> str:
        """The same on every machine, and under any labels."""
        return hashlib.sha256(repr(sorted(self._flat().items())).encode()).hexdigest()[:16]

    def _flat(self) -> dict[str, Any]:
        values = {own.name: getattr(self, own.name) for own in fields(self) if own.name not in _NOT_COMPARED}
        procedure = values.pop("procedure", None)
        return values | {"deformation": self.deformation, "unit": self.unit} | (asdict(procedure) if procedure else {})

    @abstractmethod
    def described(self) -> dict[str, Any]:
        """The task's own settings, as fields of each JSON record."""

    @abstractmethod
    def describe(self, record: Any, stored: StoredObject, frame: dict[str, Any] | None) -> dict[str, Any]:
        """One result, as fields of its JSON record."""


_COLUMN_TYPES: dict[Any, str] = {float: "REAL", float | None: "REAL", str: "TEXT"}
_NOT_COMPARED = ("labels", "model_behaviour", "geometry", "length_unit", "parts")
_WORDS = {"model_hash": "the model's weights or code", "data_hash": "data"}


@dataclass(frozen=True, kw_only=True)
class NoiseSettings(Settings):
    """Of results about a smoothed classifier."""

    smoothing: str
    protocol: str
    guarantee: str
    norm: str
    #: One for each part. There are none for results that came without their votes.
    noises: tuple[PartNoise, ...]
    sigmas: tuple[tuple[float, ...], ...]
    procedure: Procedure
    whole_scan: WholeScan | None = None
    #: A deformed object must be read with the centre and scale that were certified.
    framed: bool = True


@dataclass(frozen=True, kw_only=True)
class CertifySettings(NoiseSettings):
    kind = "certify"
    table = "certificates"
    record = CertificateRecord
    key = ("object", "level")

    #: α was divided among this many σ, so that whoever holds an object may take its best one.
    alpha_split: int = 1

    @property
    def levels(self) -> int:
        return len(self.sigmas)

    @property
    def has_evidence(self) -> bool:
        return bool(self.noises)

    @property
    def any_size_holds(self) -> bool:
        """Normalising each draw undoes the whole deformation, so a radius says less than was proved."""
        return {noise.region for noise in self.noises} == {Free.name}

    def region(self, level: int) -> Region:
        region = region_of([noise.region for noise in self.noises], self.sigmas[level])
        return with_edits(region, self.procedure.edits)

    def extent(self, stored: StoredObject) -> Extent:
        if self.whole_scan:
            return Extent.of_scan(self.points, json.loads(stored.frame or "")["scan"], self.framed)
        return Extent.of(stored.points)

    def scan_length(self, part: int, size: float, frame: dict[str, Any]) -> float:
        """A length in that scan's own units."""
        if self.whole_scan:
            return size
        return Frame.from_json(frame).scan_length(size, self.parts[part].per_point and self.noises[part].norm == "l2")

    def described(self) -> dict[str, Any]:
        procedure = self.procedure
        described = {
            "guarantee": self.guarantee,
            "norm": self.norm,
            "smoothing": self.smoothing,
            "protocol": self.protocol,
            "alpha": procedure.alpha,
            "alpha_split": self.alpha_split,
            "selection_samples": procedure.selection_samples,
            "stopping_rule": procedure.stopping_rule,
            "seed": procedure.seed if self.noises else None,
        }
        if procedure.radius:
            described |= {"asked_radius": one_or_list(procedure.radius), "max_samples": procedure.samples}
        if self.whole_scan:
            sampler = {"units": self.whole_scan.units, "normalization": self.whole_scan.normalization}
            described |= {**sampler, **procedure.edits._asdict()}
        return described | {"whole_scan": self.whole_scan is not None}

    def describe(self, record: CertificateRecord, stored: StoredObject, frame: dict[str, Any] | None) -> dict[str, Any]:
        described: dict[str, Any] = {
            "prediction": record.candidate if record.radius > 0 else None,
            "radius": record.radius,
            "sigma": one_or_list(self.sigmas[record.level]),
            "p_lower": record.p_lower,
            "p_rival": record.p_rival,
            "samples": record.samples,
            "evaluations": record.evaluations,
            "candidate": record.candidate,
            "clean_prediction": record.clean_prediction,
            "precision": record.precision,
            "votes": json.loads(record.counts),
        }
        if self.procedure.radius:
            described["certified"] = record.radius > 0
        bounds = Bounds(record.p_lower, record.p_rival)
        if len(self.parts) > 1 and self.noises:
            radii = self.region(record.level).part_radii(bounds, self.extent(stored))
            described["part_radii"] = {part.name: radius for part, radius in zip(self.parts, radii)}
        elif self.unit == "length" and frame:
            described["scan_radius"] = self.scan_length(0, record.radius, frame)
        if self.whole_scan:
            extent = self.extent(stored)
            most = most_edits(bounds, extent) if record.radius > 0 else MostEdits(0, 0, 0)
            described["scan_points"] = extent.scan_points
            described |= {f"most_{edit}": count for edit, count in most._asdict().items()}
        return described


@dataclass(frozen=True, kw_only=True)
class VerifySettings(Settings):
    kind = "verify"
    table = "verdicts"
    record = VerdictRecord

    ranges: tuple[tuple[float, float], ...]
    tolerance: float | None
    budget: int
    jitter: float = 0.0

    @property
    def parameter_units(self) -> list[Unit]:
        return [part.unit for part in self.parts for _ in range(part.parameters)]

    def described(self) -> dict[str, Any]:
        described = {"ranges": list(map(list, self.ranges)), "tolerance": self.tolerance, "budget": self.budget}
        return described | {"jitter": self.jitter} if self.jitter else described

    def describe(self, record: VerdictRecord, stored: StoredObject, frame: dict[str, Any] | None) -> dict[str, Any]:
        counterexample = json.loads(record.counterexample)
        moves = {"counterexample_moves": json.loads(record.counterexample_moves)} if self.jitter else {}
        return {
            "prediction": record.prediction,
            "status": record.status,
            "counterexample": counterexample,
            "counterexample_class": record.counterexample_class,
            **moves,
            "proved_bound": record.proved_bound,
            "boxes": record.boxes,
        }


@dataclass(frozen=True, kw_only=True)
class AttackSettings(NoiseSettings):
    """It has one σ, or none for the plain network."""

    kind = "attack"
    table = "attacks"
    record = AttackRecord

    #: Set where the size is a number of points that are `added`, `deleted` or `moved`.
    edit: str | None = None
    max_size: float | None = None
    #: The `digest` of the job whose results were attacked, and how many results were attacked together.
    against: str | None = None
    among: int = 1

    @property
    def change(self) -> str:
        return f"points {self.edit}" if self.edit else self.deformation

    @property
    def title(self) -> str:
        sigma = "".join(f" at σ = {'+'.join(f'{part:.3g}' for part in sigma)}" for sigma in self.sigmas)
        return f"attack by {self.change}{sigma}, {self.labels.model} on {self.labels.dataset}"

    def described(self) -> dict[str, Any]:
        smoothed = {
            name: getattr(self, name) if self.sigmas else None for name in ("smoothing", "protocol", "guarantee")
        }
        return {
            "norm": self.norm,
            "edit": self.edit,
            "sigma": one_or_list(self.sigmas[0]) if self.sigmas else None,
            **smoothed,
            "alpha": self.procedure.alpha if self.sigmas else None,
            "seed": self.procedure.seed,
            "max_size": self.max_size,
            "whole_scan": self.whole_scan is not None,
        }

    def describe(self, record: AttackRecord, stored: StoredObject, frame: dict[str, Any] | None) -> dict[str, Any]:
        edit, sizes = json.loads(record.edit), zip(self.parts, json.loads(record.part_sizes))
        return {
            "prediction": record.prediction,
            "size": record.size,
            "attacked_class": record.attacked_class,
            "parameters": json.loads(record.parameters),
            "part_sizes": {part.name: size for part, size in sizes} or None,
            "added": edit["added"],
            "added_at": edit["at"] or None,
            "deleted": edit["deleted"],
            "deleted_near": edit["near"] or None,
            "votes": json.loads(record.counts) or None,
            "evaluations": record.evaluations,
            "certified_radius": record.certified_radius,
            "inside_certified_set": bool(record.inside),
        }


KINDS: dict[str, type[Settings]] = {kind.kind: kind for kind in (CertifySettings, VerifySettings, AttackSettings)}


def settings_from_json(text: str) -> Settings:
    return _adapter(json.loads(text)["kind"]).validate_json(text)


@cache
def _adapter(kind: str) -> Any:
    from pydantic import TypeAdapter  # Slow to import, and a run that is not stored never needs it.

    return TypeAdapter(KINDS[kind])


def one_or_list(values: tuple[float, ...]) -> float | list[float]:
    return values[0] if len(values) == 1 else list(values)
