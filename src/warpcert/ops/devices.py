"""What each device can do, and how to keep its float32 honest."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from warpcert.errors import WarpcertError, first_line
from warpcert.ops.fallback import with_fallback

#: What a warning calls PyTorch's private ways into that library.
ONEDNN = "oneDNN"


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


def is_recording(tensor: Tensor) -> bool:
    """Whether work on it goes into a CUDA graph, in which nothing may wait for the GPU."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _has_bfloat16() -> bool:
    """Whether the processor has bfloat16 products, and oneDNN will use them. Its settings can forbid that."""

    def ask() -> bool:
        return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()

    return torch.backends.mkldnn.is_available() and with_fallback(ONEDNN, ask, lambda: False)


def onednn_takes(tensor: Tensor) -> bool:
    if not tensor.is_cpu:
        return False
    if tensor.dtype == torch.bfloat16:
        return _has_bfloat16()
    return tensor.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def reduced_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that this device multiplies faster than float32, if any."""
    if device.type == "cuda":
        return torch.float16
    if device.type == "cpu" and _has_bfloat16():
        return torch.bfloat16
    return None


def inference_dtype(device: torch.device) -> torch.dtype | None:
    """As `reduced_dtype`, or else what `integer_dtype` gives."""
    return reduced_dtype(device) or integer_dtype(device)


def integer_dtype(device: torch.device) -> torch.dtype | None:
    """int16, where one instruction multiplies two pairs of them. Elsewhere its kernel is right, but no faster."""
    is_recent_x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return torch.int16 if is_recent_x86 else None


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
