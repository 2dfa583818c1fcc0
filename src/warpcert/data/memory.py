"""Datasets that are already in memory: arrays, pairs of clouds and labels, and PyTorch's and PyTorch Geometric's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from warpcert.data.attributes import from_arrays
from warpcert.data.formats.arrays import to_numpy
from warpcert.data.layouts import Source, array_source
from warpcert.features import Features


def memory_source(source: Any) -> Source:
    if isinstance(source, tuple) and len(source) == 2 and np.ndim(source[0][0]) == 2:
        return array_source([to_numpy(cloud) for cloud in source[0]], to_numpy(source[1]))
    iterable = isinstance(source, torch.utils.data.IterableDataset)
    items = list(source) if iterable else [source[position] for position in range(len(source))]
    if items and hasattr(items[0], "pos"):  # PyTorch Geometric's Data
        part = memory_source([(item.pos, item.y) for item in items])
        return replace(_with_classes(part, source), beside=partial(_geometric_features, items))
    if not items or np.ndim(items[0][0]) < 2:
        return array_source([to_numpy(item) for item in items])
    labels = [to_numpy(item[-1]).item() for item in items]
    part = array_source([to_numpy(item[0]) for item in items], None if labels[0] is None else labels)
    return _with_classes(part, source)


def _geometric_features(items: Sequence[Any], features: Features) -> dict[str, Any]:
    found = [from_arrays(dict(item), features, (len(item.pos),)) for item in items]
    return {feature: [own[feature] for own in found] for feature in features if all(feature in own for own in found)}


def _with_classes(part: Source, source: Any) -> Source:
    names = getattr(source, "classes", None)
    return replace(part, classes=tuple(map(str, names))) if isinstance(names, list | tuple) else part
