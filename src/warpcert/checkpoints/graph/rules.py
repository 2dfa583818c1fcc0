"""What each of PyTorch's elementary operations does to a PointNet in the making. Any other ends the reading."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpcert.checkpoints.graph.axes import Factor, Factors, by_axis, joined
from warpcert.checkpoints.graph.chain import Chain, Unreadable, affine
from warpcert.models.folded import Folded, Output
from warpcert.ops.pooling import Pooling


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the clouds: how it was computed, and how it is laid out."""

    chain: Chain
    factors: Factors
    shape: Sequence[int]

    def axes(self) -> list[Factors]:
        return by_axis(self.factors, self.shape)

    def require_channels(self, *places: int) -> None:
        axes = self.axes()
        if joined(axes[place] for place in places) != joined([[Factor("channels", self.chain.width)]]):
            raise Unreadable("over an axis other than the channels")

    def with_chain(self, chain: Chain) -> "Value":
        return replace(self, chain=chain)


#: A rule takes the real result, then the operation's arguments with a `Value` in place of the tensor that is followed.
Rule = Callable[..., Value]


def _followed(x: Any) -> Value:
    if not isinstance(x, Value):
        raise Unreadable("with the clouds in the place of its weights")
    return x


def _same_order(result: Tensor, x: Value, *_: Any, **__: Any) -> Value:
    if result.numel() != math.prod(_followed(x).shape):
        raise Unreadable("that drops or repeats values")
    return x


def _permute(result: Tensor, x: Value, dims: Iterable[int]) -> Value:
    axes = x.axes()
    return replace(x, factors=joined(axes[place] for place in dims))


def _transpose(result: Tensor, x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    order = list(range(len(x.shape)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(result, x, order)


def _layer(x: Value, layer: Folded, place: int, *also: int) -> Value:
    """A product over these axes, which leaves its outputs on the first."""
    x.require_channels(place, *also)
    axes = x.axes()
    for other in also:
        axes[other] = ()
    axes[place] = (Factor("channels", len(layer.bias)),)
    return replace(x, chain=x.chain.linear(layer), factors=joined(axes))


def _product(result: Tensor, left: Any, right: Any) -> Value:
    if isinstance(left, Value):
        return _layer(left, affine(_one_matrix(right).T), -1)
    return _layer(right, affine(_one_matrix(left)), -2)


def _one_matrix(weight: Tensor) -> Tensor:
    if weight.ndim > 2 and not (weight == weight[:1]).all():
        raise Unreadable("with other weights for each cloud or point")
    return weight[0] if weight.ndim > 2 else weight


def _biased_product(result: Tensor, bias: Any, left: Any, right: Any, *, beta: float = 1, alpha: float = 1) -> Value:
    if isinstance(bias, Value) or (alpha, beta) != (1, 1):
        raise Unreadable("that is not a plain linear layer")
    return _sum(result, replace(_product(result, left, right), shape=result.shape), bias)


def _convolution(result: Tensor, x: Value, weight: Tensor, bias: Tensor | None, *options: Any) -> Value:
    """Its kernel is 1 on the points. It may span the coordinates, as the (1, 3) of the first PointNet does."""
    stride, padding, dilation, transposed, _, groups = options
    spanned = [place for place in range(2, weight.ndim) if weight.shape[place] > 1]
    whole = all(weight.shape[place] == _followed(x).shape[place] for place in spanned)
    if not whole or transposed or groups > 1 or any(padding) or max(stride) > 1:
        raise Unreadable("that does not treat each point alike and alone")
    return _layer(_followed(x), affine(weight.flatten(1), bias), 1, *spanned)


def _batch_norm(result: Tensor, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Value:
    """The options end in the momentum and ε. Where there are three, the first says whether it is training."""
    if not isinstance(variance, Tensor) or (len(options) == 3 and options[0]):
        raise Unreadable("on the statistics of its input, not on running ones")
    _followed(x).require_channels(1)
    scale = (variance.cpu().double() + options[-1]).rsqrt()
    centred = affine(torch.ones_like(scale), -mean)
    scaled = affine(scale if weight is None else scale * weight.cpu(), bias)
    return x.with_chain(x.chain.scaled(scaled.after(centred)))


def _for_each_channel(result: Tensor, x: Value, constant: Any) -> Tensor:
    if result.numel() != math.prod(x.shape):
        raise Unreadable("that repeats values")
    if not isinstance(constant, Tensor):
        constant = torch.tensor(constant, dtype=result.dtype)
    constant = constant.to(result.dtype).cpu().double()
    if (constant == constant.flatten()[0]).all():
        return constant.flatten()[0].expand(x.chain.width)
    axes, channels = by_axis(x.factors, result.shape), (Factor("channels", x.chain.width),)
    if channels in axes:
        constant = constant.reshape(*[1] * (result.ndim - constant.ndim), *constant.shape)
        rows = constant.movedim(axes.index(channels), -1).flatten(0, -2) if result.ndim > 1 else constant[None]
        if (rows == rows[0]).all():
            return rows[0]
    raise Unreadable("with a constant that differs between points or clouds")


def _sum(result: Tensor, left: Any, right: Any, alpha: float = 1, *, signs: tuple[int, int] = (1, 1)) -> Value:
    if alpha != 1:
        raise Unreadable("with a multiplier")
    x, constant, (own, other) = (left, right, signs) if isinstance(left, Value) else (right, left, signs[::-1])
    shift = other * _for_each_channel(result, x, constant)
    return x.with_chain(x.chain.scaled(affine(torch.full_like(shift, own), shift)))


def _multiple(result: Tensor, left: Any, right: Any = -1) -> Value:
    x, constant = (left, right) if isinstance(left, Value) else (right, left)
    return x.with_chain(x.chain.scaled(affine(_for_each_channel(result, x, constant))))


def _quotient(result: Tensor, x: Value, divisor: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode or not isinstance(x, Value):
        raise Unreadable("that is not linear")
    return x.with_chain(x.chain.scaled(affine(1 / _for_each_channel(result, x, divisor))))


def _leaky_relu(result: Tensor, x: Value, slope: float = 0.01) -> Value:
    return x.with_chain(x.chain.activated(torch.tensor(slope, dtype=result.dtype).item()))


def _clamp(result: Tensor, x: Value, low: Any = None, high: Any = None) -> Value:
    if isinstance(low, Tensor) or low != 0 or high is not None:
        raise Unreadable("that is not a ReLU")
    return _leaky_relu(result, _followed(x), 0.0)


def _maximum(result: Tensor, left: Any, right: Any) -> Value:
    x, constant = (left, right) if isinstance(left, Value) else (right, left)
    return _clamp(result, x, _for_each_channel(result, x, constant).abs().max().item())


def _pool(x: Value, kind: str, windows: dict[int, int]) -> Value:
    """Over runs of this length, side by side, along each of these axes."""
    axes, count = x.axes(), math.prod(windows.values())
    for place, window in windows.items():
        if window == 1:
            continue
        if x.shape[place] % window:
            raise Unreadable("whose windows do not cover the points once each")
        kept, taken = by_axis(axes[place], [x.shape[place] // window, window])
        if wrong := [role for role, _ in taken if role != "points"]:
            raise Unreadable(f"over the {wrong[0]}, not the points")
        axes[place] = kept
    if count == 1:
        return x
    factors = joined(axes)
    pooling: Pooling = "max" if kind == "max" else "mean"
    chain = x.chain.pool(pooling, complete=all(role != "points" for role, _ in factors))
    if kind == "sum":
        chain = chain.scaled(affine(torch.full([chain.width], count)))
    return replace(x, chain=chain, factors=factors)


def _reduction(
    kind: str, result: Tensor, x: Value, dim: Any = (), keepdim: bool = False, *, dtype: Any = None
) -> Value:
    places = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return _pool(x, kind, {place: x.shape[place] for place in places})


def _windows(
    kind: str, result: Tensor, x: Value, kernel: list[int], stride: Any = (), padding: Any = (), *rest: Any
) -> Value:
    """`rest` is the dilation and the rounding of a max-pool, or the rounding, a flag and the divisor of a mean."""
    windows = dict(zip((-2, -1), [kernel[0], kernel[-1]]))
    steps = dict(zip((-2, -1), [stride[0], stride[-1]])) if stride else windows
    tiled = all(
        result.shape[place] * window == x.shape[place] and (steps[place] == window or result.shape[place] == 1)
        for place, window in windows.items()
    )
    unusual = any(max(dilation) > 1 for dilation in rest[:1]) if kind == "max" else any(rest[2:])
    if not tiled or any(padding) or unusual:
        raise Unreadable("whose windows do not cover the points once each")
    return _pool(x, kind, windows)


def _adaptive(kind: str, result: Tensor, x: Value, size: list[int]) -> Value:
    return _windows(kind, result, x, [x.shape[place] // size[place] for place in (-2, -1)])


def _scatter(
    result: Tensor, start: Any, dim: int, index: Tensor, x: Value, reduce: str = "sum", *, include_self: bool = True
) -> Value:
    """The global pools of PyTorch Geometric, over clouds that are laid end to end."""
    kind = {"amax": "max", "mean": "mean", "sum": "sum"}.get(reduce)
    if kind is None or not isinstance(start, Tensor) or (include_self and (kind != "sum" or start.any())):
        raise Unreadable("that is not a max or mean of the points")
    rows, window = _followed(x).shape[dim], x.shape[dim] // result.shape[dim]
    in_runs = window and (index.movedim(dim, -1).cpu() == torch.arange(index.shape[dim]) // window).all()
    if index.shape != x.shape or not in_runs or result.numel() * window != index.numel() or rows % window:
        raise Unreadable("that does not pool each cloud's points once each")
    return _pool(x, kind, {dim: window})


def _softmax(output: Output, result: Tensor, x: Value, dim: int, *_: Any) -> Value:
    if not x.chain.pooled:
        raise Unreadable("before the pool")
    x.require_channels(dim)
    return x.with_chain(replace(x.chain, output=output))


def _rescaled(before: Output, after: Output, result: Tensor, x: Value) -> Value:
    if x.chain.output != before:
        raise Unreadable("that does not follow a softmax")
    return x.with_chain(replace(x.chain, output=after))


_RESHAPES = "view _unsafe_view _reshape_alias squeeze unsqueeze expand slice select alias detach clone _to_copy"
#: These may follow a final softmax.
AFTER_SOFTMAX: dict[str, Rule] = {
    **dict.fromkeys(_RESHAPES.split(), _same_order),
    "permute": _permute,
    "transpose": _transpose,
    "t": _transpose,
    "log": partial(_rescaled, "probabilities", "log-probabilities"),
    "exp": partial(_rescaled, "log-probabilities", "probabilities"),
}
#: By the operation's name, without the underscore that ends the name of one that works in place.
RULES: dict[str, Rule] = {
    **AFTER_SOFTMAX,
    "mm": _product,
    "bmm": _product,
    "addmm": _biased_product,
    "convolution": _convolution,
    "_convolution": lambda result, *arguments: _convolution(result, *arguments[:9]),
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "add": _sum,
    "sub": partial(_sum, signs=(1, -1)),
    "rsub": partial(_sum, signs=(-1, 1)),
    "mul": _multiple,
    "neg": _multiple,
    "div": _quotient,
    "relu": partial(_leaky_relu, slope=0.0),
    "leaky_relu": _leaky_relu,
    "maximum": _maximum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "amax": partial(_reduction, "max"),
    "max": partial(_reduction, "max"),
    "mean": partial(_reduction, "mean"),
    "sum": partial(_reduction, "sum"),
    "max_pool2d_with_indices": partial(_windows, "max"),
    "avg_pool2d": partial(_windows, "mean"),
    "adaptive_max_pool2d": partial(_adaptive, "max"),
    "_adaptive_avg_pool2d": partial(_adaptive, "mean"),
    "scatter_reduce": _scatter,
    "scatter_add": _scatter,
    "_softmax": partial(_softmax, "probabilities"),
    "_log_softmax": partial(_softmax, "log-probabilities"),
}
