"""What a job's votes earn, from its settings alone."""

from functools import cache

from warpcert.runs.jobs import StoredJob
from warpcert.runs.settings import CertifySettings
from warpcert.smoothing.confidence import Bounds, bounds_from_votes, exceeds
from warpcert.smoothing.regions import Extent

_ANY_CLOUD = Extent(1, 1.0, 1.0)


class Scorer:
    """Remembers its answers: a large run has few distinct counts."""

    def __init__(self, job: StoredJob[CertifySettings], alpha: float) -> None:
        self.job, self.alpha = job, alpha
        self.regions = [job.settings.region(level) for level in range(job.settings.levels)]
        self._extent = cache(lambda index: job.settings.extent(job.objects[index]))
        self._score = cache(self._earned)

    def score(self, index: int, level: int, votes: int, rivals: int, samples: int) -> tuple[float, float, float]:
        """The bound on the candidate's probability, the bound on its rivals', and the radius."""
        extent = self._extent(index) if self.regions[level].depends_on_cloud else _ANY_CLOUD
        return self._score(level, extent, votes, rivals, samples)

    def _earned(self, level: int, extent: Extent, votes: int, rivals: int, samples: int) -> tuple[float, float, float]:
        region, settings = self.regions[level], self.job.settings
        if settings.procedure.radius:
            needed = region.needed_probability(settings.procedure.radius, extent)
            bounds = Bounds.from_top(needed if exceeds(needed, votes, samples, self.alpha) else 0.0)
        else:
            bounds = bounds_from_votes(votes, rivals, samples, self.alpha, settings.protocol)
        return bounds.top, bounds.rival, region.radius(bounds, extent)
