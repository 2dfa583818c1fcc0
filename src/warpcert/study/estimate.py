"""What a study will cost, from a short trial of each job."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from warpcert.certification import polls
from warpcert.smoothing import Extent
from warpcert.study.jobs import Job, Smoothings
from warpcert.study.work import CertificateRow, Piece, Worker

_TRIAL_SECONDS = 0.5


class Estimate(NamedTuple):
    #: Of the network; verification counts none.
    evaluations: int
    seconds: float


def estimate(jobs: Sequence[Job], device: torch.device) -> list[Estimate]:
    worker, rates, estimates = Worker(device), dict[tuple[str, int], float](), []
    for job in jobs:
        key = (job.settings["model_hash"], job.data.size)
        if isinstance(job.task, Smoothings) and not job.task.procedure.radius:
            if key not in rates:
                short = replace(
                    job.task.procedure, samples=max(16, min(1000, 2**18 // job.data.size)), selection_samples=1
                )
                trial = _trial(worker, job, Smoothings(job.task.levels[:1], short))
                rates[key] = trial.seconds / trial.evaluations
            evaluations = _evaluations(job.task) * len(job.data)
            estimates.append(Estimate(evaluations, evaluations * rates[key]))
        else:
            estimates.append(_trial(worker, job, job.task))
    return estimates


def _trial(worker: Worker, job: Job, task: object) -> Estimate:
    """Do ever more objects until that takes long enough to time, and scale to the whole dataset."""
    for count in (1, 1, 4, 16, 64, 256):  # The first only warms up.
        data = job.data.subset(range(0, len(job.data), -(-len(job.data) // count)))
        piece = Piece(0, job.settings["model_hash"], task, data, job.precision, job.batch_size)  # type: ignore[arg-type]
        started = time.perf_counter()
        rows = worker(piece, job.network)
        seconds = time.perf_counter() - started
        if count > 1 and seconds > _TRIAL_SECONDS:
            break
    evaluations = sum(row.evaluations for row in rows if isinstance(row, CertificateRow))
    return Estimate(round(evaluations * len(job.data) / len(data)), seconds * len(job.data) / len(data))


def _evaluations(task: Smoothings) -> int:
    """The cost of one object does not depend on the votes, so the real procedure runs on made-up ones."""
    poll, total = polls.certify(task.levels, task.procedure, 0, Extent(1, 1.0, 1.0)), 0
    try:
        draws = next(poll)
        while True:
            total += len(draws.keys)
            draws = poll.send(np.zeros(len(draws.keys), np.int64))
    except StopIteration:
        return total
