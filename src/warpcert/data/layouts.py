"""How datasets lie on disk. Each layout lists its objects and declares its up axis, normalisation and classes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warpcert.data.attributes import Attributes, end_to_end, from_arrays
from warpcert.data.classes import MODELNET10, MODELNET40, SCANOBJECTNN, read_lines
from warpcert.data.cloud import Contents
from warpcert.data.columns import Columns
from warpcert.data.download import DOWNLOADS, fetch, unpack
from warpcert.data.formats.arrays import ARRAY_SUFFIXES, find_array, open_arrays, points_array
from warpcert.errors import WarpcertError, blame, look_up
from warpcert.features import Features

SPLITS = ("train", "test", "val")
#: Files that come with clouds and are not clouds. Any other file in a dataset's folder must be readable.
_COMPANION = re.compile(
    r"(\.|~\$).*|__MACOSX|__pycache__|.*\.(mtl|png|jpe?g|md|json|xml|ya?ml|toml|pdf|db|ini)"
    r"|(readme|licen[cs]e|notice)(\.(txt|rst|html?|rtf|docx?))?|shape_names\.txt",
    re.I,
)
_SCANOBJECTNN_FILES = {
    "obj_only": "main_split_nobg/{}_objectdataset.h5",
    "obj_bg": "main_split/{}_objectdataset.h5",
    "pb_t25": "main_split/{}_objectdataset_augmented25_norot.h5",
    "pb_t25_r": "main_split/{}_objectdataset_augmented25rot.h5",
    "pb_t50_r": "main_split/{}_objectdataset_augmentedrot.h5",
    "pb_t50_rs": "main_split/{}_objectdataset_augmentedrot_scale75.h5",
}


class Entry(NamedTuple):
    name: str
    label: int | None
    #: An array becomes its `Contents` once the columns are chosen.
    content: Path | np.ndarray | Contents


@dataclass(frozen=True)
class Source:
    layout: str
    entries: Sequence[Entry]
    classes: tuple[str, ...] | None = None
    #: None: each file's own.
    up: str | None = None
    normalization: str = "sphere"
    #: The clouds are normalised as stored. None: look at them.
    normalized: bool | None = False
    #: A cloud's first k points are its k-point version. None: look at them.
    in_order: bool | None = False
    with_background: bool = False
    columns: Columns = None
    features: Features = ()
    #: Reads the features that have arrays of their own, each (objects, points, width).
    beside: Callable[[Features], Attributes] = lambda features: {}


def open_source(location: str | Path, split: str, variant: str | None) -> Source:
    path = Path(location)
    if not path.exists():
        if str(location).lower() not in DOWNLOADS:
            if path.name == str(location) and not path.suffix:
                look_up("folder or dataset", path.name, DOWNLOADS)
            raise WarpcertError(f"{path}: no such file or folder")
        path = fetch(str(location))
    elif path.suffix.lower() == ".zip":
        path = unpack(path)
    with blame(location):
        if path.is_file():
            return _array_files([path]) if path.suffix.lower() in ARRAY_SUFFIXES else _loose_files([path], path.parent)
        inside = _children(path)
        # An archive usually unpacks to one folder around the dataset.
        wrapped = len(inside) == 1 and inside[0].is_dir()
        for folder in [path, *inside] if wrapped else [path]:
            for layout in LAYOUTS:
                if source := layout(folder, split, variant and variant.lower()):
                    return source
        if wrapped and _is_class_folder(inside[0]) and any(map(_is_class_folder, _children(inside[0]))):
            path = inside[0]
        return _class_folders(path, split)


def array_source(clouds: Any, labels: Any = None, names: Sequence[str] | None = None) -> Source:
    """Clouds that are already in memory, with labels that are class numbers, class names or absent."""
    classes, numbers = None, [None] * len(clouds)
    if labels is not None:
        labels = np.asarray(labels)
        if labels.size != len(clouds):
            raise WarpcertError(f"there are {len(clouds):,} clouds, and labels of shape {labels.shape}")
        if labels.dtype.kind in "OSU":
            unique, labels = np.unique(_texts(labels), return_inverse=True)
            classes = tuple(unique.tolist())
        if (labels < 0).any() or (labels % 1 != 0).any():
            raise WarpcertError("labels must be class names or whole numbers from 0")
        numbers = labels.ravel().astype(np.int64).tolist()
    if names is None or len(names) != len(clouds):
        names = [str(position) for position in range(len(clouds))]
    entries = [Entry(name, label, cloud) for name, label, cloud in zip(names, numbers, clouds)]
    return Source("arrays", entries, classes, normalized=None, in_order=None)


def _texts(array: Any) -> list[str]:
    return [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in np.ravel(array)]


def _array_files(paths: Sequence[Path]) -> Source:
    clouds: list[np.ndarray] = []
    labels, names = [], []
    for path in paths:
        with blame(path), open_arrays(path) as arrays:
            points = points_array(arrays)
            if points.ndim < 3:
                return _loose_files([path], path.parent)
            clouds.extend(np.array(points))
            if (found := find_array(arrays, ("label", "labels", "y", "targets", "arr_1"))) is not None:
                labels.append(np.ravel(found))
            if (found := find_array(arrays, ("name", "names"))) is not None:
                names += _texts(found)
            stored_classes = find_array(arrays, ("classes", "class_names"))
            classes = None if stored_classes is None else tuple(_texts(stored_classes))
    source = array_source(clouds, np.concatenate(labels) if labels else None, names)
    listed = paths[0].with_name("shape_names.txt")
    classes = source.classes or classes
    if not classes and listed.is_file():
        classes = read_lines(listed)
    beside = partial(_arrays_beside, paths)
    source = replace(source, classes=classes, beside=beside)
    if paths[0].name.startswith("ply_data_"):
        known = MODELNET10 if "modelnet10" in paths[0].parent.name.lower() else MODELNET40
        layout, classes = "ModelNet, HDF5 shards", source.classes or known
        return Source(layout, source.entries, classes, "y", normalized=True, in_order=True, beside=beside)
    if "_objectdataset" in paths[0].name:
        return Source("ScanObjectNN, HDF5", source.entries, SCANOBJECTNN, "y", in_order=True, beside=beside)
    return source


def _arrays_beside(paths: Sequence[Path], features: Features) -> Attributes:
    found = []
    for path in paths:
        with blame(path), open_arrays(path) as arrays:
            found.append(from_arrays(arrays, features, points_array(arrays).shape[:-1]))
    return end_to_end(found)


def _modelnet_shards(folder: Path, split: str, variant: str | None) -> Source | None:
    if not any(folder.glob("ply_data_*.h5")):
        return None
    shards = sorted(folder.glob(f"ply_data_{split}*.h5"), key=lambda path: (len(path.name), path.name))
    listing = folder / f"{split}_files.txt"
    for name in read_lines(listing) if listing.is_file() else ():
        if folder / Path(name).name not in shards:
            raise WarpcertError(f"{listing.name} lists {Path(name).name}, which is missing")
    if not shards:
        raise WarpcertError(f"it has no ply_data_{split}*.h5")
    return _array_files(shards)


def _split_files(folder: Path, split: str, variant: str | None) -> Source | None:
    found = {path.stem.lower(): path for path in folder.iterdir() if path.suffix.lower() in ARRAY_SUFFIXES}
    splits = {name: path for name, path in found.items() if name in SPLITS}
    return _array_files([look_up("split", split, splits)]) if splits else None


def _modelnet_resampled(folder: Path, split: str, variant: str | None) -> Source | None:
    subsets = {name: name for name in ("modelnet40", "modelnet10") if (folder / f"{name}_shape_names.txt").is_file()}
    if not subsets:
        return None
    subset = look_up("variant", variant or next(iter(subsets)), subsets)
    classes = read_lines(folder / f"{subset}_shape_names.txt")
    shapes = {name: name.rpartition("_")[0] for name in read_lines(folder / f"{subset}_{split}.txt")}
    entries = [Entry(name, classes.index(shape), folder / shape / f"{name}.txt") for name, shape in shapes.items()]
    return Source("ModelNet, resampled", entries, classes, "y", in_order=True, columns=("1", "2", "3"))


def _scanobjectnn_hdf5(folder: Path, split: str, variant: str | None) -> Source | None:
    prefix = "training" if split == "train" else split
    files = {name: Path(pattern.format(prefix)) for name, pattern in _SCANOBJECTNN_FILES.items()}
    present = {name: folder / file for name, file in files.items() if (folder / file).is_file()}
    # Inside one split's folder, only the folder's name tells whether there is background.
    absent = "obj_bg" if folder.resolve().name.endswith("nobg") else "obj_only"
    present |= {
        name: folder / file.name for name, file in files.items() if (folder / file.name).is_file() and name != absent
    }
    if not present:
        return None
    if variant is None and len(present) > 1:
        raise WarpcertError(f"it has several ScanObjectNN variants; choose one with --variant: {', '.join(present)}")
    return _array_files([look_up("variant", variant or next(iter(present)), present)])


def _scanobjectnn_raw(folder: Path, split: str, variant: str | None) -> Source | None:
    if not (folder / "split_new.txt").is_file():
        return None
    in_test = look_up("split", split, {"train": False, "test": True})
    rows = [line.split() for line in read_lines(folder / "split_new.txt")]
    entries = [
        Entry(Path(file).stem, int(label), folder / SCANOBJECTNN[int(label)] / file)
        for file, label, *mark in rows
        if (mark == ["t"]) == in_test
    ]
    background = look_up("variant", variant or "obj_only", {"obj_only": False, "obj_bg": True})
    entries.sort(key=lambda entry: str(entry.content))
    return Source("ScanObjectNN, raw", entries, SCANOBJECTNN, "y", "cube", with_background=background)


def _children(folder: Path) -> list[Path]:
    children = [path for path in folder.iterdir() if not _COMPANION.fullmatch(path.name)]
    return sorted(children, key=lambda path: (path.name.casefold(), path.name))


def _is_class_folder(path: Path) -> bool:
    return path.is_dir() and path.name.lower() not in SPLITS


def _files_below(folder: Path) -> list[Path]:
    return [file for path in _children(folder) for file in (_files_below(path) if path.is_dir() else [path])]


def _within_split(folder: Path, split: str) -> Path:
    splits = {path.name.lower(): path for path in _children(folder) if path.is_dir() and path.name.lower() in SPLITS}
    return look_up("split", split, splits) if splits else folder


def _loose_files(paths: Sequence[Path], root: Path) -> Source:
    return Source("files", [Entry(path.relative_to(root).as_posix(), None, path) for path in paths])


def _class_folders(root: Path, split: str) -> Source:
    """`class/files`, `class/split/files` as in ModelNet's meshes, `split/class/files`, or unlabelled files."""
    folder = _within_split(root, split)
    children = _children(folder)
    if not any(path.is_dir() for path in children):
        return _loose_files(children, folder)
    if stray := [path for path in children if not path.is_dir()]:
        raise WarpcertError(f"{stray[0].name} is beside the class folders, not in one")
    # A class that one split lacks must keep its number.
    siblings = [folder] if folder == root else [path for path in _children(root) if path.name.lower() in SPLITS]
    classes = sorted({path.name for parent in siblings for path in _children(parent) if path.is_dir()})
    entries = [
        Entry(file.relative_to(folder).as_posix(), classes.index(child.name), file)
        for child in children
        for file in _files_below(_within_split(child, split))
    ]
    return Source("a folder per class", entries, tuple(classes))


LAYOUTS: list[Callable[[Path, str, str | None], Source | None]] = [
    _modelnet_shards,
    _modelnet_resampled,
    _scanobjectnn_hdf5,
    _scanobjectnn_raw,
    _split_files,
]
