"""One single-threaded worker for each CPU core: its activations stay in that core's cache, and it meets no barrier."""

import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from warpcert.ops.fallback import is_reference_only, reference_only

Result = TypeVar("Result")


def map_batches(function: Callable[..., Result], size: int, *tensors: Tensor) -> list[Result]:
    """Call `function`, without gradients, on even batches of at most `size` rows of the tensors."""
    _keep_freed_memory()
    rows = len(tensors[0])
    threads = torch.get_num_threads() if tensors[0].is_cpu else 1
    rounds = math.ceil(rows / (size * threads))
    count = max(1, min(rows, rounds * threads))
    batches = zip(*(tensor.tensor_split(count) for tensor in tensors))
    callers_mode = reference_only if is_reference_only() else nullcontext

    def run(batch: tuple[Tensor, ...]) -> Result:
        with torch.inference_mode(), callers_mode():
            return function(*batch)

    if threads == 1:
        return [run(batch) for batch in batches]
    return list(_pool(threads, os.getpid()).map(run, batches))


@cache
def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, so each tile would fault its pages in afresh.

    It stops doing so for blocks up to the largest yet freed, if that is under 32 MiB. This one is never touched.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


@cache
def _pool(count: int, process: int) -> ThreadPoolExecutor:
    """Cached by process too, since a forked child inherits the pool without its threads."""
    pool, everyone = ThreadPoolExecutor(count), threading.Barrier(count)

    def settle(_: int) -> None:
        torch.get_num_threads()  # PyTorch would otherwise reset a new thread's count at its first operation.
        everyone.wait()
        torch.set_num_threads(1)

    list(pool.map(settle, range(count)))
    torch.set_num_threads(count)
    return pool
