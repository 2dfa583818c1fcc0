"""The ways in which a user's module may want its clouds. Each passes a copy, since a module may change its input."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from warpcert.features import NORMALS, Features, columns_of

Call = Callable[[nn.Module, Tensor], Any]


def _points_first(module: nn.Module, points: Tensor) -> Any:
    return module(points.clone())


def _channels_first(module: nn.Module, points: Tensor) -> Any:
    return module(points.mT.clone(memory_format=torch.contiguous_format))


def _end_to_end(points: Tensor) -> tuple[Tensor, Tensor]:
    """All clouds' rows, and PyTorch Geometric's `batch`."""
    count, size, _ = points.shape
    return points.flatten(0, 1).clone(), torch.arange(count * size, device=points.device) // size


def _pos_and_batch(module: nn.Module, points: Tensor) -> Any:
    rows, batch = _end_to_end(points)
    if _parameters(module)[:2] == ["x", "pos"]:
        return module(_x(rows), rows[:, :3].contiguous(), batch=batch)
    return module(rows, batch=batch)


def _x(rows: Tensor) -> Tensor | None:
    return rows[:, 3:].contiguous() if rows.shape[1] > 3 else None


def _data(features: Features, module: nn.Module, points: Tensor) -> Any:
    from torch_geometric.data import Batch

    rows, batch = _end_to_end(points)
    normal = rows[:, columns_of(features)[NORMALS]].clone() if NORMALS in features else None
    starts = torch.arange(len(points) + 1, device=rows.device) * points.shape[1]
    return module(Batch(pos=rows[:, :3].contiguous(), x=_x(rows), normal=normal, batch=batch, ptr=starts))


def _parameters(module: nn.Module) -> list[str]:
    with suppress(AttributeError, TypeError, ValueError):
        return list(inspect.signature(module.forward).parameters)
    return []


def calls_to_try(module: nn.Module, features: Features) -> dict[str, Call]:
    """In order, each under the words that report its failure."""
    calls: dict[str, Call] = {"as they are": _points_first, "transposed": _channels_first}
    if "batch" in _parameters(module)[1:]:
        return {"as (pos, batch)": _pos_and_batch, **calls}
    return {**calls, "as a Data": partial(_data, features)} if "torch_geometric" in sys.modules else calls


def exported_shape(module: nn.Module) -> list[int | None] | None:
    """Of the input of a module from `torch.export`, with None for a size that is free."""
    nodes = module.graph.find_nodes(op="placeholder") if isinstance(module, fx.GraphModule) else []
    example = nodes[0].meta.get("val") if nodes else None
    if not isinstance(example, Tensor) or example.ndim != 3:
        return None
    return [size if isinstance(size, int) else None for size in example.shape]
