"""python -m benchmarks.tpc MODELNET40 FOLDER: every row of TPC's tables, with 64-point PointNets.

The models are trained into FOLDER, unless they are there. Each row's model and σ were chosen on validation objects.
The published figures are Tables 1 and 4 of Chu, Li and Li, "TPC: Transformation-Specific Smoothing for Point Cloud
Models" (ICML 2022).
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import warpcert as wc
from benchmarks.common import COMPOSITION, Inputs, machine, show
from benchmarks.robust import SAMPLES, share_certified, validation_objects
from warpcert.ops.devices import choose_device

POINTS = 64
MODELS = {
    "turning": "--deformation rotation-z --sigma 35deg --consistency 2 --epochs 80 --no-turn",
    "twisting": "--deformation twisting --sigma 1.2 --epochs 400",
    "vertical": f"--deformation {COMPOSITION} --sigma 0.6+0.3+0.3 --consistency 2 --epochs 80 --no-turn",
    "shearing": "--deformation shearing --sigma 0.12 --epochs 100 --no-turn",
    "rotation": "--deformation rotation-xyz --sigma 0.1 --epochs 100 --no-turn",
    "noise": "--deformation gaussian-noise --sigma 0.04 --consistency 4 --epochs 250 --no-turn --no-mirror",
}


class Row(NamedTuple):
    deformation: str
    radius: str
    #: TPC's certified accuracy, in %.
    published: float
    model: str
    #: None is the σ that `--radius` takes by itself.
    sigma: str | None = None


ROWS = [
    Row("rotation-z", "20deg", 84.2, "turning"),
    Row("rotation-z", "60deg", 83.8, "twisting", "180deg"),
    Row("rotation-z", "180deg", 81.3, "twisting", "180deg"),
    Row("rotation-xyz", "5deg", 78.5, "rotation", "0.05"),
    Row("rotation-xyz", "10deg", 69.2, "rotation", "0.07"),
    Row("rotation-xyz", "15deg", 55.5, "rotation"),
    Row("shearing", "0.03", 83.4, "shearing", "0.04"),
    Row("shearing", "0.1", 82.2, "shearing"),
    Row("shearing", "0.2", 77.7, "shearing"),
    Row("twisting", "20deg", 83.8, "vertical", "0.4"),
    Row("twisting", "60deg", 80.1, "vertical", "0.6"),
    Row("twisting", "180deg", 64.3, "twisting", "1.5"),
    Row("tapering", "0.1", 78.1, "vertical"),
    Row("tapering", "0.2", 76.5, "vertical"),
    Row("tapering", "0.5", 66.0, "vertical"),
    Row("twisting+rotation-z", "20deg+1deg", 78.9, "vertical"),
    Row("twisting+rotation-z", "20deg+5deg", 78.5, "vertical"),
    Row("twisting+rotation-z", "50deg+5deg", 76.9, "vertical"),
    Row("tapering+rotation-z", "0.1+1deg", 76.1, "vertical"),
    Row("tapering+rotation-z", "0.2+1deg", 72.9, "vertical"),
    Row(COMPOSITION, "10deg+0.1+1deg", 68.8, "vertical"),
    Row(COMPOSITION, "20deg+0.2+1deg", 63.1, "vertical"),
    Row("gaussian-noise", "0.05", 82.2, "noise"),
    Row("gaussian-noise", "0.1", 70.8, "noise", "0.045"),
]


def trained(inputs, name):
    path = inputs.checkpoints / f"tpc-{name}.safetensors"
    if not path.exists():
        options = f"--points {POINTS} --batch-size 256 {MODELS[name]} --device {inputs.device}".split()
        subprocess.run(
            [sys.executable, "-m", "warpcert", "train", inputs.modelnet, *options, "--out", path], check=True
        )
    return wc.load_model(path)


def table(inputs, rows, validation):
    data = validation_objects(inputs.data(POINTS, None, "train")) if validation else inputs.data(POINTS, None)
    yield "`--deformation`", "`--radius`", "model", "`--sigma`", "TPC", "warpcert", "gain", "evaluations an object"
    for deformation, radius, published, model, sigma in rows:
        options = {"radius": radius, "samples": SAMPLES, "device": inputs.device}
        share, evaluations = share_certified(trained(inputs, model), data, deformation, sigma, **options)
        figures = published, f"{100 * share:.1f}", f"{100 * share - published:+.1f}", f"{evaluations:,.0f}"
        yield deformation, radius, model, sigma or "", *figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modelnet", type=Path, help="a ModelNet40 folder")
    parser.add_argument("folder", type=Path, help="for the models")
    parser.add_argument("--model", action="append", choices=MODELS, help="only its rows")
    parser.add_argument("--validation", action="store_true", help="score the held-out training objects instead")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    inputs = Inputs(arguments.modelnet.resolve(), arguments.folder, choose_device(arguments.device))
    print(machine(inputs.device))
    rows = [row for row in ROWS if row.model in (arguments.model or MODELS)]
    show(table(inputs, rows, arguments.validation))


if __name__ == "__main__":
    main()
