"""The operations that networks are built from. Each has a PyTorch reference, with kernels behind the same name."""

from warpcert.ops.eigen import eigenvectors
from warpcert.ops.fallback import reference_only
from warpcert.ops.layers import MLP, EdgeMLP, Layer
from warpcert.ops.neighbours import ball_query, farthest_points, nearest_neighbours, neighbour_max
from warpcert.ops.reference import gather

__all__ = [
    "MLP",
    "EdgeMLP",
    "Layer",
    "ball_query",
    "eigenvectors",
    "farthest_points",
    "gather",
    "nearest_neighbours",
    "neighbour_max",
    "reference_only",
]
