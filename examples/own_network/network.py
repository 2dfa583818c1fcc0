"""A network of your own. It takes (batch, 3, points), and warpcert needs no wrapper for that."""

from torch import nn


def build():
    return nn.Sequential(
        *(nn.Conv1d(3, 64, 1), nn.BatchNorm1d(64), nn.ReLU()),
        *(nn.Conv1d(64, 128, 1), nn.BatchNorm1d(128), nn.ReLU()),
        *(nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(128, 3)),
    )
