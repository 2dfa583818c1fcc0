"""What each device can do, and how to keep its float32 honest."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import torch

from warpcert.errors import WarpcertError, first_line


def choose_device(device: str | torch.device | None) -> torch.device:
    if device in (None, "auto"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise WarpcertError(f"cannot use device {device!r}: {first_line(error)}") from error


@cache
def has_triton(device: torch.device) -> bool:
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def cpu_kernels() -> ModuleType:
    """Numba and Triton are slow to import, so neither is imported before it is used."""
    return importlib.import_module("warpcert.ops.cpu")


def kernels(device: torch.device) -> ModuleType:
    return importlib.import_module("warpcert.ops.cuda") if has_triton(device) else cpu_kernels()


def reduced_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that this device multiplies faster than float32, if any."""
    if device.type == "cuda":
        return torch.float16
    if device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return None


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Switch off TF32, bfloat16 products and autocast, whatever the caller has set."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False), torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    finally:
        for switch, precision in zip(switches, before):
            switch.fp32_precision = precision
