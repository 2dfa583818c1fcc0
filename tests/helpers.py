"""What several test files share."""

import json
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
MODELNET = SHARED / "data" / "modelnet40"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ModelNet40 and the published weights in ../shared")


def published(points):
    return SHARED / "checkpoints" / f"{points}p_natural.pth"


def seeded_tensor(name, shape):
    """A tensor that depends only on its name and shape, with batch-norm statistics far from the identity."""
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith("num_batches_tracked"):
        return torch.tensor(1)
    if name.endswith("running_var"):
        values = generator.uniform(0.5, 1.5, shape)
    elif len(shape) > 1:
        values = generator.normal(0, (1.5 / shape[1]) ** 0.5, shape)
    elif name.endswith("weight"):
        values = generator.uniform(0.5, 1.3, shape) * generator.choice([1, 1, 1, -1], shape)
    else:
        values = generator.normal(0, 0.1, shape)
    return torch.tensor(values, dtype=torch.float32)


def randomised(module, seed=0):
    module.load_state_dict(
        {name: seeded_tensor(f"{seed}{name}", value.shape) for name, value in module.state_dict().items()}
    )
    return module.eval()


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def created(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def write_h5(path, **arrays):
    with h5py.File(created(path), "w") as file:
        file.update(arrays)


class Rule(torch.nn.Module):
    """A classifier made from a function of the clouds that returns their classes."""

    def __init__(self, function, classes=2):
        super().__init__()
        self.function, self.classes = function, classes

    def forward(self, clouds):
        return torch.nn.functional.one_hot(self.function(clouds).long(), self.classes).float()
