"""The tables of a study file."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from warpcert.verification.question import DEFAULT_BUDGET, DEFAULT_TOLERANCE

Number = float | str
Probability = Annotated[float, Field(gt=0, lt=1)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class CheckpointTable(Table):
    """Weights that replace a model's own wherever the given fields match."""

    model: str
    weights: str | None = None
    dataset: str | None = None
    deformation: str | None = None
    sigma: Number | None = None
    points: int | None = None


class ModelTable(Table):
    """A name, a `ModelSpec`, and its replacements."""

    name: str
    model: str | None = None
    weights: str | None = None
    points: int | None = None
    up: str | None = None
    classes: tuple[str, ...] | None = None
    k: int | None = None
    pooling: str | None = None
    features: str | tuple[str, ...] | None = None
    checkpoints: list[CheckpointTable] = []


class DatasetTable(Table):
    """A name and a `DataSpec`."""

    name: str
    path: str
    split: str = "test"
    variant: str | None = None
    limit: int | None = None
    stratified: bool = False
    up: str | None = None
    normalize: bool = True
    columns: str | tuple[str | int, ...] | None = None
    #: For the blocks that take it as whole scans.
    units: str | None = None


class Block(Table):
    deformations: list[str] = Field(min_length=1)
    models: list[str] | None = Field(None, min_length=1)
    datasets: list[str] | None = Field(None, min_length=1)
    points: list[int] | None = Field(None, min_length=1)


class Voting(Table):
    protocol: str = "default"
    samples: int = 1000
    selection_samples: int = 100
    alpha: Probability = 0.001
    alphas: tuple[Probability, ...] = ()
    share: bool = True


class CertifyBlock(Block, Voting):
    sigmas: list[Number | list[Number]] | None = None
    radius: Number | list[Number] | None = None
    whole_scan: bool | None = None
    added: int = 0
    deleted: int = 0


class VerifyBlock(Block):
    #: There are none for jitter alone.
    deformations: list[str] = []
    jitter: Number | None = None
    bounds: list[Number | list[Number]] | None = Field(None, min_length=1)
    tolerance: Number = DEFAULT_TOLERANCE
    budget: int = DEFAULT_BUDGET


class Study(Voting):
    seed: int = 0
    precision: str = "auto"
    models: list[ModelTable] = Field(min_length=1)
    datasets: list[DatasetTable] = Field(min_length=1)
    certify: list[CertifyBlock] = []
    verify: list[VerifyBlock] = []
