"""One single-threaded worker for each CPU core: its activations stay in that core's cache, and it meets no barrier."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


def map_batches(function: Callable[..., Result], size: int, *tensors: Tensor) -> list[Result]:
    """Call `function`, without gradients, on even batches of at most `size` rows of the tensors."""
    rows, threads = len(tensors[0]), torch.get_num_threads() if tensors[0].is_cpu else 1
    count = max(1, min(rows, -(-rows // (size * threads)) * threads))
    batches = [tensor.tensor_split(count) for tensor in tensors]
    return list((map if threads == 1 else _pool(threads, os.getpid()).map)(torch.inference_mode()(function), *batches))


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
