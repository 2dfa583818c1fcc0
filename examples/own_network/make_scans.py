"""Stand-ins for your scans, y up and in millimetres: scans/{train,test}/CLASS/*.ply, and one new scan."""

from pathlib import Path

import numpy as np
import trimesh

generator = np.random.default_rng(0)


def scan(name):
    part = trimesh.creation.box(
        generator.uniform(0.85, 1.15, 3) * ((400, 30, 250) if name == "ramp" else (60, 500, 60))
    )
    if name == "brace":  # A post with an arm.
        part += trimesh.creation.box((200, 50, 50)).apply_translation((120, generator.uniform(50, 200), 0))
    points = trimesh.sample.sample_surface(part, generator.integers(5000, 9000), seed=generator.integers(2**31))[0]
    return points + generator.uniform(-2000, 2000, 3)


for split, count in (("train", 40), ("test", 8)):
    for name in ("post", "brace", "ramp"):
        folder = Path("scans", split, name)
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(count):
            trimesh.PointCloud(scan(name)).export(folder / f"{name}-{number}.ply")

new = scan("brace")
trimesh.PointCloud(new).export("new.ply")
np.save("new.npy", new)
