"""How a model's points were taken from a scan, so that a deformed scan can be taken in the same way."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from warpcert.data.axes import checked_axis, to_z_up
from warpcert.errors import WarpcertError, first_line
from warpcert.features import Features, checked_features

MAX_POINTS = 100_000
_PAIRS = 32
_CANDIDATES = 256
#: Between what neighbours had and what strangers have: past this share of the way, the rows are others.
_ESTRANGED = 0.6


class RowOrder(NamedTuple):
    """Some points' nearest neighbours. A deformation keeps those close, and another order of the rows does not."""

    neighbours: tuple[int, ...]
    #: Their mean distance, over that between any two of the points.
    closeness: float

    @classmethod
    def of(cls, points: np.ndarray) -> "RowOrder | None":
        """None where the points are too few, or too evenly spread, to tell."""
        some = points[:_CANDIDATES].astype(np.float64)
        if len(some) < _PAIRS // 2:
            return None
        distances = _distances(some[:_PAIRS], some)
        neighbours = np.where(distances > 0, distances, np.inf).argmin(1)
        closeness = _closeness(distances, neighbours)
        return cls(tuple(neighbours.tolist()), round(closeness, 3)) if closeness < 0.55 else None

    def check(self, points: np.ndarray) -> None:
        some = points[:_CANDIDATES]
        closeness = _closeness(_distances(some[:_PAIRS], some), np.array(self.neighbours))
        if closeness > self.closeness + _ESTRANGED * (1 - self.closeness):
            raise WarpcertError(
                "its rows are not in the order that was certified, or it is another object: points that were "
                "neighbours are now far apart. The certificate covers only the same rows, deformed"
            )


def _distances(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.sqrt(sum(np.square(a[:, None] - b) for a, b in zip(some.T, others.T)))


def _closeness(distances: np.ndarray, neighbours: np.ndarray) -> float:
    return float(distances[np.arange(len(neighbours)), neighbours].mean() / (distances.mean() or 1))


def blended(picked: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Values at points on a mesh, from those at their triangles' corners. Without weights they are a cloud's rows."""
    return picked if weights is None else (picked * weights[..., None]).sum(1)


class ScanFacts(NamedTuple):
    """What a certificate for a whole scan depends on."""

    points: int
    #: The largest |z|: in the scan's own coordinates, and in its frame.
    height: float
    framed_height: float


@dataclass(frozen=True, eq=False)
class Frame:
    """Takes a scan's vertices to the model's points: choose, subtract `centre`, divide by `scale`, turn z up."""

    centre: tuple[float, ...]
    scale: float
    up: str
    source_points: int
    #: Each point's row in the scan, or for a mesh the three corners of its triangle.
    chosen: np.ndarray
    #: For a mesh, each point's weight on its corners.
    weights: np.ndarray | None = None
    #: Rows left out for not being finite.
    dropped: int = 0
    order: RowOrder | None = None
    #: Set for a whole scan, whose draws choose their own rows.
    scan: ScanFacts | None = None
    #: What each point carries beside x, y and z.
    features: Features = ()

    @property
    def z_up_centre(self) -> np.ndarray:
        return to_z_up(np.array(self.centre), self.up)

    def pick(self, vertices: np.ndarray) -> np.ndarray:
        if self.scan:
            raise WarpcertError("this frame is a whole scan's; read the scan with load_scan")
        if len(vertices) != self.source_points:
            raise WarpcertError(
                f"the frame was made for {self.source_points:,} points in a fixed order, not {len(vertices):,}"
            )
        return blended(vertices[self.chosen].astype(np.float64), self.weights)

    def apply(self, vertices: np.ndarray) -> np.ndarray:
        points = to_z_up((self.pick(vertices) - self.centre) / self.scale, self.up)
        if np.isfinite(points).all() and np.abs(points).max() > np.finfo(np.float32).max:
            raise WarpcertError("its coordinates are too large for float32 unless they are normalised")
        if self.order:
            self.order.check(points)
        return np.ascontiguousarray(points, dtype=np.float32)

    def scan_length(self, radius: float, per_point: bool) -> float:
        """A radius in the scan's units. Noise on a row that several chosen points use counts that many times."""
        if not per_point:
            return radius * self.scale
        uses = np.bincount(self.chosen.ravel(), None if self.weights is None else self.weights.ravel())
        return radius * self.scale / max(1.0, float(np.sqrt(np.max(uses))))

    def to_json(self) -> dict[str, Any]:
        """`chosen` is a count where the points are simply the first rows."""
        first_rows = np.array_equal(self.chosen, np.arange(len(self.chosen)))
        chosen = len(self.chosen) if first_rows else self.chosen.tolist()
        return {**vars(self), "chosen": chosen, "weights": None if self.weights is None else self.weights.tolist()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Frame":
        try:
            chosen, weights, order = fields["chosen"], fields["weights"], fields.get("order")
            x, y, z = map(float, fields["centre"])
            frame = cls(
                (x, y, z),
                float(fields["scale"]),
                checked_axis(fields["up"]),
                int(fields["source_points"]),
                np.arange(min(chosen, MAX_POINTS)) if isinstance(chosen, int) else np.array(chosen, np.int64),
                None if weights is None else np.array(weights, np.float64),
                int(fields["dropped"]),
                RowOrder(tuple(map(int, order[0])), float(order[1])) if order else None,
                ScanFacts(*fields["scan"]) if fields.get("scan") else None,
                checked_features(fields.get("features")),
            )
            if not (frame.scale > 0 and 0 <= frame.chosen.min() <= frame.chosen.max() < frame.source_points):
                raise ValueError("its scale or its chosen points are out of range")
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise WarpcertError(f"not a valid frame: {first_line(error)}") from error
        return frame
