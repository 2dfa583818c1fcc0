"""Run by `headline.py` in a process of its own, on any checkout. So it uses only what every release offers."""

import json
import os
import sys
import time
from pathlib import Path

import torch

import warpcert as wc

_SECONDS = 4
_STUDY = """
models = [{{name = "model", model = {model}, points = {points}}}]
datasets = [{{name = "data", path = {modelnet}, limit = {objects}}}]
verify = [{{deformations = [{deformation}], bounds = [{bound}]}}]
"""


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def certify(model, points, modelnet):
    """Evaluations a second of a whole `sweep`, which starts with no table. It gets a few seconds' worth of objects."""
    network, data = wc.load_model(model), wc.load_dataset(modelnet, "test", points, limit=256)

    def sweep(objects, **options):
        some = data.subset(range(objects))
        return seconds(lambda: wc.sweep(network, some, "twisting", [0.8], allow_low_accuracy=True, **options))

    is_light = network.architecture.startswith("pointnet") and network.architecture != "pointnet2"
    sweep(1, **({} if is_light else {"samples": 32, "selection_samples": 8}))  # Compiles the kernels.
    objects, taken = 1, sweep(1)
    while taken < _SECONDS and objects < len(data):
        objects = min(len(data), int(objects * 1.5 * _SECONDS / taken) + 1)
        taken = sweep(objects)
    return 1100 * objects / taken


def baseline(model, points, modelnet):
    from benchmarks.baseline import Baseline
    from benchmarks.networks import baseline_rate

    cloud = wc.load_dataset(modelnet, "test", points, limit=1).points[0]
    return baseline_rate(Baseline(wc.load_model(model)), cloud, torch.device("cpu"))


def verify(objects, **settings):
    """Objects a second."""

    def study(count):
        quoted = {name: json.dumps(value) for name, value in settings.items()}
        path = Path(settings["model"]).with_name("study.toml")
        path.write_text(_STUDY.format(objects=count, **quoted))
        return seconds(lambda: wc.run_study(path, device="cpu"))

    study(1)
    return objects / study(objects)


if __name__ == "__main__":
    if "ONEDNN_MAX_CPU_ISA" in os.environ:  # Version 0.1.0 asks the processor alone, and then fails.
        torch.cpu._is_avx512_bf16_supported = lambda: False
    assert Path(os.environ["PYTHONPATH"]) in Path(wc.__file__).parents, f"measuring {wc.__file__} by mistake"
    cases = json.loads(sys.argv[1])
    print(json.dumps([globals()[kind](**arguments) for kind, arguments in cases]))
