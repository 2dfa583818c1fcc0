"""Sends an operation to the Numba or Triton kernel that its device has, with the reference to fall back on."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from warpcert.ops import devices
from warpcert.ops.fallback import Result, is_reference_only, kernel_or_reference

#: Given the module of kernels. It returns None for input that they do not take.
Kernel = Callable[[ModuleType], Result | None]


def numba_or(
    device: torch.device, kernel: Kernel[Result], reference: Callable[[], Result], module: str = "cpu"
) -> Result:
    if device.type != "cpu":
        return reference()
    # Numba and Triton are slow to import, and may fail to, so each is imported as part of its first call.
    return kernel_or_reference("Numba", lambda: kernel(importlib.import_module(f"warpcert.ops.{module}")), reference)


def triton_or(device: torch.device, kernel: Kernel[Result], reference: Callable[[], Result]) -> Result:
    if is_reference_only() or not devices.has_triton(device):
        return reference()
    return kernel_or_reference("Triton", lambda: kernel(importlib.import_module("warpcert.ops.cuda")), reference)


def run(reference: Callable[..., Tensor], first: Tensor, *others: Any) -> Tensor:
    """Call the function in `cpu.py` or `cuda.py` that has the name of `reference`, or else `reference` itself."""
    if is_reference_only():
        return reference(first, *others)
    choose = triton_or if devices.has_triton(first.device) else numba_or
    return choose(
        first.device,
        lambda kernels: getattr(kernels, reference.__name__)(first, *others),
        lambda: reference(first, *others),
    )
