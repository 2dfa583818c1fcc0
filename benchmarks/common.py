"""The inputs, the clock and the tables."""

import platform
import re
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

import warpcert as wc
from warpcert.models import ARCHITECTURES

ROOT = Path(__file__).resolve().parents[1]
COMPOSITION = "twisting+tapering+rotation-z"


def machine(device):
    processors = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(.*?)\s*: (.*)", processors.read_text(), re.MULTILINE)) if processors.exists() else {}
    name = facts.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in facts:  # A virtual machine may hide the rest of the name.
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, on {where}"


def show(rows):
    """As Markdown, a row at a time. The first is the header."""
    print()
    for position, row in enumerate(rows):
        rule = "\n|:--" + "|--:" * (len(row) - 1) + "|"
        print(f"| {' | '.join(map(str, row))} |" + rule * (position == 0), flush=True)


def timed(function):
    started = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


@dataclass(frozen=True)
class Inputs:
    modelnet: Path
    checkpoints: Path
    device: torch.device
    older: Path | None = None

    def data(self, points, limit, split="test"):
        return wc.load_dataset(self.modelnet, split, points, limit=limit)

    def published(self, points):
        return wc.load_model(self.checkpoints / f"{points}p_natural.pth", points=points)

    def full_size(self, name):
        """A network in its published 1024-point form. Trained weights give a realistic share of near ties."""
        if name == "pointnet":
            return self.published(1024)
        if name in ("pointnet-tnet", "pointnet-aligned"):
            return _briefly_trained(self, name)
        network = ARCHITECTURES[name].for_training(40, 1024)
        network.load_state_dict(wc.load_model(name).state_dict())
        return network.eval()


@cache
def _briefly_trained(inputs, name):
    torch.manual_seed(0)
    data = inputs.data(64, 2500, "train")
    return wc.train(name, data, recipe=wc.Recipe(epochs=2))
