"""Stand-ins for your scans: scans/{train,test}/CLASS/*.xyz, y up, in millimetres."""

from pathlib import Path

import numpy as np
import trimesh

generator = np.random.default_rng(0)
for split, count in (("train", 40), ("test", 8)):
    for name in ("post", "brace", "ramp"):
        folder = Path("scans", split, name)
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(count):
            part = trimesh.creation.box(
                generator.uniform(0.85, 1.15, 3) * ((400, 30, 250) if name == "ramp" else (60, 500, 60))
            )
            if name == "brace":  # A post with a short arm.
                part += trimesh.creation.box((110, 40, 40)).apply_translation((70, generator.uniform(50, 200), 0))
            points = trimesh.sample.sample_surface(part, 600, seed=number)[0] + generator.uniform(-2000, 2000, 3)
            np.savetxt(folder / f"{name}-{number}.xyz", points, fmt="%.1f")
