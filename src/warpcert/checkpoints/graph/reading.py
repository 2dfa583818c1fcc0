"""From a user's network to the PointNet that it computes, if it does."""

import torch
from torch import Tensor, nn

from warpcert.checkpoints.graph.chain import Unreadable
from warpcert.checkpoints.graph.watching import BRANCH, watch
from warpcert.errors import first_line
from warpcert.models.architectures import hooks_of
from warpcert.models.folded import FoldedPointNet
from warpcert.models.foreign import ForeignNetwork
from warpcert.models.identity import traits_of


def read_pointnet(network: ForeignNetwork, probes: Tensor) -> FoldedPointNet:
    """Watch two runs, on other clouds and in batches of other sizes. Both must show the very same PointNet.

    The network is in eval mode, and has run on clouds of this size. The result holds for that size only.
    """
    _refuse_hooks(network.module)
    _refuse_scripts_that_read_values(network.module)
    # The larger batch is as large as a CPU would give it, since its code may ask how many clouds there are.
    few, more = network.smallest_batch, network.fixed_batch or max(3, min(256, 2**13 // probes.shape[1]))
    batches = [scale * probes[torch.arange(count) % len(probes)] for scale, count in ((1, more), (-3, few))]
    try:
        first, second = (watch(network.in_plain_sight, batch).finished(network.card) for batch in batches)
    except Unreadable:
        raise
    except Exception as error:
        raise Unreadable(f"code that fails when it is watched ({first_line(error)})") from error
    traits = traits_of(network)
    network.classify(batches[-1])
    if not first.equals(second) or traits_of(network) != traits:
        raise Unreadable("a computation or a state that changes from call to call")
    return first


def _refuse_hooks(module: nn.Module) -> None:
    """A hook may do one thing today and another tomorrow. Those of an exported module only check its input's shape."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Unreadable("a global forward hook")
    for path, part in module.named_modules():
        if any(getattr(hook, "__module__", "") != "torch.export._unlift" for hook in hooks_of(part)):
            raise Unreadable(f"a forward hook in {path}" if path else "a forward hook")


def _refuse_scripts_that_read_values(module: nn.Module) -> None:
    """TorchScript makes a list of a tensor without any operation that can be watched."""
    if not isinstance(module, torch.jit.ScriptModule) or not hasattr(module, "forward"):
        for part in module.children():
            _refuse_scripts_that_read_values(part)
    elif "prim::tolist" in str(module.inlined_graph):
        raise Unreadable(BRANCH)
