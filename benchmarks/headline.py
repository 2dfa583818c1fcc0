"""Every headline figure from one run: this checkout beside the baseline, and beside an older checkout."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import warpcert as wc
from benchmarks.common import ROOT
from warpcert.ops.devices import reduced_dtype

#: Holds oneDNN, PyTorch's own loops, MKL and Numba to what a processor with AVX2 alone can do.
AVX2_ONLY = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2,+popcnt,+lzcnt",
}
_VERIFIED = [("rotation-z", "60deg", 64, 30), ("rotation-z", "3deg", 1024, 15), ("rotation-xyz", "2deg", 64, 15)]


def _rates(checkout, settings, cases):
    environment = os.environ | settings | {"PYTHONPATH": str(checkout / "src"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "benchmarks.rates", json.dumps(cases)]
    return json.loads(subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def _rows(inputs, settings, label, cases):
    """`cases` go from a title to a function of `rates.py` and its arguments."""
    ours = list(cases.values())
    plain = [("baseline", arguments) for kind, arguments in ours if kind == "certify"]
    rates = _rates(ROOT, settings, ours + plain)
    baselines = rates[len(ours) :] or [None] * len(ours)
    older = _rates(inputs.older, settings, ours) if inputs.older else [None] * len(ours)
    for title, rate, *others in zip(cases, rates, baselines, older):
        figures = [f"{own:,.{0 if own > 30 else 1}f}" if own else "" for own in (*others, rate)]
        yield title, label, *figures, *(f"{rate / own:.1f}×" if own else "" for own in others)


def headline(inputs):
    with tempfile.TemporaryDirectory() as folder:

        def saved(name, network, points):
            path = str(Path(folder, f"{name}-{points}.safetensors"))
            wc.save_model(network, path)
            return {"model": path, "points": points, "modelnet": str(inputs.modelnet)}

        published = {points: saved("published", inputs.published(points), points) for points in (1024, 64)}
        light = {f"pointnet, {points} points": ("certify", arguments) for points, arguments in published.items()}
        light["pointnet, 128 points"] = "certify", saved("bundled", wc.load_model("pointnet"), 128)
        heavy = {
            f"{name}, 1024 points": ("certify", saved(name, inputs.full_size(name), 1024))
            for name in ("pointnet-tnet", "pointnet2", "dgcnn", "curvenet")
        }
        verified = {
            f"verify {deformation} ±{bound}, {points} points (objects/s)": (
                "verify",
                published[points] | {"deformation": deformation, "bound": bound, "objects": objects},
            )
            for deformation, bound, points, objects in _VERIFIED
        }
        yield "evaluations a second", "instructions", "baseline", "older", "now", "over baseline", "over older"
        own = torch.backends.cpu.get_cpu_capability()
        if reduced_dtype(torch.device("cpu")):
            yield from _rows(inputs, {}, "bfloat16", dict([next(iter(light.items()))]))
            yield from _rows(inputs, AVX2_ONLY, "AVX2", light | heavy)
        else:
            yield from _rows(inputs, {}, f"{own}, no bfloat16", light | heavy)
        yield from _rows(inputs, {}, own, verified)
