"""Finds out whether a user's network computes a PointNet, from the operations that it runs."""

from warpcert.checkpoints.graph.chain import Unreadable
from warpcert.checkpoints.graph.reading import read_pointnet

__all__ = ["Unreadable", "read_pointnet"]
