"""python -m benchmarks MODELNET40 CHECKPOINTS [SECTION...]"""

import argparse
from pathlib import Path

import torch

from benchmarks import attacks, commands, method, networks
from benchmarks.common import Inputs
from warpcert.ops.devices import choose_device

SECTIONS = {
    section.__name__: section
    for section in (
        *(networks.networks, networks.own_module, networks.votes, networks.training),
        *(
            method.noise,
            method.sharing,
            method.stopping,
            method.bounds,
            method.robust,
            method.verify,
            method.verify_several,
        ),
        *(attacks.attack_exact, attacks.attack_smoothed, attacks.attack_edits),
        *(commands.commands, commands.report),
    )
}

parser = argparse.ArgumentParser(description="Print warpcert's speed beside the baseline's, as Markdown tables.")
parser.add_argument("modelnet", type=Path, help="a ModelNet40 folder")
parser.add_argument("checkpoints", type=Path, help="a folder with 3DCertify's 16p_natural.pth, 64p, 256p and 1024p")
parser.add_argument("sections", nargs="*", default=["networks"], help=f"any of {', '.join(SECTIONS)}, or all")
parser.add_argument("--device")
arguments = parser.parse_args()
inputs = Inputs(arguments.modelnet.resolve(), arguments.checkpoints.resolve(), choose_device(arguments.device))
print(f"torch {torch.__version__}, {inputs.device}, {torch.get_num_threads()} threads")
for name in SECTIONS if arguments.sections == ["all"] else arguments.sections:
    print()
    for position, row in enumerate(SECTIONS[name](inputs)):
        print(
            f"| {' | '.join(map(str, row))} |" + ("\n|:--" + "|--:" * (len(row) - 1) + "|") * (position == 0),
            flush=True,
        )
