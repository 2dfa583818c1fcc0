"""A whole scan: every finite point of an object, in its own units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpcert.data.axes import checked_axis, from_z_up, to_z_up
from warpcert.data.cloud import Cloud, Contents, centre_and_scale, checked_points, surface_points, usable_rows
from warpcert.data.formats.arrays import to_numpy
from warpcert.data.frame import Frame, ScanFacts, blended
from warpcert.errors import WarpcertError
from warpcert.features import Features, check_same, columns_of, described, width_of

#: A mesh is sampled once into this many points.
MESH_POINTS = 16_384
_AT_ONCE = 2**20
_AS_IT_IS = Frame((0.0, 0.0, 0.0), 1.0, "z", 1, np.arange(1))


@dataclass(frozen=True, eq=False)
class Scan:
    #: (n, 3), z up, in float64 unless it came as float32. The frame's features are further columns.
    points: Tensor
    #: Only twisting and tapering use its centre and scale, for their axis and their unit of height.
    frame: Frame
    name: str = ""

    @classmethod
    def of(
        cls,
        contents: Contents,
        name: str,
        up: str | None,
        seed: int = 0,
        frame: Frame | None = None,
        features: Features = (),
    ) -> "Scan":
        """With a certificate's `frame`, its centre, scale and up axis are kept. Otherwise they are fitted."""
        up = checked_axis(up or (frame.up if frame else contents.up))
        vertices, (rows, dropped) = contents.vertices, usable_rows(contents)
        weights = None
        if contents.faces is not None:
            rows, weights = surface_points(vertices, contents.faces, MESH_POINTS, seed)
            vertices = blended(vertices[rows], weights)
        elif len(rows) < len(vertices):
            vertices = vertices[rows]
        points = to_z_up(np.array(vertices, np.float32 if vertices.dtype == np.float32 else np.float64), up)
        centre, scale = (frame.z_up_centre, frame.scale) if frame else _fitted(points)
        ends = np.array([points[:, 2].min(), points[:, 2].max()], np.float64)
        frame = Frame(
            centre=tuple(from_z_up(centre, up).tolist()),
            scale=scale,
            up=up,
            source_points=len(contents.vertices),
            chosen=np.arange(1),
            dropped=dropped,
            scan=ScanFacts(len(points), float(np.abs(ends).max()), float(np.abs(ends - centre[2]).max() / scale)),
            features=features,
        )
        if features:
            points = np.hstack([points, contents.features_at(features, rows, weights, up)])
        return cls(torch.from_numpy(np.ascontiguousarray(points)), frame, name)

    def as_cloud(self, points: int, normalization: str, seed: int = 0) -> Cloud:
        """With one seeded sample beside it, as the network would get that without noise."""
        whole = self.points.numpy()
        sample = whole[np.random.default_rng(seed).integers(len(whole), size=points)].astype(np.float64)
        centre, scale = centre_and_scale(sample[:, :3], normalization)
        sample[:, :3] = (sample[:, :3] - centre) / (scale or 1)
        return Cloud(checked_points(sample, self.frame.features), self.frame, self.name, whole)


def _fitted(points: np.ndarray) -> tuple[np.ndarray, float]:
    """The centroid, and the farthest point's distance from it, with no second copy of a large scan."""
    blocks = np.array_split(points, len(points) // _AT_ONCE + 1)
    centre = np.sum([block.sum(0, np.float64) / len(points) for block in blocks], 0)
    unit = float(points.max()) - float(points.min()) or 1.0  # So that no square overflows.
    farthest = max(float(np.square((block - centre) / unit).sum(1).max()) for block in blocks)
    return centre, unit * farthest**0.5 or 1.0


def as_scan(given: Any, complete: bool = True, features: Features = ()) -> Scan:
    """An array is taken as it is, with its own origin and unit as its frame.

    A `Cloud` goes back to its own units. It must have all its scan's points, unless `complete` is off.
    """
    if not isinstance(given, Scan | Cloud):
        array = to_numpy(given)
        if array.ndim != 2 or array.shape[1] != width_of(features) or array.dtype.kind not in "fiu":
            shape = described(features)
            raise WarpcertError(f"a scan is a Scan from load_scan, or an array of shape {shape}, not {array.shape}")
        return Scan.of(_split(array, features), "", "z", frame=_AS_IT_IS, features=features)
    frame = given.frame
    check_same(frame.features, features)
    if isinstance(given, Scan):
        return given
    if given.whole is not None:
        return Scan(torch.from_numpy(given.whole), frame, given.name)
    if complete and (frame.weights is not None or len(given.points) != frame.source_points - frame.dropped):
        raise WarpcertError("this cloud is a sample, not a whole scan; use load_scan, or load_dataset with whole_scan")
    rows = from_z_up(given.points.double().numpy(), frame.up, features)
    rows[:, :3] = rows[:, :3] * frame.scale + frame.centre
    return Scan.of(_split(rows, features), given.name, frame.up, features=features)


def _split(rows: np.ndarray, features: Features) -> Contents:
    return Contents(rows[:, :3], attributes={feature: rows[:, own] for feature, own in columns_of(features).items()})


def take_rows(clouds: Sequence[Cloud], owners: np.ndarray, choices: np.ndarray, framed: bool) -> Tensor:
    """(draws, k, 3) in float64: from each draw's scan, the rows that its uniform `choices` fall on."""
    taken = np.empty((*choices.shape, width_of(clouds[0].frame.features)))
    order = np.argsort(owners, kind="stable")
    present, starts = np.unique(owners[order], return_index=True)
    for owner, own in zip(present, np.split(order, starts[1:])):
        whole, frame = clouds[owner].whole, clouds[owner].frame
        assert whole is not None
        taken[own] = whole.take((choices[own] * len(whole)).astype(np.int64), 0, mode="clip")
        if framed:
            taken[own, :, :3] = (taken[own, :, :3] - frame.z_up_centre) / frame.scale
    return torch.from_numpy(taken)
