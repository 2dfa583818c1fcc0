"""A cloud as a model receives it, and the frame that says how it got there."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpcert import ops
from warpcert.data.attributes import Attributes, standardised
from warpcert.data.axes import checked_axis, from_z_up, to_z_up
from warpcert.data.frame import MAX_POINTS, Frame, RowOrder, blended
from warpcert.errors import WarpcertError, first_line, look_up, require_between
from warpcert.features import NORMALS, Features, check_same, described, width_of

DEFAULT_POINTS = 1024
#: Larger scans are thinned to this many points, at random, before farthest-point sampling.
_THINNED = 2**18
#: Sums and differences of larger coordinates overflow.
_MAX_COORDINATE = 1e300
_NORM_ORDER = {"sphere": 2, "cube": np.inf, "none": None}


class Contents(NamedTuple):
    """What a file holds, in its own axes and units."""

    vertices: np.ndarray
    faces: np.ndarray | None = None
    #: Which vertices belong to the object, where the file also holds its background.
    foreground: np.ndarray | None = None
    #: The format's up axis, or z where it has none.
    up: str = "z"
    #: The features that were asked for, at each vertex. A mesh's normals are its triangles', and are not here.
    attributes: Attributes = {}

    def with_features(self, features: Features) -> "Contents":
        """With just these attributes, each in its usual range."""
        wanted = [feature for feature in features if feature != NORMALS or self.faces is None]
        if missing := [feature for feature in wanted if feature not in self.attributes]:
            raise WarpcertError(f"it has no {' or '.join(missing)} that warpcert reads")
        return self._replace(attributes={name: standardised(name, self.attributes[name]) for name in wanted})

    def features_at(self, features: Features, chosen: np.ndarray, weights: np.ndarray | None, up: str) -> np.ndarray:
        """The columns after x, y and z for some rows, or for points on triangles. Normals are turned z up."""
        columns = [np.empty((len(chosen), 0), np.float32)]
        for feature in features:
            if feature not in self.attributes:
                values = _triangle_normals(self.vertices[chosen])
            else:
                values = blended(self.attributes[feature][chosen], weights)
            values = values.astype(np.float32)
            columns.append(to_z_up(values, up) if feature == NORMALS else values)
        return np.hstack(columns)


def _triangle_normals(corners: np.ndarray) -> np.ndarray:
    edges = corners[:, 1:].astype(np.float64) - corners[:, :1]
    edges /= unit_of(edges)
    normals = np.cross(edges[:, 0], edges[:, 1])
    return normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-300)


@dataclass(frozen=True, eq=False)
class Cloud:
    #: (points, 3), float32, z up. The frame's features, if it has any, are further columns.
    points: Tensor
    frame: Frame
    name: str = ""
    #: The whole scan, (n, 3), z up and in its own units. `points` are then just one sample, for the plain network.
    whole: np.ndarray | None = None

    @classmethod
    def in_frame(cls, contents: Contents, frame: Frame, name: str) -> "Cloud":
        coordinates = frame.apply(contents.vertices)
        if frame.weights is None and contents.faces is not None and NORMALS in frame.features:
            raise WarpcertError("it is a mesh, and the certified normals were those of a cloud")
        features = contents.features_at(frame.features, frame.chosen, frame.weights, frame.up)
        return cls(checked_points(np.hstack([coordinates, features]), frame.features), frame, name)

    def normalized(self, normalization: str) -> "Cloud":
        """Centre and scale the cloud anew, and record that in its frame."""
        centre, scale = centre_and_scale(self.points[:, :3].double().numpy(), normalization)
        frame = self.frame
        moved = tuple((frame.centre + frame.scale * from_z_up(centre, frame.up)).tolist())
        points = self.points.clone()
        points[:, :3] = (points[:, :3].double() - torch.from_numpy(centre)) / scale
        if self.whole is None:
            frame = replace(frame, centre=moved, scale=frame.scale * scale)
        return replace(self, points=points, frame=frame)


def checked_points(points: Any, features: Features = ()) -> Tensor:
    try:
        points = points if isinstance(points, Tensor) else torch.from_numpy(np.array(points, dtype=np.float32))
    except (TypeError, ValueError) as error:
        raise WarpcertError(f"a cloud is a Cloud, or an array of shape (points, 3): {first_line(error)}") from error
    if points.ndim != 2 or points.shape[1] != width_of(features):
        raise WarpcertError(f"a cloud has shape {described(features)}, not {tuple(points.shape)}")
    if not len(points):
        raise WarpcertError("the cloud is empty")
    points = points.detach().to("cpu", torch.float32)
    if not np.isfinite(points.numpy()).all():
        raise WarpcertError("the cloud has NaN or infinite coordinates")
    return points


def as_cloud(cloud: Any, features: Features = ()) -> Cloud:
    """A bare array is taken as it is: nothing is chosen, centred or scaled."""
    if isinstance(cloud, Cloud):
        check_same(cloud.frame.features, features)
    points = checked_points(cloud.points if isinstance(cloud, Cloud) else cloud, features)
    if len(points) > MAX_POINTS:
        raise WarpcertError(f"a model takes at most {MAX_POINTS:,} points, not {len(points):,}; load with points=")
    if isinstance(cloud, Cloud):
        return cloud
    return Cloud(points, Frame((0.0, 0.0, 0.0), 1.0, "z", len(points), np.arange(len(points)), features=features))


def fit_cloud(
    contents: Contents,
    name: str,
    points: int | None,
    up: str | None,
    normalization: str,
    seed: int = 0,
    in_order: bool = False,
    features: Features = (),
) -> Cloud:
    """Choose the points and fit the frame. `in_order` says that the scan's first rows are already a good sample."""
    vertices, up = contents.vertices, checked_axis(up or contents.up)
    if points is not None:
        require_between("points", points, 1, MAX_POINTS)
    rows, dropped = usable_rows(contents)
    weights = None
    if contents.faces is not None:
        chosen, weights = _sample_surface(vertices, contents.faces, points or DEFAULT_POINTS, up, seed)
    elif points is None or points >= len(rows) or in_order:
        chosen = np.resize(rows, points or len(rows))
    else:
        if len(rows) > _THINNED:
            rows = np.sort(np.random.default_rng(seed).choice(rows, _THINNED, replace=False))
        chosen = rows[_spread_out(vertices[rows], points, up)]
    frame = Frame((0.0, 0.0, 0.0), 1.0, up, len(vertices), chosen, weights, dropped, features=features)
    picked = frame.pick(vertices)
    if (picked == picked[0]).all():
        raise WarpcertError("all its points are the same point")
    centre, scale = centre_and_scale(picked, normalization)
    frame = replace(frame, centre=tuple(centre.tolist()), scale=scale)
    cloud = Cloud.in_frame(contents, frame, name)
    return replace(cloud, frame=replace(frame, order=RowOrder.of(cloud.points.numpy()[:, :3])))


def usable_rows(contents: Contents) -> tuple[np.ndarray, int]:
    """The object's finite rows, and how many rows are not finite."""
    vertices = contents.vertices
    finite = np.isfinite(vertices[:, 0]) & np.isfinite(vertices[:, 1]) & np.isfinite(vertices[:, 2])
    for values in contents.attributes.values():
        finite &= np.isfinite(values).all(1)
    rows = np.flatnonzero(finite if contents.foreground is None else finite & contents.foreground)
    if not len(rows):
        raise WarpcertError("it has no finite points" if len(vertices) else "it has no points")
    if vertices.dtype.itemsize >= 8 and _reach(vertices) > _MAX_COORDINATE:
        raise WarpcertError(f"it has coordinates beyond {_MAX_COORDINATE:g}")
    return rows, int(len(vertices) - finite.sum())


def centre_and_scale(points: np.ndarray, normalization: str) -> tuple[np.ndarray, float]:
    order = look_up("normalization", normalization, _NORM_ORDER)
    if order is None:
        return np.zeros(3), 1.0
    centre = points.mean(0)
    offsets = points - centre
    unit = unit_of(offsets)
    return centre, unit * float(np.linalg.norm(offsets / unit, order, axis=1).max())


def _reach(values: np.ndarray) -> float:
    finite = np.isfinite(values)
    return max(float(values.max(where=finite, initial=0)), -float(values.min(where=finite, initial=0)))


def unit_of(values: np.ndarray) -> float:
    """A power of two near the largest value. Dividing by it rounds nothing, and keeps squares within range."""
    return math.ldexp(0.5, math.frexp(_reach(values))[1])


def _spread_out(vertices: np.ndarray, count: int, up: str) -> np.ndarray:
    # Survey coordinates would lose their detail in float32, so the offset goes first.
    local = to_z_up(vertices.astype(np.float64) - vertices[0], up)
    return ops.farthest_points(torch.from_numpy(local / (np.abs(local).max() or 1))[None], count)[0].numpy()


def surface_points(vertices: np.ndarray, faces: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Random points by area, as each one's three corners and its weight on them."""
    unit = unit_of(vertices)
    a, b, c = (vertices[faces[:, corner]] / unit for corner in range(3))
    areas = np.nan_to_num(np.linalg.norm(np.cross(b - a, c - a), axis=1), posinf=0)
    if not areas.sum() > 0:
        raise WarpcertError("its faces have no area")
    generator = np.random.default_rng(seed)
    return faces[generator.choice(len(faces), count, p=areas / areas.sum())], generator.dirichlet((1, 1, 1), count)


def _sample_surface(
    vertices: np.ndarray, faces: np.ndarray, count: int, up: str, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw points by area, then keep the most spread out: the even spacing that ModelNet's clouds have."""
    corners, weights = surface_points(vertices, faces, min(8 * count, count + 2**16), seed)
    kept = _spread_out(blended(vertices[corners], weights), count, up)
    return corners[kept].astype(np.int64), weights[kept]
