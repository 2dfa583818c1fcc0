"""LAS and LAZ."""

from pathlib import Path

import numpy as np

from warpcert.data.attributes import end_to_end, from_fields
from warpcert.data.cloud import Contents
from warpcert.data.limits import check_claim
from warpcert.features import Features


def read_las(path: Path, features: Features) -> Contents:
    import laspy

    with laspy.open(path) as file:
        check_claim(file.header.point_count, 100 * path.stat().st_size)
        names, chunks, found = list(file.header.point_format.dimension_names), [], []
        for chunk in file.chunk_iterator(2**20):
            chunks.append(np.stack([chunk.x, chunk.y, chunk.z], 1))
            found.append(from_fields(names, chunk.__getitem__, features))
        check_claim(file.header.point_count, sum(map(len, chunks)))
    return Contents(np.concatenate([np.empty((0, 3)), *chunks]), attributes=end_to_end(found))
