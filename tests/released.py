"""The jobs in tests/data/format-1-*.run. Version 0.1.0 wrote those with this very file."""

import numpy as np
import torch
from torch import nn

import warpcert as wc

JOBS = {
    "composite": {"deformation": "twisting+tapering+rotation-z", "sigmas": "0.5+0.2+0.3,0.8+0.3+0.5"},
    "sequential": {"deformation": "rotation-xyz", "sigmas": [0.2], "radius": "10deg"},
    "point-noise": {"deformation": "gaussian-noise", "sigmas": [0.1, 0.2], "labelled": False},
    "paper": {"deformation": "rotation-xz", "sigmas": [0.4, 0.6], "protocol": "paper", "share": False},
    "affine": {"deformation": "affine", "sigmas": [0.1, 0.2]},
}


def run(out, labelled=True, **options):
    """The model says along which axis a cloud reaches farthest."""
    model = nn.Sequential(nn.Conv1d(3, 3, 1, bias=False), nn.AdaptiveMaxPool1d(1), nn.Flatten())
    model.load_state_dict({"0.weight": torch.eye(3)[..., None]})
    clouds = np.array([np.roll([[6, 1, 2], [-3, 4, 1], [0, -2, 5], [1, 1, -6]], turn, 1) / 8 for turn in range(2)])
    data = wc.load_dataset((clouds, [0, 1]) if labelled else clouds, normalize=False)
    return wc.sweep(model, data, samples=1100, seed=7, out=out, **options)
