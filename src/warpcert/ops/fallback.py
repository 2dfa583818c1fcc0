"""When an operation runs its PyTorch reference in place of a kernel: on request, in an export, or after a failure."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from warpcert.errors import first_line

Result = TypeVar("Result")

_logger = logging.getLogger(__name__)
_thread = threading.local()
_failed_libraries: set[str] = set()
_failures_lock = threading.Lock()


@contextmanager
def reference_only() -> Iterator[None]:
    """Run public PyTorch operations only, on every device, in this thread and the `map_batches` that it calls."""
    before = getattr(_thread, "reference_only", False)
    _thread.reference_only = True
    try:
        yield
    finally:
        _thread.reference_only = before


def is_tracing() -> bool:
    """Whether a graph is being recorded, so that no step may depend on the data or on the batch's size."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_reference_only() -> bool:
    return is_tracing() or getattr(_thread, "reference_only", False)


def kernel_or_reference(library: str, kernel: Callable[[], Result | None], reference: Callable[[], Result]) -> Result:
    """`kernel()` where kernels are allowed and `library` works, and otherwise `reference()`."""
    if is_reference_only():
        return reference()
    return with_fallback(library, kernel, reference)


def with_fallback(library: str, call: Callable[[], Result | None], fallback: Callable[[], Result]) -> Result:
    """`call()`, or `fallback()` if it declines by returning None, or fails. A library that fails is not used again."""
    if library in _failed_libraries:
        return fallback()
    try:
        result = call()
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        cause = first_line(error)
    else:
        return fallback() if result is None else result
    # If this raises too, the input was at fault, and the library stays in use.
    result = fallback()
    with _failures_lock:
        if library not in _failed_libraries:
            _failed_libraries.add(library)
            _logger.warning("%s failed (%s); using plain PyTorch in its place, which is slower", library, cause)
    return result
