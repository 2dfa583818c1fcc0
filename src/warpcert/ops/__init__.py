"""The operations that networks are built from, each with a CPU and a CUDA kernel behind one name."""

from warpcert.ops.layers import MLP, EdgeMLP, Layer
from warpcert.ops.neighbours import ball_query, farthest_points, gather, nearest_neighbours, neighbour_max

__all__ = ["MLP", "EdgeMLP", "Layer", "ball_query", "farthest_points", "gather", "nearest_neighbours", "neighbour_max"]
