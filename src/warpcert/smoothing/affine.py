"""Affine maps: the paper's noise, with two bounds that allow for an attack also reshaping that noise."""

import math

import numpy as np
from scipy.special import ndtr, ndtri

from warpcert.smoothing.confidence import Bounds, boundary
from warpcert.smoothing.smoothing import Extent, Smoothing

_CELLS = 2048


class Affine(Smoothing):
    name = "affine-gaussian"

    def earned(self, bounds: Bounds, extent: Extent) -> float:
        return max(self.path_radius(bounds), self.divergence_radius(bounds))

    def path_radius(self, bounds: Bounds) -> float:
        """From the fastest that a class probability can change along the straight path to the attack."""
        edges = ndtr(np.linspace(ndtri(bounds.rival), ndtri(bounds.top), _CELLS + 1))
        # 1 / slope is convex, so the midpoint rule errs on the safe side.
        mass = (edges[1:] + edges[:-1]) / 2
        variance = mass * (1 - mass)
        density = np.exp(-(ndtri(mass) ** 2) / 2) / math.sqrt(2 * math.pi)
        linear = np.minimum(density, np.sqrt(variance / (1 + 6 * self.sigma**2)))
        slope = linear / self.sigma + np.sqrt(6 * np.maximum(variance - linear**2, 0))
        return -math.expm1(-float((np.diff(edges) / slope).sum()) / 2)

    def divergence_radius(self, bounds: Bounds) -> float:
        """From the least Kullback-Leibler divergence at which a rival can tie."""
        needed = -math.log1p(-((math.sqrt(bounds.top) - math.sqrt(bounds.rival)) ** 2))
        return boundary(lambda r: r**2 / (2 * self.sigma**2) + 3 * (r**2 / 2 - r - math.log1p(-r)) < needed, 0.0, 1.0)
