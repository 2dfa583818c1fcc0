"""`load_cloud` and `load_dataset`."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warpcert.data.axes import checked_axis
from warpcert.data.cache import cached_sample
from warpcert.data.cloud import DEFAULT_POINTS, Cloud, Contents, fit_cloud, unit_of
from warpcert.data.columns import Columns, GivenColumns, checked_columns
from warpcert.data.dataset import Dataset
from warpcert.data.files import read_scan
from warpcert.data.formats.arrays import array_contents
from warpcert.data.frame import MAX_POINTS, Frame
from warpcert.data.layouts import Entry, Source, open_source
from warpcert.data.memory import memory_source
from warpcert.data.scan import Scan
from warpcert.errors import WarpcertError, blame, require_between, whole_number
from warpcert.features import Features, GivenFeatures, check_same, checked_features
from warpcert.progress import Progress

_MAX_DATASET_POINTS = 500_000_000


def load_cloud(
    path: Any,
    points: int | None = None,
    *,
    up: str | None = None,
    columns: GivenColumns = None,
    normalize: bool = True,
    seed: int = 0,
    frame: Frame | None = None,
    features: GivenFeatures = None,
) -> Cloud:
    """Read one cloud or mesh.

    Args:
        path: A file, or an array, tensor or data frame with a point to a row.
        points: How many points to take. Without it, a cloud keeps all its points and a mesh gives 1024.
        up: The axis that points up: x, y, z, -x, -y or -z. Without it, y for a GLB file and otherwise z.
        columns: Which columns of a table or an array are x, y and z: three names, or positions from 1, as a sequence
            or joined by commas. For a `.bin` file, a name for each of its columns, such as "x,y,z,intensity,ring".
        normalize: Whether to centre the points and scale them to the unit sphere.
        seed: Seeds the sampling of a mesh, and the thinning of a very large cloud.
        frame: A certificate's frame. Nothing is then fitted: the same rows are taken, moved and scaled as they were.
        features: What each point also carries, as further columns: any of normals, colours and intensity.
    """
    wanted = frame.features if frame else checked_features(features)
    with _opened(path, checked_columns(columns), wanted) as (contents, name):
        if frame is not None:
            return Cloud.in_frame(contents, frame, name)
        return fit_cloud(contents, name, points, up, "sphere" if normalize else "none", seed, features=wanted)


def load_scan(
    path: Any,
    *,
    up: str | None = None,
    columns: GivenColumns = None,
    seed: int = 0,
    frame: Frame | None = None,
    features: GivenFeatures = None,
) -> Scan:
    """Read every finite point of one object, z up and in its own units. Nothing is thinned, centred or scaled.

    Args:
        path: A file, or an array, tensor or data frame with a point to a row. A mesh is sampled into 16,384 points.
        up: The axis that points up, as in `load_cloud`.
        columns: Which columns are x, y and z, as in `load_cloud`.
        seed: Seeds the sampling of a mesh.
        frame: A certificate's frame. Twisting and tapering need it: they keep its axis and its unit of height.
        features: As in `load_cloud`.
    """
    wanted = frame.features if frame else checked_features(features)
    with _opened(path, checked_columns(columns), wanted) as (contents, name):
        return Scan.of(contents, name, up, seed, frame, wanted)


def load_dataset(
    source: Any,
    split: str = "test",
    points: int | None = None,
    *,
    limit: int | None = None,
    stratified: bool = False,
    up: str | None = None,
    columns: GivenColumns = None,
    normalize: bool = True,
    variant: str | None = None,
    seed: int = 0,
    whole_scan: bool = False,
    features: GivenFeatures = None,
) -> Dataset:
    """Read a dataset whole, so that a bad file shows before any long work.

    Args:
        source: A path, a dataset's name, a list of those, an array of clouds, a pair `(clouds, labels)`, or a PyTorch
            dataset.
        split: Which part to read, where the source has several: train, test or val.
        points: Points to a cloud. Without it, arrays keep their size and files give 1024, or fewer for one small cloud.
        limit: Take only the first so many objects.
        stratified: Make `limit` a seeded sample in the classes' proportions.
        up: The axis that points up: x, y, z, -x, -y or -z. Without it, the dataset's or the format's own, or else z.
        columns: Which columns are x, y and z, as in `load_cloud`.
        normalize: Whether to centre and scale each cloud, unless the dataset has done so.
        variant: Which of a dataset's versions to read, such as modelnet10 or obj_bg.
        seed: Seeds the stratified sample, the sampling of meshes, and the thinning of very large clouds.
        whole_scan: Keep every finite point of each object too, as a whole-scan smoothing needs.
        features: As in `load_cloud`.
    """
    seed = whole_number("seed", seed, 0, 2**63)
    parts = _sources(source, split, variant, columns, checked_features(features))
    everything = [(part, entry) for part in parts for entry in part.entries]
    if not everything:
        raise WarpcertError(f"{_name(source)} has no clouds")
    if len({(part.classes, entry.label is None) for part, entry in everything}) > 1:
        raise WarpcertError("these inputs do not have the same classes; give them one at a time")
    labels, classes = [entry.label for _, entry in everything], parts[0].classes
    if classes:
        _check_labels([label for label in labels if label is not None], len(classes), _name(source))
    indices = choose_objects(labels, limit, stratified, seed)
    points = _natural_size(*everything[0], len(everything)) if points is None else points
    require_between("points", points, 1, MAX_POINTS)
    require_between("objects × points", len(indices) * points, 1, _MAX_DATASET_POINTS)
    settled = {id(part): _settled(part, points, up, normalize) for part in parts}
    normalization = parts[0].normalization if normalize else "none"
    clouds, held = [], 0
    with Progress("Reading", len(indices)) as progress:
        for index in indices:
            part, entry = everything[index]
            with blame(entry.content if isinstance(entry.content, Path) else f"{_name(source)}, object {entry.name}"):
                if whole_scan:
                    scan = Scan.of(_contents(entry, part), entry.name, up or part.up, seed, features=part.features)
                    clouds.append(scan.as_cloud(points, normalization, seed))
                    held += len(scan.points)
                else:
                    clouds.append(_load(entry, settled[id(part)], points, seed, cached=len(part.entries) > 1))
            require_between("the number of points in all scans", held, 0, _MAX_DATASET_POINTS)
            progress.advance()
    chosen_labels = [labels[index] for index in indices]
    return Dataset(clouds, chosen_labels, indices, classes, normalization, _name(source), parts[0].layout)


@contextmanager
def _opened(source: Any, columns: Columns, features: Features) -> Iterator[tuple[Contents, str]]:
    """One object's contents and its name. Any error that follows names the object too."""
    with blame(Path(source) if _is_path(source) else "the array"):
        if _is_path(source):
            yield read_scan(Path(source), columns=columns, features=features), Path(source).name
        else:
            yield array_contents(source, columns, features).with_features(features), ""


def _check_labels(labels: Sequence[int], classes: int, name: str) -> None:
    if labels and max(labels) >= classes:
        counts_from_one = min(labels) >= 1 and max(labels) == classes
        hint = "; its labels seem to count from 1, and must count from 0" if counts_from_one else ""
        raise WarpcertError(f"{name} has a label {max(labels)}, but names only {classes} classes{hint}")


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _name(source: Any) -> str:
    if _is_path(source):
        return Path(os.path.abspath(source)).name
    if isinstance(source, list | tuple) and source and all(map(_is_path, source)):
        return _name(source[0]) + (f" and {len(source) - 1} more" if len(source) > 1 else "")
    return "data"


def _sources(source: Any, split: str, variant: str | None, columns: GivenColumns, features: Features) -> list[Source]:
    chosen = checked_columns(columns)
    if _is_path(source):
        parts = [open_source(source, split.lower(), variant)]
    elif isinstance(source, list | tuple) and all(map(_is_path, source)):
        parts = [open_source(path, split.lower(), variant) for path in source]
    else:
        with blame("the dataset"):
            parts = [memory_source(source)]
    with blame(_name(source)):
        return [_with_columns(part, chosen or part.columns, features) for part in parts]


def _with_columns(source: Source, columns: Columns, features: Features) -> Source:
    """Arrays are taken apart now, and files when they are read."""
    entries, beside = list(source.entries), source.beside(features) if features else {}
    for position, entry in enumerate(entries):
        if not isinstance(entry.content, Path):
            own = {feature: values[position] for feature, values in beside.items()}
            contents = array_contents(entry.content, columns, features, own).with_features(features)
            entries[position] = entry._replace(content=contents)
    return replace(source, entries=entries, columns=columns, features=features)


def choose_objects(labels: Sequence[int | None], limit: int | None, stratified: bool, seed: int) -> list[int]:
    if limit is not None:
        require_between("limit", limit, 1, np.inf)
    if not stratified:
        return list(range(len(labels)))[:limit]
    # Each class's objects are spaced evenly over (0, 1), so any prefix has the classes in proportion.
    sizes, rank = Counter(labels), {}
    seen: Counter[int | None] = Counter()
    for index in np.random.default_rng(seed).permutation(len(labels)).tolist():
        rank[index] = (seen[labels[index]] + 0.5) / sizes[labels[index]]
        seen[labels[index]] += 1
    return sorted(sorted(rank, key=rank.__getitem__)[:limit])


def _natural_size(source: Source, first: Entry, objects: int) -> int:
    """Arrays, and a small cloud on its own, keep their size."""
    if isinstance(first.content, Contents):
        return max(1, len(first.content.vertices))
    if objects == 1 and (scan := _contents(first, source)).faces is None:
        return max(1, min(len(scan.vertices), DEFAULT_POINTS))
    return DEFAULT_POINTS


def _settled(source: Source, points: int, up: str | None, normalize: bool) -> Source:
    """Decide what the layout leaves open from its first clouds, whichever of them are then loaded."""
    sample = [entry.content.vertices for entry in source.entries[:16] if isinstance(entry.content, Contents)]
    sample = [cloud.astype(np.float64) for cloud in sample if len(cloud) and np.isfinite(cloud).all()]
    normalized, in_order = source.normalized, source.in_order
    if normalized is None:
        normalized = bool(sample) and all(map(_is_normalized, sample))
    if in_order is None:
        in_order = bool(sample) and all(_is_spread_out(cloud, points) for cloud in sample)
    normalization = source.normalization if normalize and not normalized else "none"
    return replace(source, up=checked_axis(up) if up else source.up, normalization=normalization, in_order=in_order)


def _is_normalized(cloud: np.ndarray) -> bool:
    """Loose enough for the first few points of a normalised cloud, whose centroid has drifted."""
    if np.abs(cloud).max() >= 1.01:
        return False
    is_centred = np.linalg.norm(cloud.mean(0)) < 0.02 + 2 / len(cloud) ** 0.5
    return bool(is_centred and 0.85 < np.linalg.norm(cloud, axis=1).max() < 1.01)


def _is_spread_out(cloud: np.ndarray, count: int) -> bool:
    """In farthest-point order, no later point is farther from the first `count` than those are from each other."""
    if count >= len(cloud):
        return True
    count, stride = min(count, 2048), math.ceil(len(cloud) / 4096)
    local = torch.from_numpy((cloud - cloud[0]) / unit_of(cloud))
    first, later = local[:count], local[count::stride]
    spacing = torch.cdist(first, first).fill_diagonal_(torch.inf).amin(1).median()
    return bool(torch.cdist(later, first).amin(1).max() <= 1.25 * spacing)


def _contents(entry: Entry, source: Source) -> Contents:
    if isinstance(entry.content, Contents):
        return entry.content
    assert isinstance(entry.content, Path)
    contents = read_scan(entry.content, columns=source.columns, features=source.features)
    return contents._replace(foreground=None) if source.with_background else contents


def _load(entry: Entry, source: Source, points: int, seed: int, cached: bool) -> Cloud:
    settings = (points, source.up, source.normalization, seed, bool(source.in_order), source.features)
    if isinstance(entry.content, Contents) and not np.isfinite(entry.content.vertices).all():
        raise WarpcertError("the cloud has NaN or infinite coordinates")
    file = entry.content

    def sample() -> Cloud:
        return fit_cloud(_contents(entry, source), entry.name, *settings)

    if cached and isinstance(file, Path) and file.is_file():
        return cached_sample(file, entry.name, (settings, source.with_background, source.columns), sample)
    return sample()


def load_in_frames(
    source: Any,
    frame_for: Callable[[str], Frame],
    split: str = "test",
    variant: str | None = None,
    limit: int | None = None,
    *,
    columns: GivenColumns = None,
    up: str | None = None,
    seed: int = 0,
    features: Features = (),
) -> Dataset:
    """Read objects into the frames of their certificates, found by name. Nothing is fitted."""
    parts = _sources(source, split, variant, columns, features)
    everything = [(part, entry) for part in parts for entry in part.entries][:limit]
    if not everything:
        raise WarpcertError(f"{_name(source)} has no clouds")
    clouds = []
    for part, entry in everything:
        frame, name = frame_for(entry.name), entry.name
        with blame(entry.content if isinstance(entry.content, Path) else name):
            contents = _contents(entry, part)
            check_same(frame.features, features)
            if frame.scan:
                clouds.append(Scan.of(contents, name, up, seed, frame, features).as_cloud(1, "sphere"))
            else:
                clouds.append(Cloud.in_frame(contents, frame, name))
    labels = [entry.label for _, entry in everything]
    return Dataset(clouds, labels, range(len(clouds)), parts[0].classes, name=_name(source))
