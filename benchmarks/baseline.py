"""The networks in the style of their authors: eager float32, channels first, convolutions and batch norms unfused.

The tests use it too, as an account of each layer that shares no code with the fast ones.
"""

import copy
from unittest.mock import patch

import torch
from torch import nn

from warpcert import ops


def gather(values, index):
    clouds = torch.arange(len(values), device=values.device)
    return values[clouds[:, None], index.flatten(1)].unflatten(1, index.shape[1:])


def squared_distances(centres, points):
    return points.square().sum(-1)[:, None] - 2 * centres @ points.mT + centres.square().sum(-1)[..., None]


def farthest_points(points, count):
    chosen = torch.zeros(len(points), count, dtype=torch.int64, device=points.device)
    nearest = torch.full(points.shape[:2], torch.inf, device=points.device)
    for step in range(1, count):
        nearest = torch.minimum(nearest, (points - gather(points, chosen[:, step - 1 : step])).square().sum(-1))
        chosen[:, step] = nearest.argmax(1)
    return chosen


def nearest_neighbours(points, count):
    return squared_distances(points, points).topk(count, largest=False).indices


def ball_query(points, centres, radius, count):
    size = points.shape[1]
    index = torch.arange(size, device=points.device).where(squared_distances(centres, points) <= radius**2, size)
    index = index.sort().values[..., :count]
    return index.where(index < size, index[..., :1])


def neighbour_max(values, index):
    return gather(values, index).max(2).values


def convolve(values, weight, bias):
    if values.ndim == 2:
        return nn.functional.linear(values, weight, bias)
    if values.ndim == 3:
        return nn.functional.conv1d(values, weight[:, :, None], bias)
    return nn.functional.conv2d(values, weight[:, :, None, None], bias)


class Convolutions(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.layers = nn.ModuleList(copy.deepcopy(mlp.layers))

    def forward(self, rows, pooling=None, residual=None):
        values = rows.movedim(-1, 1).contiguous()
        for layer in self.layers:
            values = convolve(values, layer.linear.weight, layer.linear.bias)
            if not layer.norm_last:
                values = self.normalised(layer, values)
            if residual is not None:
                values, residual = values + residual.movedim(-1, 1), None
            if layer.slope != 1:
                values = nn.functional.leaky_relu(values, layer.slope) if layer.slope else values.relu()
            if layer.norm_last:
                values = self.normalised(layer, values)
        if pooling == "max":
            values = values.max(-1).values
        elif pooling == "mean":
            values = values.mean(-1)
        elif pooling == "both":
            values = torch.cat([values.max(-1).values, values.mean(-1)], 1)
        elif pooling is not None:
            raise ValueError(f"unknown pooling {pooling!r}")
        return values.movedim(1, -1)

    def normalised(self, layer, values):
        norm = layer.norm
        if norm is None:
            return values
        return nn.functional.batch_norm(
            values, norm.running_mean, norm.running_var, norm.weight, norm.bias, self.training
        )


class EdgeConvolutions(nn.Module):
    def __init__(self, edges):
        super().__init__()
        self.mlp, self.pooling = Convolutions(edges.mlp), edges.pooling

    def forward(self, x, centres, index, features=None, residual=None):
        offsets = gather(x, index) - centres[:, :, None]
        parts = [offsets] if features is None else [gather(features, index), offsets]
        if sum(part.shape[-1] for part in parts) < self.mlp.layers[0].linear.in_features:
            parts.append(centres[:, :, None].expand_as(offsets))
        residual = None if residual is None else gather(residual, index) - residual[:, :, None]
        return self.mlp(torch.cat(parts, -1), self.pooling, residual)


class Baseline(nn.Module):
    def __init__(self, network):
        super().__init__()
        kinds = {ops.MLP: Convolutions, ops.EdgeMLP: EdgeConvolutions}
        replaced = {id(module): kinds[type(module)](module) for module in network.modules() if type(module) in kinds}
        self.network = copy.deepcopy(network, replaced)
        self.train(network.training)

    def forward(self, clouds):
        plain = [farthest_points, nearest_neighbours, ball_query, neighbour_max]
        with patch.multiple(ops, **{function.__name__: function for function in plain}):
            return self.network(clouds)
