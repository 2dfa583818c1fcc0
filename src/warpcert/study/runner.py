"""Runs jobs on this machine's devices or on a Ray cluster, with this process as the only writer."""

import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from warpcert.ops.devices import choose_device, true_float32
from warpcert.progress import Progress, say
from warpcert.study.cluster import on_ray
from warpcert.study.jobs import Job, Smoothings, check_fit
from warpcert.study.store import Shard, Store, StoredJob
from warpcert.study.work import Finished, Piece, Row, Worker
from warpcert.verification import Verifier

Devices = str | torch.device | Sequence[str | torch.device] | None


def choose_devices(device: Devices) -> list[torch.device]:
    if device in (None, "auto") and torch.cuda.is_available():
        return [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
    names: Any = device.split(",") if isinstance(device, str) else device if isinstance(device, Sequence) else [device]
    return [choose_device(name) for name in names]


def check_jobs(jobs: Sequence[Job], device: torch.device, allow_low_accuracy: bool = False) -> None:
    for job in jobs:
        if not isinstance(job.task, Smoothings):
            Verifier(job.network, job.task, device, job.batch_size, job.precision).check_size(job.data.size)
    for job in {(job.settings["model_hash"], job.settings["data_hash"]): job for job in jobs}.values():
        check_fit(job, device, allow_low_accuracy)


def run_jobs(
    jobs: Sequence[Job],
    out: str | Path | None = None,
    *,
    shard: str | None = None,
    device: Devices = None,
    ray: str | None = None,
    allow_low_accuracy: bool = False,
    on_rows: Callable[[Piece, list[Row]], None] | None = None,
) -> list[StoredJob]:
    """Do whatever `out` does not hold yet, and return all that it then holds."""
    part, devices = Shard.parse(shard), choose_devices(device)
    check_jobs(jobs, devices[0], allow_low_accuracy)
    with closing(Store(part.file(Path(out)) if out else None, create=True)) as store:
        store.begin(jobs, part)
        todo, found = [], 0
        for number, job in enumerate(jobs):
            done = store.done(number, job.settings["kind"])
            # Offsetting by the job evens out shards when jobs have few objects.
            own = range((part.number - number) % part.total, len(job.data), part.total)
            todo.append([position for position in own if job.data.indices[position] not in done])
            found += len(done)
        if found:
            say(f"Resuming: {found:,} objects are done, {sum(map(len, todo)):,} to go")
        pieces = (piece for number, job in enumerate(jobs) for piece in _pieces(number, job, todo[number], devices[0]))
        title = "Certifying" if isinstance(jobs[0].task, Smoothings) else "Verifying"
        progress = Progress(title, sum(_weight(job) * len(positions) for job, positions in zip(jobs, todo)))
        finished = on_ray(jobs, pieces, ray) if ray else _on_devices(jobs, pieces, devices, progress)
        with progress, closing(finished):
            for piece, rows in finished:
                store.add(piece.job, jobs[piece.job], piece.data, rows)
                if on_rows:
                    on_rows(piece, rows)
                progress.advance(_weight(jobs[piece.job]) * len(piece.data))
        return store.read()


def _weight(job: Job) -> float:
    """Roughly what one object costs, in points through a PointNet."""
    if not isinstance(job.task, Smoothings):
        return job.data.size * 500 * 4 ** len(job.task.ranges)
    procedure, levels = job.task.procedure, len(job.task.levels)
    draws = min(procedure.samples, 200) if procedure.radius else procedure.samples + procedure.selection_samples
    return _weight_of_a_vote(job) * draws * (1 + (levels - 1) / 4)


def _weight_of_a_vote(job: Job) -> float:
    return job.data.size * job.network.relative_cost


def _pieces(number: int, job: Job, positions: list[int], device: torch.device) -> Iterator[Piece]:
    """A few seconds each: little is lost in a crash, and batches are still full."""
    size = max(1, min(2048, int((2**22 if device.type == "cpu" else 2**30) / _weight(job))))
    for start in range(0, len(positions), size):
        data = job.data.subset(positions[start : start + size])
        yield Piece(number, job.settings["model_hash"], job.task, data, job.precision, job.batch_size)


def _on_devices(
    jobs: Sequence[Job], pieces: Iterable[Piece], devices: list[torch.device], progress: Progress
) -> Finished:
    """A thread for each device. Results come in order."""
    idle = queue.SimpleQueue[Worker]()
    for device in devices:
        idle.put(Worker(device))

    def do(piece: Piece) -> tuple[Piece, list[Row]]:
        worker, job = idle.get(), jobs[piece.job]
        try:
            return piece, worker(piece, job.network, lambda count: progress.preview(count * _weight_of_a_vote(job)))
        finally:
            idle.put(worker)

    if len(devices) == 1:
        yield from map(do, pieces)
        return
    # The precision switches are global, so they are held here while the threads set and restore them.
    with true_float32(devices[0]), ThreadPoolExecutor(len(devices)) as pool:
        running = deque[Future[tuple[Piece, list[Row]]]]()
        for piece in pieces:
            running.append(pool.submit(do, piece))
            if len(running) >= 2 * len(devices):
                yield running.popleft().result()
        yield from (future.result() for future in running)
