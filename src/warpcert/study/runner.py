"""Runs jobs on this machine's devices or on a Ray cluster, with this process as the only writer."""

import logging
import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from warpcert.ops.devices import choose_device, true_float32
from warpcert.progress import Progress
from warpcert.runs.jobs import StoredJob
from warpcert.runs.records import Record, StoredObject
from warpcert.runs.settings import Settings
from warpcert.runs.shards import Shard
from warpcert.runs.store import Store
from warpcert.study.cluster import on_ray
from warpcert.study.jobs import Job
from warpcert.study.processes import ProcessWorker, can_send
from warpcert.study.workers import Finished, Piece, Worker

log = logging.getLogger(__name__)
Devices = str | torch.device | Sequence[str | torch.device] | None


@dataclass(frozen=True)
class Execution:
    """Where jobs run, and where their results go. None of it changes a result."""

    out: str | Path | None = None
    shard: str | None = None
    device: Devices = None
    ray: str | None = None
    allow_low_accuracy: bool = False

    def workers(self) -> list[Worker]:
        device = self.device
        names: Sequence[str | torch.device | None]
        if device in (None, "auto") and torch.cuda.is_available():
            names = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
        elif isinstance(device, str):
            names = device.split(",")
        else:
            names = device if isinstance(device, Sequence) else [device]
        return [Worker(choose_device(name)) for name in names]


def check_jobs(jobs: Sequence[Job], worker: Worker, allow_low_accuracy: bool) -> list[Settings]:
    """Refuse whatever can be refused before the work starts, and say what each job's results will depend on."""
    for job in jobs:
        job.task.check(worker.classifier(job.network, job.task, job.batch_size), job.data)
    settings, fitted = [], set()
    for job in jobs:
        classifier = worker.classifier(job.network, job.task, job.batch_size)
        if (job.network, job.data.fingerprint) not in fitted:
            job.check_fit(classifier, allow_low_accuracy)
            fitted.add((job.network, job.data.fingerprint))
        settings.append(job.settings(classifier))
    return settings


def run_jobs(
    jobs: Sequence[Job], execution: Execution, on_results: Callable[[StoredJob[Any]], None] | None = None
) -> list[StoredJob[Any]]:
    """Do whatever the run does not hold yet, and return all that it then holds."""
    shard, workers = Shard.parse(execution.shard), execution.workers()
    settings = check_jobs(jobs, workers[0], execution.allow_low_accuracy)
    with closing(Store(shard.file(Path(execution.out)) if execution.out else None)) as store:
        store.begin(settings, shard)
        todo = _still_to_do(jobs, [store.done(number, own) for number, own in enumerate(settings)], shard)
        progress = Progress(jobs[0].task.title, sum(job.cost * len(positions) for job, positions in zip(jobs, todo)))
        if execution.ray:
            finished = on_ray(jobs, lambda on_gpu: _pieces(jobs, todo, on_gpu), execution.ray)
        else:
            finished = _on_devices(jobs, _pieces(jobs, todo, workers[0].device.type != "cpu"), workers, progress)
        with progress, closing(finished):
            for piece, records in finished:
                data = piece.data
                objects = dict(zip(data.indices, map(StoredObject.of, data.clouds, data.labels)))
                store.add(piece.job, settings[piece.job], objects, records)
                if on_results:
                    on_results(StoredJob.of(settings[piece.job], objects, records))
                progress.advance(jobs[piece.job].cost * len(data))
        return store.read(settings)


def _still_to_do(jobs: Sequence[Job], done: Sequence[set[int]], shard: Shard) -> list[list[int]]:
    todo = []
    for number, job in enumerate(jobs):
        # Offsetting by the job evens out shards when jobs have few objects.
        own = range((shard.number - number) % shard.total, len(job.data), shard.total)
        todo.append([position for position in own if job.data.indices[position] not in done[number]])
    if any(done):
        log.info(f"Resuming: {sum(map(len, done)):,} objects are done, {sum(map(len, todo)):,} to go")
    return todo


def _pieces(jobs: Sequence[Job], todo: Sequence[list[int]], on_gpu: bool) -> Iterator[Piece]:
    """A few seconds each: little is lost in a crash, and batches are still full."""
    for number, (job, positions) in enumerate(zip(jobs, todo)):
        size = max(1, min(2048, int((2**30 if on_gpu else 2**22) / job.cost)))
        for start in range(0, len(positions), size):
            yield Piece(number, job.task, job.data.subset(positions[start : start + size]), job.batch_size)


def _on_devices(jobs: Sequence[Job], pieces: Iterable[Piece], workers: list[Worker], progress: Progress) -> Finished:
    """With several devices, a process for each. Results come in order."""
    pieces, idle = list(pieces), queue.SimpleQueue[Worker | ProcessWorker]()
    workers = workers[: max(1, len(pieces))]

    def do(piece: Piece) -> tuple[Piece, list[Record]]:
        worker, network = idle.get(), jobs[piece.job].network
        weight = piece.data.size * network.relative_cost
        try:
            return piece, worker.do(piece, network, lambda votes: progress.preview(votes * weight))
        finally:
            idle.put(worker)

    if len(workers) == 1:
        idle.put(workers[0])
        yield from map(do, pieces)
        return
    apart, threads = all(map(can_send, jobs)), max(1, torch.get_num_threads() // len(workers))
    # The precision switches are global, so they are held here while the threads set and restore them.
    with true_float32(workers[0].device), ThreadPoolExecutor(len(workers)) as pool, ExitStack() as processes:
        for worker in workers:
            idle.put(processes.enter_context(closing(ProcessWorker(worker.device, threads))) if apart else worker)
        running = deque[Future[tuple[Piece, list[Record]]]]()
        for piece in pieces:
            running.append(pool.submit(do, piece))
            if len(running) >= 2 * len(workers):
                yield running.popleft().result()
        yield from (future.result() for future in running)
