"""LAS and LAZ."""

from pathlib import Path

import numpy as np

from warpcert.data.cloud import Contents
from warpcert.data.limits import check_claim


def read_las(path: Path) -> Contents:
    import laspy

    with laspy.open(path) as file:
        check_claim(file.header.point_count, 100 * path.stat().st_size)
        chunks = [np.stack([chunk.x, chunk.y, chunk.z], 1) for chunk in file.chunk_iterator(2**20)]
        check_claim(file.header.point_count, sum(map(len, chunks)))
    return Contents(np.concatenate([np.empty((0, 3)), *chunks]))
