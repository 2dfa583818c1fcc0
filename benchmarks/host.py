"""What the host costs, and so the most that it could feed a GPU with."""

import time
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.common import COMPOSITION
from warpcert.certification.procedure import Procedure
from warpcert.deformations import DEFORMATIONS
from warpcert.inference import Classifier
from warpcert.smoothing.source import Source
from warpcert.tasks import Certify
from warpcert.tasks.noise import NoiseSpec

_GPU_CLOUDS = 2**14


class Absent(Classifier):
    """All that a device does is left out: deforming the clouds, and the network. The audit and the records stay in.

    Votes are made from the draws' keys, and split differently for each object, so that few bounds repeat.
    """

    def __init__(self, network):
        super().__init__(network, "cpu")
        self.pruning.wanted = False
        self.batcher.capacity = lambda points: _GPU_CLOUDS
        self.answers = np.eye(40, dtype=np.float32)

    def _run(self, backend, clouds, keys):
        dissent = (keys & 0xFF) ** 2 >> 8
        return self.answers.take(np.where((keys >> 32) * 40503 & 0x3FF < dissent, 1 + (keys >> 32) % 3, 0), 0)


def _host_seconds(inputs, name, radius, objects):
    """Processor time, and the evaluations."""
    network, data = inputs.published(64), inputs.data(64, objects + 1, "train")
    task, classifier = Certify.of(network.card, NoiseSpec(name, radius=radius), Procedure()), Absent(network)
    with patch.object(Source, "noisy", lambda source, owners, draws: torch.as_tensor(draws.values).float()):
        task.run(classifier, data.subset([objects]))
        started = time.thread_time()
        records = task.run(classifier, data.subset(range(objects)))
        return time.thread_time() - started, sum(record.evaluations for record in records)


def host(inputs):
    yield "the host alone, on the default grid for", "million clouds/s", "ms an object"
    for name in [*DEFORMATIONS, COMPOSITION]:
        seconds, evaluations = _host_seconds(inputs, name, None, 200)
        yield name, f"{evaluations / seconds / 1e6:.2f}", f"{seconds / 200 * 1000:.2f}"
    for name, radius in (("affine", 0.05), ("rotation-xyz", "10deg"), ("tapering", 0.1)):
        seconds, evaluations = _host_seconds(inputs, name, radius, 1000)
        yield f"{name} with --radius {radius}", f"{evaluations / seconds / 1e6:.2f}", f"{seconds:.2f}"
