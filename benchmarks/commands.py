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
from benchmarks.networks import HEAVY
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
_TWIST = "--deformation twisting --sigma 0.8"
_MESH = f"chair.stl --model pointnet {_TWIST}"
_SCAN = "--model robust-scan --units m --radius 10deg+1mm --added 2 --deleted 5"
_SMALL, _LARGE = (f"modelnet40 --model checkpoints/{points}p_natural.pth --points {points}" for points in (64, 1024))
_STUDY = """models = [{ name = "PointNet", model = "pointnet" }]
datasets = [{ name = "ModelNet40", path = "modelnet40", limit = 20 }]
certify = [{ deformations = ["twisting", "rotation-xyz"] }]
verify = [{ deformations = ["rotation-x"] }]"""
#: In order, since some read what others write.
_COMMANDS = {
    "--help": "--help",
    "demo": "demo",
    "inspect one mesh": "inspect chair.stl",
    "inspect a scan of 5 million points": "inspect scan.ply --points 1024",
    "certify one mesh": f"certify {_MESH} --out mesh.sqlite",
    "certify one mesh, 12 σ": "certify chair.stl --model pointnet --deformation twisting",
    "certify one mesh, 100,000 samples": f"certify {_MESH} --samples 100000",
    "certify one mesh, 10,000 points": f"certify {_MESH} --points 10000",
    **{f"certify one mesh, {name}": f"certify chair.stl --model {name} {_TWIST}" for name in HEAVY[1:]},
    "certify one mesh, dgcnn at 1024 points": f"certify chair.stl --model dgcnn {_TWIST} --points 1024",
    "certify 100 objects, 64 points": f"certify {_SMALL} {_TWIST} --limit 100",
    "certify 1,000 objects, 64 points": f"certify {_SMALL} {_TWIST} --limit 1000 --out many.sqlite",
    "certify 100 objects, 1024 points": f"certify {_LARGE} {_TWIST} --limit 100",
    "certify the whole scan": f"certify scan.ply {_SCAN} --out scan.sqlite",
    "predict one mesh": f"predict {_MESH}",
    "predict the whole scan": "predict scan.ply --model robust-scan --run scan.sqlite",
    "deploy as ONNX": "deploy scan.sqlite --model robust-scan --out scan.onnx",
    "verify one mesh, x ±15°": "verify chair.stl --model pointnet --deformation rotation-x --bound 15deg",
    "verify 1,000 objects, 64 points, x ±5°": f"verify {_SMALL} --deformation rotation-x --bound 5deg --limit 1000",
    "attack one mesh": f"attack {_MESH}",
    "attack the whole scan, by moving points": "attack scan.ply --model robust-scan --whole-scan --edit moved",
    "audit one certificate, with the model": "audit mesh.sqlite --model pointnet",
    "audit 1,000, with the model": f"audit many.sqlite {_SMALL.removeprefix('modelnet40')}",
    "report one certificate": "report mesh.sqlite",
    "report 1,000": "report many.sqlite",
    "export 1,000": "export many.sqlite --out many.csv",
    "train on 500 objects, 1 epoch": "train modelnet40 --limit 500 --epochs 1 --out small.safetensors",
    "train on 9,843 objects, 5 epochs": "train modelnet40 --epochs 5 --out large.safetensors",
    "study of 20 objects: 2 grids and verify": "study study.toml",
}


def measured(title, folder, arguments):
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "warpcert", *arguments.split()]
    environment = {**os.environ, "WARPCERT_CACHE": str(folder)}
    seconds, result = timed(
        lambda: subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    )
    if result.returncode:
        raise RuntimeError(result.stderr)
    return title, f"{seconds:.1f}", f"{int(result.stdout) / 1024:,.0f}"


def commands(inputs):
    yield "command", "seconds", "peak MB"
    with tempfile.TemporaryDirectory() as folder:
        chair = everyday_meshes()["chair"]
        chair.export(f"{folder}/chair.stl")
        trimesh.PointCloud(chair.sample(5_000_000)).export(f"{folder}/scan.ply")
        Path(folder, "modelnet40").symlink_to(inputs.modelnet)
        Path(folder, "checkpoints").symlink_to(inputs.checkpoints)
        Path(folder, "study.toml").write_text(_STUDY)
        for title, arguments in _COMMANDS.items():
            yield measured(title, folder, arguments)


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
        yield measured(f"report {count:,} certificates, with figure files", folder, "report run.sqlite")
        yield measured("export them as CSV", folder, "export run.sqlite --out all.csv")
