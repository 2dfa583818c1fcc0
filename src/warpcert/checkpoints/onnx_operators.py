"""ONNX's operators in PyTorch's terms, as far as a PointNet needs them, so that the one graph reader serves ONNX too.

No vote comes from here. Each function takes an operator's inputs and attributes, and any other attribute is refused.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from warpcert.checkpoints.graph import Unreadable

_TYPES = {1: torch.float32, 6: torch.int32, 7: torch.int64, 11: torch.float64}


def run_in_torch(graph: Any, inputs: dict[str, Tensor], output: str) -> Tensor:
    """Only the nodes that `output` depends on are run."""
    from onnx import helper

    values, needed, nodes = {own.name: _tensor(own) for own in graph.initializer} | inputs, {output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
            nodes.append(node)
    for node in reversed(nodes):
        if node.domain not in ("", "ai.onnx") or node.op_type not in _OPERATORS or needed & set(node.output[1:]):
            raise Unreadable(f"the operation {node.op_type}")
        attributes = {own.name: helper.get_attribute_value(own) for own in node.attribute}
        arguments = [values[name] if name else None for name in node.input]
        try:
            values[node.output[0]] = _OPERATORS[node.op_type](*arguments, **attributes)
        except (TypeError, KeyError, NotImplementedError) as error:
            raise Unreadable(f"the operation {node.op_type} in an unusual form") from error
    return values[output]


def _tensor(stored: Any) -> Tensor:
    from onnx import numpy_helper

    return torch.from_numpy(numpy_helper.to_array(stored).copy())


def _list(numbers: Any) -> list[int]:
    """Later opsets give as an input what earlier ones gave as an attribute."""
    return numbers.tolist() if isinstance(numbers, Tensor) else list(numbers or ())


def _require(usual: bool) -> None:
    if not usual:
        raise NotImplementedError


def _require_plain(auto_pad: bytes = b"NOTSET", pads: Any = (), dilations: Any = ()) -> None:
    _require(auto_pad in (b"NOTSET", b"VALID") and not any(pads) and set(dilations) <= {1})


def _constant(value: Any = None, value_int: Any = None, value_ints: Any = None, value_float: Any = None) -> Tensor:
    if value is not None:
        return _tensor(value)
    return torch.tensor(next(own for own in (value_int, value_ints, value_float) if own is not None))


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    *,
    kernel_shape: Any = (),
    strides: Any = 1,
    group: int = 1,
    **rest: Any,
) -> Tensor:
    _require_plain(**rest)
    return {3: F.conv1d, 4: F.conv2d}[x.ndim](x, weight, bias, strides, groups=group)


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    _require(alpha == 1 and (beta == 1 or c is None))
    product = (a.T if transA else a) @ (b.T if transB else b)
    return product if c is None else product + c


def _batch_norm(
    x: Tensor, *tensors: Tensor, epsilon: float = 1e-5, momentum: float = 0, training_mode: int = 0
) -> Tensor:
    _require(not training_mode)
    weight, bias, mean, variance = tensors
    return F.batch_norm(x, mean, variance, weight, bias, eps=epsilon)


def _pool(functions: dict[int, Any], x: Tensor, *, kernel_shape: Any, strides: Any = 1, **rest: Any) -> Tensor:
    _require(not rest.pop("ceil_mode", 0))
    # One counts padding, which is refused, and the other orders the positions of the maxima, which are not used.
    _require_plain(**{name: own for name, own in rest.items() if name not in ("count_include_pad", "storage_order")})
    return functions[x.ndim](x, kernel_shape, strides)


def _reduce(function: Any, x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    _require(bool(_list(axes)))
    return function(x, _list(axes), bool(keepdims))


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[place] for place, size in enumerate(_list(shape))])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in _list(axes)):
        x = x.unsqueeze(axis)
    return x


def _gather(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (index if index.ndim else int(index),)]


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    _require(set(_list(steps)) <= {1})
    for axis, start, end in zip(_list(axes) or range(x.ndim), _list(starts), _list(ends)):
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end),)]
    return x


def _softmax(function: Any, x: Tensor, *, axis: int = -1) -> Tensor:
    _require(x.ndim == 2)  # With more axes, opsets differ in what it means.
    return function(x, axis)


def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = False, *, seed: int = 0) -> Tensor:
    _require(not training_mode)
    return x


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Constant": _constant,
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Cast": lambda x, *, to, saturate=1: x.to(_TYPES[to]),
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": torch.matmul,
    "BatchNormalization": _batch_norm,
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Neg": torch.neg,
    "Sqrt": torch.sqrt,
    "Einsum": lambda *operands, equation: torch.einsum(equation.decode(), *operands),
    "Relu": torch.relu,
    "Clip": lambda x, min=None, max=None: x.clamp(*(own if own is None else float(own) for own in (min, max))),
    "Max": torch.maximum,
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "MaxPool": partial(_pool, {3: F.max_pool1d, 4: F.max_pool2d}),
    "AveragePool": partial(_pool, {3: F.avg_pool1d, 4: F.avg_pool2d}),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "Softmax": partial(_softmax, torch.softmax),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "Log": torch.log,
    "Reshape": _reshape,
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_list(axes)),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end]),
    "Gather": _gather,
    "Slice": _slice,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
}
