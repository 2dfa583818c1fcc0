"""The inputs and the clock."""

import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import nn

import warpcert as wc
from warpcert.models import ARCHITECTURES


def timed(function):
    started = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


class UserNetwork(nn.Module):
    """A network that warpcert knows nothing about."""

    def __init__(self):
        super().__init__()
        layers = [(nn.Conv1d(a, b, 1), nn.BatchNorm1d(b), nn.GELU()) for a, b in ((3, 64), (64, 128), (128, 512))]
        self.shared = nn.Sequential(*(module for layer in layers for module in layer))
        self.head = nn.Sequential(nn.Linear(512, 256), nn.GELU(), nn.Linear(256, 40))

    def forward(self, clouds):
        return self.head(self.shared(clouds).amax(2))


@dataclass(frozen=True)
class Inputs:
    modelnet: Path
    checkpoints: Path
    device: torch.device

    def data(self, points, limit, split="test"):
        return wc.load_dataset(self.modelnet, split, points, limit=limit)

    def published(self, points):
        return wc.load_model(self.checkpoints / f"{points}p_natural.pth", points=points)

    def full_size(self, name):
        """A network in its published 1024-point form. Trained weights give a realistic share of near ties."""
        if name == "pointnet":
            return self.published(1024)
        if name in ("pointnet-tnet", "user"):
            return _briefly_trained(self, name)
        network = ARCHITECTURES[name].for_training(40, 1024)
        network.load_state_dict(wc.load_model(name).state_dict())
        return network.eval()


@cache
def _briefly_trained(inputs, name):
    torch.manual_seed(0)
    data = inputs.data(64, 4000, "train")
    return wc.train(UserNetwork() if name == "user" else name, data, recipe=wc.Recipe(epochs=3))
