"""Follows the clouds through one real run of a network, below Python, where modules, TorchScript and exports meet."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from warpcert.checkpoints.graph.axes import Factor, joined
from warpcert.checkpoints.graph.chain import Chain, Unreadable
from warpcert.checkpoints.graph.rules import AFTER_SOFTMAX, RULES, Value

BRANCH = "code that reads the clouds' values, as a branch on them does"
#: These read a tensor's shape and type, and none of its values.
_BLIND = ("zeros_like", "new_zeros", "new_ones", "new_full", "new_empty", "_assert_tensor_metadata")
#: These reach a tensor's values without any operation.
_BACK_DOORS = {
    *("tolist", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr", "storage"),
    *("untyped_storage", "__reduce_ex__", "__deepcopy__", "__set__", "apply_", "map_", "map2_"),
}
_WORDS = {"mm": "matmul", "bmm": "matmul", "addmm": "linear", "max_pool2d_with_indices": "max_pool"}


@torch.inference_mode(False)  # Only outside it does PyTorch break its operations into elementary ones.
@torch.no_grad()
def watch(forward: Callable[[Tensor], Tensor], clouds: Tensor) -> Chain:
    """How `forward` computes (clouds, classes) from (clouds, points, channels)."""
    count, points, channels = clouds.shape
    watcher, clouds = _Operations(), clouds.clone()
    factors = joined([[Factor("clouds", count), Factor("points", points), Factor("channels", channels)]])
    watcher.follow(clouds, Value(Chain(columns=channels), factors, clouds.shape))
    try:
        with torch.jit.optimized_execution(False), _BackDoors(watcher), watcher:
            logits = forward(clouds)
    except Unreadable as error:
        raise Unreadable(watcher.fault or str(error)) from error
    if watcher.fault:
        raise Unreadable(watcher.fault)
    value = watcher.value_of(logits)
    if not isinstance(value, Value):
        raise Unreadable("logits that do not come from PyTorch's operations on the clouds")
    rows = joined([[Factor("clouds", count), Factor("channels", value.chain.width)]])
    if value.chain.pooled and value.factors != rows:
        raise Unreadable("a reshape that mixes clouds and classes")
    return value.chain


def _memory(tensor: Tensor) -> int | None:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and tensor.numel() else None


def _moves_nothing(tensor: Tensor, size: list[int], stride: list[int], storage_offset: int | None = None) -> bool:
    """Only axes of length one get other strides."""
    same = all(length == 1 or old == new for length, old, new in zip(size, tensor.stride(), stride))
    return same and list(tensor.shape) == list(size) and storage_offset is None


class _Operations(TorchDispatchMode):
    """It notes the first fault and raises nothing, since the network's own `except` could swallow that."""

    def __init__(self) -> None:
        super().__init__()
        self.fault: str | None = None
        #: By memory, then by `id`. The tensors are held, so that neither is used again.
        self.followed: dict[int | None, dict[int, Value]] = {}
        self.held: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation imports PyTorch's compiler, which takes seconds."""
        return False

    def follow(self, tensor: Tensor, value: Value | None) -> None:
        """Without a value, the tensor depends on the clouds in a way that nothing may use."""
        self.held.append(tensor)
        if (memory := _memory(tensor)) is not None:
            views = self.followed.setdefault(memory, {})
            if value:
                views[id(tensor)] = replace(value, shape=tensor.shape)

    def depends(self, argument: Any) -> bool:
        return isinstance(argument, Tensor) and _memory(argument) in self.followed

    def value_of(self, argument: Any) -> Any:
        """A constant is itself."""
        if not self.depends(argument):
            return argument
        views = self.followed[_memory(argument)]
        if id(argument) not in views:
            raise Unreadable("a use of a maximum's position, or of a view that was changed in place")
        return views[id(argument)]

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if self.fault:
            return operation(*arguments, **keywords)
        name = operation.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in operation.tags:
            self.fault = f"the random operation {name}"
        if self.fault or name in _BLIND or not any(map(self.depends, tree_leaves((arguments, keywords)))):
            return operation(*arguments, **keywords)
        if name == "as_strided_" and _moves_nothing(*arguments, **keywords):  # An adaptive mean-pool ends in this.
            return operation(*arguments, **keywords)
        if name == "squeeze" and self._is_unusable(arguments[0]):  # A 1-D max-pool does this to its positions.
            return operation(*arguments, **keywords)
        return self._step(operation, arguments, keywords)

    def _is_unusable(self, tensor: Tensor) -> bool:
        return id(tensor) not in self.followed[_memory(tensor)]

    def _step(self, operation: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        in_place, before = operation._schema.is_mutable, list(arguments)
        if in_place and isinstance(before[0], Tensor) and not self.depends(before[0]):
            before[0] = before[0].clone()
        result = operation(*arguments, **keywords)
        try:
            if any(map(self.depends, keywords.values())) or "out" in keywords:
                raise Unreadable(f"{operation.overloadpacket.__name__} into a given tensor")
            main, *others = tree_leaves(result) or [None]
            value = _apply(operation, main, list(map(self.value_of, before)), keywords)
        except Unreadable as error:
            self.fault = str(error)
            return result
        if in_place and torch.Tag.inplace_view not in operation.tags:
            self.followed[_memory(main)] = {}  # What its other views held is gone.
        self.follow(main, value)
        for other in others:
            self.follow(other, None)
        return result


def _apply(operation: Any, result: Any, arguments: list[Any], keywords: dict[str, Any]) -> Value:
    name = operation.overloadpacket.__name__.removesuffix("_")
    word = _WORDS.get(name, name.strip("_").removeprefix("native_"))
    values = [argument for argument in arguments if isinstance(argument, Value)]
    if name == "_local_scalar_dense":
        raise Unreadable(BRANCH)
    if operation.namespace != "aten" or name not in RULES:
        raise Unreadable(f"the operation {word}")
    if len(values) != 1:
        raise Unreadable(f"the operation {word} on two values that both depend on the cloud")
    if values[0].chain.output != "logits" and name not in AFTER_SOFTMAX:
        raise Unreadable(f"the operation {word} after a softmax")
    if result.dtype not in (torch.float32, torch.float64):
        raise Unreadable(f"the operation {word} in {result.dtype}")
    try:
        with suppress(TypeError):  # An overload with other arguments.
            return RULES[name](result, *arguments, **keywords)
        raise Unreadable("in an unusual form")
    except Unreadable as error:
        raise Unreadable(f"the operation {word} {error}") from error


class _BackDoors(TorchFunctionMode):
    def __init__(self, watcher: _Operations) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if getattr(function, "__name__", "") in _BACK_DOORS and any(map(self.watcher.depends, arguments)):
            self.watcher.fault = self.watcher.fault or BRANCH
        return function(*arguments, **(keywords or {}))
