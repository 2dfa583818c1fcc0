"""The cache folder, and the samples of files that are kept in it."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warpcert.data.cloud import Cloud
from warpcert.data.frame import Frame
from warpcert.storage import write_atomically

#: Raise this when the points chosen from a file change, so that older samples are not reused.
_SAMPLING_VERSION = 2


def cache_folder() -> Path:
    if chosen := os.environ.get("WARPCERT_CACHE"):
        return Path(chosen)
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warpcert"
        folder.mkdir(parents=True, exist_ok=True)
    except (RuntimeError, OSError):  # A container's user often has no home, or cannot write to it.
        return Path(_temporary_cache().name)
    return folder


@cache
def _temporary_cache() -> tempfile.TemporaryDirectory[str]:
    """Private to this process: at a fixed path in /tmp, another user could plant samples."""
    return tempfile.TemporaryDirectory(prefix="warpcert-")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_sample(file: Path, name: str, settings: object, sample: Callable[[], Cloud]) -> Cloud:
    """What `sample` gave for a file with this content, under these settings."""
    key = repr((_SAMPLING_VERSION, sha256_of(file), file.suffixes[-2:], settings))
    try:
        path = cache_folder() / "samples" / f"{hashlib.sha256(key.encode()).hexdigest()}.npz"
    except OSError:  # Not even a temporary folder can be made.
        return sample()
    with suppress(Exception), np.load(path) as stored:  # Whatever is wrong with an entry, it is made again.
        frame = Frame.from_json(json.loads(stored["frame"].item()))
        frame = replace(frame, chosen=stored["chosen"], weights=stored.get("weights"))
        return Cloud(torch.from_numpy(stored["points"]), frame, name)
    cloud = sample()
    arrays: dict[str, Any] = {
        "points": cloud.points.numpy(),
        "chosen": cloud.frame.chosen,
        "weights": cloud.frame.weights,
    }
    header = json.dumps(replace(cloud.frame, chosen=np.arange(1), weights=None).to_json())
    with suppress(OSError), write_atomically(path, durable=False) as output:  # A read-only cache only costs time.
        np.savez(output, frame=header, **{key: array for key, array in arrays.items() if array is not None})
    return cloud
