"""The registry of architectures, and whether a network still is what its architecture says."""

import re
from typing import Any

import torch
from torch import nn

from warpcert.models.curvenet import CurveNet
from warpcert.models.dgcnn import DGCNN
from warpcert.models.network import Network
from warpcert.models.pointnet import AlignedPointNet, PointNet, TNetPointNet, WhitenedPointNet
from warpcert.models.pointnet2 import PointNet2

ARCHITECTURES: dict[str, type[Network]] = {
    network.architecture: network
    for network in (PointNet, TNetPointNet, AlignedPointNet, WhitenedPointNet, PointNet2, DGCNN, CurveNet)
}
#: What every module has, and the card, which describes a network and is hashed apart.
_IDLE = {*vars(nn.Module()), "card"}
_TRAINING_ONLY = ("dropout", "momentum")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def hooks_of(module: nn.Module) -> list[Any]:
    return [hook for name in _HOOKS for hook in getattr(module, name).values()]


def attributes(module: nn.Module) -> dict[str, Any]:
    """All but the state dict and the submodules that may decide what a module computes, hooks included."""
    found = {name: value for name, value in vars(module).items() if name not in _IDLE}
    hooks = hooks_of(module)
    saved = module.state_dict().keys() if list(module.buffers(recurse=False)) else ()
    found |= {name: buffer for name, buffer in module.named_buffers(recurse=False) if name not in saved}
    return found | {"hooks": hooks} if hooks else found


def alterations(network: Network) -> list[str]:
    """How a network differs from the one that its architecture builds. Fused layers and bounds see none of that."""
    if type(network) not in ARCHITECTURES.values():
        return [f"the class {type(network).__name__}"]
    with torch.device("meta"):
        built: dict[str, nn.Module] = dict(type(network)(**network.settings).named_modules())
    modules = dict(network.named_modules())
    found = [f"no {path}" for path in built if path not in modules]
    for path, module in modules.items():
        place = f" in {path}" if path else ""
        if path not in built or type(module) is not type(built[path]):
            found.append(f"a {type(module).__name__}{place}")
            continue
        usual = _summary(built[path], built)
        for name, value in _summary(module, modules).items():
            if value != usual.get(name) and name not in _TRAINING_ONLY:
                found.append(f"a forward hook{place}" if name == "hooks" else f"{name} = {value}{place}")
    return found


def _summary(module: nn.Module, named: dict[str, nn.Module]) -> dict[str, str]:
    """Its attributes as text, with the submodules in a list by their paths."""
    paths = {id(submodule): path for path, submodule in named.items()}

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        return paths.get(id(value)) or re.sub(r" at 0x[0-9a-f]+", "", repr(value))

    return {name: text(value) for name, value in attributes(module).items()}
