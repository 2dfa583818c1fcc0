"""The interface between what is asked, and the runner, which stores, resumes, shards and distributes any of it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from warpcert.data.dataset import Dataset
from warpcert.deformations import Deformation
from warpcert.inference import Classifier
from warpcert.models import Network
from warpcert.runs.records import Record
from warpcert.runs.settings import Settings
from warpcert.smoothing.whole_scan import WholeScan


class Task(ABC):
    #: For the progress bar.
    title: ClassVar[str]

    @property
    @abstractmethod
    def deformation(self) -> Deformation: ...

    @property
    def vote_precision(self) -> str:
        """Of the classifier that `check` and `run` are given."""
        return "auto"

    @property
    def whole_scan(self) -> WholeScan | None:
        """Set where the objects must be loaded as whole scans."""
        return None

    def suited_to(self, data: Dataset) -> Self:
        """The task as it must be done on these objects."""
        return self

    @abstractmethod
    def check(self, classifier: Classifier, data: Dataset) -> None:
        """Refuse, before any work, what cannot be done."""

    @abstractmethod
    def settings(self, **shared: Any) -> Settings:
        """The `shared` fields of `Settings` with its own. They name the type of its records."""

    @abstractmethod
    def cost(self, network: Network) -> float:
        """Roughly what one object takes, in evaluations of a PointNet on it."""

    def planned_evaluations(self) -> int | None:
        """For one object, where the answers do not decide that."""
        return None

    def shortened(self, evaluations: int) -> Self:
        """The same kind of work in about that many evaluations, to time them."""
        return self

    @abstractmethod
    def run(self, classifier: Classifier, data: Dataset) -> list[Record]:
        """An object's records depend on that object alone, so any part of the data can be done anywhere."""
