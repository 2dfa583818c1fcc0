"""Pieces as Ray tasks. Ray runs a piece again if its worker is lost; draws are seeded, so the result is the same."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from warpcert.errors import WarpcertError, first_line
from warpcert.models import Network
from warpcert.ops.devices import choose_device
from warpcert.runs.records import Record
from warpcert.study.jobs import Job
from warpcert.study.workers import Finished, Piece, Worker

_RETRIES = 8
#: The first and last versions of Ray on which `_start` was seen to work. It reaches into Ray's private code.
_TESTED_RAY = ((2, 40), (2, 61))


@cache
def _worker() -> Worker:
    return Worker(choose_device(None))


@lru_cache(1)
def _fetched(reference: Any) -> Network:
    """The same object for each piece, so that the worker keeps it ready."""
    import ray

    return ray.get(reference)


def do_piece(piece: Piece, network: list[Any]) -> list[Record]:
    """In a list, a reference arrives as it is. Bare, Ray would fetch a new copy of the network for each piece."""
    return _worker().do(piece, _fetched(network[0]))


def on_ray(jobs: Sequence[Job], pieces: Callable[[bool], Iterator[Piece]], address: str) -> Finished:
    """`address` is `local` for a new cluster on this machine, `auto` for a running one, or its `host:port`.

    `pieces` is told whether the workers have GPUs, which this machine need not have.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Despite its name: stay on loopback.
    try:
        import ray
    except ImportError as error:
        raise WarpcertError("Ray is not installed; install warpcert with its ray extra") from error
    ours = not ray.is_initialized()
    try:
        if ours:
            _start(ray, address)
        on_gpu = "GPU" in ray.cluster_resources()
        # max_calls=0 keeps GPU workers, and their networks, from one piece to the next.
        task = ray.remote(num_cpus=1, num_gpus=int(on_gpu), max_retries=_RETRIES, max_calls=0)(do_piece)
        networks = {network: ray.put(network) for network in {job.network for job in jobs}}
        waiting, running = pieces(on_gpu), dict[Any, Piece]()
        while True:
            slots = 2 * int(ray.cluster_resources().get("GPU" if on_gpu else "CPU", 1))
            for piece in islice(waiting, max(0, slots - len(running))):
                running[task.remote(piece, [networks[jobs[piece.job].network]])] = piece
            if not running:
                return
            [ready], _ = ray.wait(list(running))
            yield running.pop(ready), ray.get(ready)
    except (ray.exceptions.RayError, ConnectionError) as error:
        cause = first_line(getattr(error, "cause", error))
        raise WarpcertError(f"Ray failed: {cause}. Finished objects are stored; the same command resumes") from error
    finally:
        if ours:
            ray.shutdown()


def _start(ray: Any, address: str) -> None:
    """A new cluster's API server asks cloud metadata addresses where it runs, and Ray has no public switch for it."""
    if address != "local":
        ray.init(address, log_to_driver=False, logging_level="ERROR")
        return
    oldest, newest = _TESTED_RAY
    if not oldest <= tuple(map(int, ray.__version__.split(".")[:2])) <= newest:
        tested = "{}.{} to {}.{}".format(*oldest, *newest)
        raise WarpcertError(
            f"--ray local is tested with Ray {tested}, not {ray.__version__}; "
            "start a cluster with `ray start --head`, and use --ray auto"
        )
    from unittest.mock import patch

    with patch("ray._private.node.Node.start_api_server"):
        ray.init(address, log_to_driver=False, logging_level="ERROR")
