"""`load_cloud` and `load_dataset`."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warpcert.data.axes import checked_axis
from warpcert.data.cache import cached_sample
from warpcert.data.cloud import DEFAULT_POINTS, MAX_POINTS, Cloud, Frame, Scan, checked_points, fit_cloud
from warpcert.data.dataset import Dataset
from warpcert.data.files import blame, read_scan
from warpcert.data.layouts import Entry, Source, array_source, open_source
from warpcert.errors import WarpcertError, require_between
from warpcert.progress import Progress

_MAX_DATASET_POINTS = 500_000_000


def load_cloud(
    path: str | os.PathLike[str],
    points: int | None = None,
    *,
    up: str = "z",
    normalize: bool = True,
    seed: int = 0,
    frame: Frame | None = None,
) -> Cloud:
    """Read one cloud or mesh. Without `points`, a cloud keeps all its points and a mesh gives 1024.

    With a certificate's `frame`, nothing is fitted: the same rows are taken, moved and scaled as they were then.
    """
    path = Path(path)
    scan = read_scan(path)
    with blame(path):
        if frame is not None:
            return Cloud(frame.apply(scan.vertices), frame, path.name)
        return fit_cloud(scan, path.name, points, checked_axis(up), "sphere" if normalize else "none", seed)


def load_dataset(
    source: Any,
    split: str = "test",
    points: int | None = None,
    *,
    limit: int | None = None,
    stratified: bool = False,
    up: str | None = None,
    normalize: bool = True,
    variant: str | None = None,
    seed: int = 0,
) -> Dataset:
    """Read a dataset whole, so that a bad file shows before any long work.

    `source` is a path, a dataset's name, a list of those, an array of clouds, a pair `(clouds, labels)`, or a PyTorch
    dataset. `limit` takes the first objects, or with `stratified` a seeded sample in the classes' proportions.
    """
    require_between("seed", seed, 0, 2**63)
    parts = _sources(source, split.lower(), variant)
    everything = [(part, entry) for part in parts for entry in part.entries]
    if not everything:
        raise WarpcertError(f"{_name(source)} has no clouds")
    if len({(part.classes, entry.label is None) for part, entry in everything}) > 1:
        raise WarpcertError("these inputs do not have the same classes; give them one at a time")
    labels, classes = [entry.label for _, entry in everything], parts[0].classes
    if classes and (highest := max(label or 0 for label in labels)) >= len(classes):
        raise WarpcertError(f"{_name(source)} has a label {highest}, but names only {len(classes)} classes")
    indices = choose_objects(labels, limit, stratified, seed)
    points = _natural_size(everything[0][1], len(everything)) if points is None else points
    require_between("points", points, 1, MAX_POINTS)
    require_between("objects × points", len(indices) * points, 1, _MAX_DATASET_POINTS)
    settled = {id(part): _settled(part, points, up, normalize) for part in parts}
    clouds = []
    with Progress("Reading", len(indices)) as progress:
        for index in indices:
            part, entry = everything[index]
            with blame(entry.content if isinstance(entry.content, Path) else f"{_name(source)}, object {entry.name}"):
                clouds.append(_load(entry, settled[id(part)], points, seed, cached=len(part.entries) > 1))
            progress.advance()
    normalization = parts[0].normalization if normalize else "none"
    return Dataset(
        clouds, [labels[index] for index in indices], indices, classes, normalization, _name(source), parts[0].layout
    )


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _name(source: Any) -> str:
    if _is_path(source):
        return Path(os.path.abspath(source)).name
    if isinstance(source, list | tuple) and source and all(map(_is_path, source)):
        return _name(source[0]) + (f" and {len(source) - 1} more" if len(source) > 1 else "")
    return "data"


def _sources(source: Any, split: str, variant: str | None) -> list[Source]:
    if _is_path(source):
        return [open_source(source, split, variant)]
    if isinstance(source, list | tuple) and all(map(_is_path, source)):
        return [open_source(path, split, variant) for path in source]
    with blame("the dataset"):
        if isinstance(source, tuple) and len(source) == 2 and np.ndim(source[0][0]) == 2:
            return [array_source([_numpy(cloud) for cloud in source[0]], _numpy(source[1]))]
        iterable = isinstance(source, torch.utils.data.IterableDataset)
        items = list(source) if iterable else [source[position] for position in range(len(source))]
        if items and hasattr(items[0], "pos"):  # PyTorch Geometric's Data
            items = [(item.pos, item.y) for item in items]
        if not items or np.ndim(items[0][0]) < 2:
            return [array_source([_numpy(item) for item in items])]
        labels = [_numpy(item[-1]).item() for item in items]
        part = array_source([_numpy(item[0]) for item in items], None if labels[0] is None else labels)
        names = getattr(source, "classes", None)
        return [replace(part, classes=tuple(map(str, names))) if isinstance(names, list | tuple) else part]


def _numpy(array: Any) -> np.ndarray:
    return np.asarray(array.detach().cpu() if isinstance(array, torch.Tensor) else array)


def choose_objects(labels: Sequence[int | None], limit: int | None, stratified: bool, seed: int) -> list[int]:
    if limit is not None:
        require_between("limit", limit, 1, np.inf)
    if not stratified:
        return list(range(len(labels)))[:limit]
    # Each class's objects are spaced evenly over (0, 1), so any prefix has the classes in proportion.
    sizes, seen, rank = Counter(labels), Counter[int | None](), {}
    for index in np.random.default_rng(seed).permutation(len(labels)).tolist():
        rank[index] = (seen[labels[index]] + 0.5) / sizes[labels[index]]
        seen[labels[index]] += 1
    return sorted(sorted(rank, key=rank.__getitem__)[:limit])


def _natural_size(first: Entry, objects: int) -> int:
    """Arrays, and a small cloud on its own, keep their size."""
    if isinstance(first.content, np.ndarray):
        return max(1, len(first.content))
    if objects == 1 and (scan := read_scan(first.content)).faces is None:
        return max(1, min(len(scan.vertices), DEFAULT_POINTS))
    return DEFAULT_POINTS


def _settled(source: Source, points: int, up: str | None, normalize: bool) -> Source:
    """Decide what the layout leaves open from its first clouds, whichever of them are then loaded."""
    sample = [entry.content for entry in source.entries[:16] if isinstance(entry.content, np.ndarray)]
    sample = [cloud.astype(np.float64) for cloud in sample if len(cloud) and np.isfinite(cloud).all()]
    normalized, in_order = source.normalized, source.in_order
    if normalized is None:
        normalized = bool(sample) and all(map(_is_normalized, sample))
    if in_order is None:
        in_order = bool(sample) and all(_is_spread_out(cloud, points) for cloud in sample)
    normalization = source.normalization if normalize and not normalized else "none"
    return replace(source, up=checked_axis(up or source.up), normalization=normalization, in_order=in_order)


def _is_normalized(cloud: np.ndarray) -> bool:
    """Loose enough for the first few points of a normalised cloud, whose centroid has drifted."""
    return bool(
        np.linalg.norm(cloud.mean(0)) < 0.02 + 2 / len(cloud) ** 0.5
        and 0.85 < np.linalg.norm(cloud, axis=1).max() < 1.01
    )


def _is_spread_out(cloud: np.ndarray, count: int) -> bool:
    """In farthest-point order, no later point is farther from the first `count` than those are from each other."""
    if count >= len(cloud):
        return True
    count, tensor = min(count, 2048), torch.from_numpy(cloud - cloud[0])
    spacing = torch.cdist(tensor[:count], tensor[:count]).fill_diagonal_(torch.inf).amin(1).median()
    return bool(torch.cdist(tensor[count :: -(-len(cloud) // 4096)], tensor[:count]).amin(1).max() <= 1.25 * spacing)


def _load(entry: Entry, source: Source, points: int, seed: int, cached: bool) -> Cloud:
    settings = (points, source.up, source.normalization, seed, bool(source.in_order))
    if isinstance(entry.content, np.ndarray):
        checked_points(entry.content)
        return fit_cloud(Scan(entry.content), entry.name, *settings)
    file = entry.content

    def sample() -> Cloud:
        scan = read_scan(file)
        return fit_cloud(scan._replace(foreground=None) if source.with_background else scan, entry.name, *settings)

    return (
        cached_sample(file, entry.name, (settings, source.with_background), sample)
        if cached and file.is_file()
        else sample()
    )


def load_in_frames(
    source: Any,
    frame_for: Callable[[str], Frame],
    split: str = "test",
    variant: str | None = None,
    limit: int | None = None,
) -> Dataset:
    """Read objects into the frames of their certificates, found by name. Nothing is fitted."""
    parts = _sources(source, split.lower(), variant)
    entries, clouds = [entry for part in parts for entry in part.entries][:limit], []
    for entry in entries:
        frame, content = frame_for(entry.name), entry.content
        with blame(content if isinstance(content, Path) else entry.name):
            clouds.append(
                Cloud(
                    frame.apply(read_scan(content).vertices if isinstance(content, Path) else content),
                    frame,
                    entry.name,
                )
            )
    if not clouds:
        raise WarpcertError(f"{_name(source)} has no clouds")
    return Dataset(clouds, [entry.label for entry in entries], range(len(clouds)), parts[0].classes, name=_name(source))
