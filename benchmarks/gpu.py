"""python -m benchmarks.gpu: the GPU's tests, then its speed and its votes. It needs no data."""

import argparse
import os
import subprocess
import sys
from dataclasses import replace

import torch

import warpcert as wc
from benchmarks import host, networks
from benchmarks.baseline import Baseline
from benchmarks.common import ROOT, Inputs, machine, show, timed
from warpcert.data.shapes import everyday_objects
from warpcert.errors import WarpcertError
from warpcert.inference import Classifier
from warpcert.ops.devices import choose_device


class Bundled(Inputs):
    """The bundled weights, and the demo's objects over and over, each copy with noise of its own."""

    def data(self, points, limit, split="test"):
        objects = everyday_objects(points)
        return replace(objects.subset(number % len(objects) for number in range(limit)), indices=range(limit))

    def published(self, points):
        return wc.load_model("pointnet", points=points)


def speed_and_votes(inputs, objects):
    yield "network, 1024 points", "baseline/s", "warpcert/s", "ratio", "votes", "differ from plain float32"
    for name in ("pointnet", "pointnet2", "dgcnn", "curvenet"):
        network = inputs.full_size(name)
        data = inputs.data(1024, max(1, objects // network.relative_cost**2))
        classifier = Classifier(network, inputs.device)
        slow = networks.baseline_rate(Baseline(network), data[0][0], inputs.device)
        fast, some = networks.certificate_rate(classifier, data), data.subset(range(min(len(data), 100)))
        votes = f"{networks.DRAWS * len(some):,}", networks.differing_votes(classifier, some)
        yield name, f"{slow:,.0f}", f"{fast:,.0f}", f"{fast / slow:.1f}×", *votes


def sweeps(inputs, objects):
    """From the call to its result, so with the start of any processes."""
    yield "a sweep of twisting with PointNet, 1024 points, on", "clouds/s"
    everything = ",".join(f"cuda:{number}" for number in range(torch.cuda.device_count()))
    for devices in dict.fromkeys([str(inputs.device), everything or str(inputs.device)]):
        network, data = inputs.published(1024), inputs.data(1024, 4 * objects)
        options = {"device": devices, "allow_low_accuracy": True}
        seconds, sweep = timed(lambda: wc.sweep(network, data, "twisting", **options))  # noqa: B023
        yield devices, f"{sweep.evaluations / seconds:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--objects", type=int, default=500, help="for PointNet; the other networks get fewer")
    arguments = parser.parse_args()
    try:
        inputs = Bundled(None, None, choose_device(arguments.device))
    except WarpcertError as error:
        parser.error(str(error))
    print(machine(inputs.device), flush=True)
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py", "tests/test_triton.py"]
    tests = subprocess.run(command, cwd=ROOT, env=os.environ | {"WARPCERT_TEST_DEVICE": str(inputs.device)})
    for rows in (speed_and_votes(inputs, arguments.objects), sweeps(inputs, arguments.objects), host.host(inputs)):
        show(rows)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
