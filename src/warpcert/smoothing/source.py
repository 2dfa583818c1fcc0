"""The clouds that a smoothing's draws are made from."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from warpcert.data.cloud import Cloud
from warpcert.data.scan import take_rows
from warpcert.smoothing.draws import Draws, row_choices
from warpcert.smoothing.regions import Extent, Free
from warpcert.smoothing.smoothing import Smoothing

log = logging.getLogger(__name__)


def extent_of(cloud: Cloud, smoothing: Smoothing) -> Extent:
    if smoothing.whole_scan and cloud.frame.scan:
        return Extent.of_scan(size_of(cloud, smoothing), cloud.frame.scan, smoothing.needs_frame)
    return Extent.of(cloud.points.numpy())


def size_of(cloud: Cloud, smoothing: Smoothing) -> int:
    """The points in each draw."""
    return (smoothing.whole_scan.points if smoothing.whole_scan else None) or len(cloud.points)


def check_proportion(smoothing: Smoothing, cloud: Cloud) -> None:
    """A σ meant for other units drowns a scan, or does nothing. The proof holds either way, so this only warns."""
    for noise, region in zip(smoothing.noises, smoothing.region_names):
        if noise.deformation.unit == "length" and region != Free.name and cloud.whole is not None:
            some = cloud.whole[:: len(cloud.whole) // 256 + 1, :3].astype(np.float64)
            size = float(np.median(np.abs(some - np.median(some, 0)).max(1)))
            if not size / 2000 < noise.sigma < size:
                log.warning(
                    f"σ = {noise.sigma:g} for {noise.deformation.name} is in the scan's own units, where its points "
                    f"lie about {size:.3g} from its middle. Give --units, or a --sigma in proportion."
                )


class Source:
    """Objects whose draws have one size. A whole scan stays where it is, so a draw's cost does not grow with it."""

    def __init__(self, clouds: Sequence[Cloud], smoothing: Smoothing, device: torch.device) -> None:
        self.clouds, self.smoothing, self.device = clouds, smoothing, device
        self.size = size_of(clouds[0], smoothing)
        # The noise passes through float64, which Apple's GPUs lack.
        self._workplace = torch.device("cpu") if device.type == "mps" else device
        if not smoothing.whole_scan:
            self._points = torch.stack([cloud.points for cloud in clouds]).to(self._workplace)

    def clean(self, owners: np.ndarray, keys: np.ndarray) -> Tensor:
        """What each draw's noise is added to."""
        if not self.smoothing.whole_scan:
            return self._points[owners]
        choices = row_choices(keys, self.size)
        return take_rows(self.clouds, owners, choices, self.smoothing.needs_frame).to(self._workplace)

    def noisy(self, owners: np.ndarray, draws: Draws) -> Tensor:
        return self.smoothing.apply(self.clean(owners, draws.keys), draws).to(self.device)
