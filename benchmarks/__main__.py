"""python -m benchmarks MODELNET40 CHECKPOINTS [SECTION...]"""

import argparse
from pathlib import Path

from benchmarks import attacks, commands, headline, host, method, networks, own, robust, scans
from benchmarks.common import Inputs, machine, show
from warpcert.ops.devices import choose_device

SECTIONS = {
    section.__name__: section
    for section in (
        *(headline.headline, host.host),
        *(networks.networks, networks.votes, networks.other_votes, networks.training),
        *(
            method.smoothings,
            method.sharing,
            method.stopping,
            method.bounds,
            method.verify,
            method.verify_several,
        ),
        *(robust.headings, robust.certified, robust.robust),
        *(own.own_pointnet, own.own_others, own.jitter),
        *(attacks.attack_exact, attacks.attack_smoothed, attacks.attack_edits),
        *(scans.scan_accuracy, scans.scan_sizes, scans.scan_costs, scans.scan_halves),
        *(commands.commands, commands.report),
    )
}

parser = argparse.ArgumentParser(description="Print warpcert's speed beside the baseline's, as Markdown tables.")
parser.add_argument("modelnet", type=Path, help="a ModelNet40 folder")
parser.add_argument("checkpoints", type=Path, help="a folder with 3DCertify's 16p_natural.pth, 64p, 256p and 1024p")
parser.add_argument("sections", nargs="*", default=["headline"], help=f"any of {', '.join(SECTIONS)}, or all")
parser.add_argument("--device")
parser.add_argument("--older", type=Path, help="another checkout, for `headline` to measure beside this one")
arguments = parser.parse_intermixed_args()
names = list(SECTIONS) if arguments.sections == ["all"] else arguments.sections
if unknown := set(names) - set(SECTIONS):
    parser.error(f"no section {', '.join(unknown)}")
older = arguments.older and arguments.older.resolve()
if older and not (older / "src" / "warpcert").is_dir():
    parser.error(f"{older} is not a checkout of warpcert")
inputs = Inputs(arguments.modelnet.resolve(), arguments.checkpoints.resolve(), choose_device(arguments.device), older)
print(machine(inputs.device))
for name in names:
    show(SECTIONS[name](inputs))
