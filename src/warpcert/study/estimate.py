"""What a study will cost, from a short trial of each job."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from warpcert.models import Network
from warpcert.study.jobs import Job
from warpcert.study.workers import Piece, Worker
from warpcert.tasks import Task

_TRIAL_SECONDS = 0.5


class Estimate(NamedTuple):
    #: Of the network; verification counts none.
    evaluations: int
    seconds: float


def estimate(jobs: Sequence[Job], worker: Worker) -> list[Estimate]:
    seconds_each, estimates = dict[tuple[Network, int], float](), []
    for job in jobs:
        planned, key = job.task.planned_evaluations(), (job.network, job.data.size)
        if planned is None:
            estimates.append(_trial(worker, job, job.task))
            continue
        if key not in seconds_each:
            affordable = 2**20 // (job.data.size * job.network.relative_cost)
            trial = _trial(worker, job, job.task.shortened(max(256, min(1000, affordable))))
            seconds_each[key] = trial.seconds / trial.evaluations
        evaluations = planned * len(job.data)
        estimates.append(Estimate(evaluations, evaluations * seconds_each[key]))
    return estimates


def _trial(worker: Worker, job: Job, task: Task) -> Estimate:
    """Do ever more objects until that takes long enough to time, and scale to the whole dataset."""
    for count in (1, 1, 4, 16, 64, 256):  # The first only warms up.
        data = job.data.subset(range(0, len(job.data), -(-len(job.data) // count)))
        started = time.perf_counter()
        records = worker.do(Piece(0, task, data, job.batch_size), job.network)
        seconds = time.perf_counter() - started
        if count > 1 and seconds > _TRIAL_SECONDS:
            break
    evaluations, scale = sum(getattr(record, "evaluations", 0) for record in records), len(job.data) / len(data)
    return Estimate(round(evaluations * scale), seconds * scale)
