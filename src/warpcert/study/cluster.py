"""Pieces as Ray tasks. Ray runs a piece again if its worker is lost; draws are seeded, so the result is the same."""

import os
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from typing import Any

from warpcert.errors import WarpcertError, first_line
from warpcert.models import Network
from warpcert.ops.devices import choose_device
from warpcert.study.jobs import Job
from warpcert.study.work import Finished, Piece, Row, Worker

_RETRIES = 8


@cache
def _worker() -> Worker:
    return Worker(choose_device(None))


def do_piece(piece: Piece, network: Network) -> list[Row]:
    return _worker()(piece, network)


def on_ray(jobs: Sequence[Job], pieces: Iterable[Piece], address: str) -> Finished:
    """`address` is `local` for a new cluster on this machine, `auto` for a running one, or its `host:port`."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Despite its name: stay on loopback.
    from unittest.mock import patch

    try:
        import ray
    except ImportError as error:
        raise WarpcertError("Ray is not installed; install warpcert with its ray extra") from error
    ours = not ray.is_initialized()
    try:
        if ours:
            # A new cluster's API server asks cloud metadata addresses where it runs, even with statistics off.
            with patch("ray._private.node.Node.start_api_server"):
                ray.init(address, log_to_driver=False, logging_level="ERROR")
        resources = ray.cluster_resources()
        # max_calls=0 keeps GPU workers, and their inference plans, from one piece to the next.
        task = ray.remote(num_cpus=1, num_gpus=int("GPU" in resources), max_retries=_RETRIES, max_calls=0)(do_piece)
        networks = {key: ray.put(job.network) for key, job in {job.settings["model_hash"]: job for job in jobs}.items()}
        waiting, running = iter(pieces), dict[Any, Piece]()
        while True:
            slots = 2 * int(ray.cluster_resources().get("GPU" if "GPU" in resources else "CPU", 1))
            for piece in islice(waiting, max(0, slots - len(running))):
                running[task.remote(piece, networks[piece.model_hash])] = piece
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
