"""The global generators that a network may draw from: PyTorch's, NumPy's and Python's."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

#: The generators are shared by all threads, so one thread at a time may seed them.
_SEEDING = threading.RLock()


class Generators:
    def __init__(self, device: torch.device) -> None:
        self.torch = [torch.default_generator]
        if device.type == "cuda":
            self.torch.append(torch.cuda.default_generators[device.index])

    def state(self) -> list[Any]:
        """Equal states compare equal."""
        name, words, *rest = np.random.get_state()
        own = [generator.get_state().numpy().tobytes() for generator in self.torch]
        return [random.getstate(), (name, np.asarray(words).tolist(), *rest), *own]

    def restore(self, state: list[Any]) -> None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        for generator, saved in zip(self.torch, state[2:]):
            generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Afterwards the caller's random numbers go on where they were."""
        with _SEEDING:
            before = self.state()
            try:
                yield
            finally:
                self.restore(before)

    def seed(self, key: int) -> None:
        """Keys are hashed: some generators read only a seed's low bits, and two of them are the same algorithm."""
        seeds = np.frombuffer(hashlib.sha256(str(key).encode()).digest(), "<u8").tolist()
        random.seed(seeds[0])
        np.random.seed(seeds[1] % 2**32)
        for generator, seed in zip(self.torch, seeds[2:]):
            generator.manual_seed(seed)
