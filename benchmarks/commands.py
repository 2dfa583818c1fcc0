"""Whole commands as a user waits for them, with their peak memory."""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import trimesh

import warpcert as wc
from benchmarks.common import timed
from benchmarks.method import PAPER_TEN
from warpcert.certification.procedure import Procedure
from warpcert.data.shapes import everyday_meshes
from warpcert.inference import Classifier
from warpcert.runs.records import CertificateRecord, StoredObject
from warpcert.runs.shards import Shard
from warpcert.runs.store import Store
from warpcert.study.jobs import Job
from warpcert.tasks import Certify
from warpcert.tasks.noise import NoiseSpec

# A child's peak memory starts from its parent's, so a small process stands between this one and the command.
_MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def measured(title, folder, *arguments):
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "warpcert", *map(str, arguments)]
    environment = {**os.environ, "WARPCERT_CACHE": str(folder)}
    seconds, result = timed(
        lambda: subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    )
    if result.returncode:
        raise RuntimeError(result.stderr)
    return title, f"{seconds:.2f}", f"{int(result.stdout) / 1024:,.0f}"


def commands(inputs):
    yield "command", "seconds", "peak MB"
    with tempfile.TemporaryDirectory() as folder:
        chair = everyday_meshes()["chair"]
        chair.export(f"{folder}/chair.stl")
        trimesh.PointCloud(chair.sample(5_000_000)).export(f"{folder}/scan.ply")
        twist = ["--deformation", "twisting", "--sigma", 0.8]
        one = ["certify", "chair.stl", "--model", "pointnet"]
        small, large = (
            ["certify", inputs.modelnet, "--model", inputs.checkpoints / f"{n}p_natural.pth", "--points", n, *twist]
            for n in (64, 1024)
        )
        yield measured("--help", folder, "--help")
        yield measured("demo", folder, "demo")
        yield measured("certify one mesh, one σ", folder, *one, *twist)
        yield measured("certify one mesh, 12 σ", folder, *one, *twist[:2])
        yield measured("certify one mesh, 100,000 samples", folder, *one, *twist, "--samples", 100_000)
        yield measured("certify one mesh, 10,000 points", folder, *one, *twist, "--points", 10_000)
        yield measured("predict one mesh", folder, "predict", *one[1:], *twist)
        yield measured(
            "verify one mesh, x ±15°", folder, "verify", *one[1:], "--deformation", "rotation-x", "--bound", "15deg"
        )
        yield measured("inspect a scan of 5 million points", folder, "inspect", "scan.ply", "--points", 1024)
        yield measured("certify 100 objects, 64 points", folder, *small, "--limit", 100)
        yield measured("certify 1,000 objects, 64 points", folder, *small, "--limit", 1000)
        yield measured("certify 100 objects, 1024 points", folder, *large, "--limit", 100)
        for name in ("pointnet2", "dgcnn", "curvenet"):
            yield measured(f"certify one mesh, {name}", folder, *one[:3], name, *twist)
        yield measured("certify one mesh, dgcnn at 1024 points", folder, *one[:3], "dgcnn", *twist, "--points", 1024)
        yield measured(
            "certify one mesh, dgcnn at 10,000 points, 20 + 2 samples",
            folder,
            *one[:3],
            "dgcnn",
            *twist,
            "--points",
            10_000,
            "--samples",
            20,
            "--selection-samples",
            2,
        )


def synthetic_records(levels, labels, generator):
    for level, smoothing in enumerate(levels):
        votes = generator.binomial(1000, generator.beta(8, 1 + level / 4, len(labels))).tolist()
        bounds = {count: smoothing.bounds(count, 1000 - count, 1000, 0.001) for count in set(votes)}
        radii = {count: smoothing.radius(bound, None) for count, bound in bounds.items()}
        for index, (label, count) in enumerate(zip(labels, votes)):
            yield CertificateRecord(
                object=index,
                level=level,
                candidate=label,
                votes=count,
                rival_votes=1000 - count,
                samples=1000,
                evaluations=1100,
                p_lower=bounds[count].top,
                p_rival=bounds[count].rival,
                radius=radii[count],
                clean_prediction=label,
                precision="float32",
                counts=f'{{"{label}":{count},"{(label + 1) % 40}":{1000 - count}}}',
            )


def write_synthetic_run(path, data, models, datasets):
    """Made-up votes in the shape of the paper's study. Returns the number of certificates."""
    network, generator = wc.load_model("pointnet"), np.random.default_rng(0)
    tasks = [Certify.of(network.card, NoiseSpec(name, protocol="paper"), Procedure()) for name in PAPER_TEN]
    copies = [data.named(f"dataset {number}") for number in range(datasets)]
    jobs = [Job.of(f"model {model}", network, own, task) for model in range(models) for own in copies for task in tasks]
    classifier = Classifier(network)
    settings = [job.settings(classifier) for job in jobs]
    objects = dict(zip(data.indices, map(StoredObject.of, data.clouds, data.labels)))
    with closing(Store(path)) as store:
        store.begin(settings, Shard())
        for number, job in enumerate(jobs):
            records = sorted(synthetic_records(job.task.levels, data.labels, generator))
            store.add(number, settings[number], objects, records)
    return sum(len(job.task.levels) for job in jobs) * len(data)


def report(inputs):
    yield "command", "seconds", "peak MB"
    with tempfile.TemporaryDirectory() as folder:
        count = write_synthetic_run(Path(folder, "run.sqlite"), inputs.data(1024, None), models=4, datasets=2)
        yield measured(f"report {count:,} certificates, with figure files", folder, "report", "run.sqlite")
        yield measured("export them as CSV", folder, "export", "run.sqlite", "--out", "all.csv")
