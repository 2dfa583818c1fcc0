"""Other projects' checkpoints: how to recognise each, and where its tensors go in our networks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpcert.checkpoints.files import under_prefix
from warpcert.errors import WarpcertError
from warpcert.models.curvenet import PUBLISHED, CurveNet
from warpcert.models.dgcnn import DGCNN
from warpcert.models.network import Network
from warpcert.models.pointnet import PointNet, TNetPointNet
from warpcert.models.pointnet2 import Level, PointNet2

#: The upstream names of a layer's linear part and of its batch norm, if it has one.
Names = tuple[str, str | None]
_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


class Translation:
    """Moves tensors from upstream's names to ours. Whatever is left over, or missing, is an error."""

    def __init__(self, upstream: dict[str, Tensor]) -> None:
        self.left = {key: tensor for key, tensor in upstream.items() if not key.endswith("num_batches_tracked")}
        self.ours: dict[str, Tensor] = {}
        self.channels = 3

    def take(self, key: str) -> Tensor:
        if key not in self.left:
            raise WarpcertError(f"the tensor {key} is missing")
        return self.left.pop(key)

    def mlp(self, name: str, layers: Sequence[Names]) -> list[int]:
        """Returns the layers' widths."""
        for position, (linear, norm) in enumerate(layers):
            self.linear(f"{name}.{position}.linear", linear)
            for part in _NORM_TENSORS if norm else ():
                self.ours[f"{name}.{position}.norm.{part}"] = self.take(f"{norm}.{part}")
        return [len(self.ours[f"{name}.{position}.linear.weight"]) for position in range(len(layers))]

    def linear(self, name: str, upstream: str) -> None:
        self.ours[f"{name}.weight"] = self.take(f"{upstream}.weight").flatten(1)
        if f"{upstream}.bias" in self.left:
            self.ours[f"{name}.bias"] = self.take(f"{upstream}.bias")

    def rotate_inputs(self, name: str, count: int) -> None:
        """Move an MLP's first `count` inputs to the end."""
        self.ours[f"{name}.0.linear.weight"] = self.ours[f"{name}.0.linear.weight"].roll(-count, 1)

    def note_channels(self, key: str, copies: int = 1) -> None:
        """From the first layer, which takes so many copies of a point."""
        if key in self.left:
            self.channels = self.left[key].shape[1] // copies

    def numbered(self, linear: str, norm: str) -> list[Names]:
        """Layers 0, 1, ... of a pattern, for as long as they exist."""
        count = next(count for count in range(len(self.left) + 1) if f"{linear.format(count)}.weight" not in self.left)
        return [(linear.format(position), norm.format(position)) for position in range(max(count, 1))]

    def geometric(self, prefix: str) -> list[Names]:
        return self.numbered(prefix + ".{}.0", prefix + ".{}.2")


Built = tuple[type[Network], dict[str, Any]]


def _sequential(*prefixes: str) -> list[Names]:
    return [(f"{prefix}.0", f"{prefix}.1") for prefix in prefixes]


def _pointnet(move: Translation) -> Built:
    move.note_channels("mlp1.0.weight")
    places = ((1, 0), (1, 3), (2, 0), (2, 3), (2, 6))
    shared = move.mlp("shared", [(f"mlp{part}.{place}", f"mlp{part}.{place + 1}") for part, place in places])
    *head, classes = move.mlp("head", [("mlp3.0", "mlp3.1"), ("mlp3.3", "mlp3.5"), ("mlp3.7", None)])
    return PointNet, {"classes": classes, "shared": shared, "head": head, "pooling": "max"}


def _fully_connected(prefix: str = "", first_norm: int = 1) -> list[Names]:
    return [(f"{prefix}fc{n + 1}", f"{prefix}bn{n + first_norm}" if n < 2 else None) for n in range(3)]


def _tnet_pointnet(move: Translation) -> Built:
    def convolutions(prefix: str) -> list[Names]:
        return [(f"{prefix}.conv{n}", f"{prefix}.bn{n}") for n in (1, 2, 3)]

    move.note_channels("feat.conv1.weight")
    for ours, upstream in (("input_transform", "feat.stn"), ("feature_transform", "feat.fstn")):
        move.mlp(f"{ours}.shared", convolutions(upstream))
        move.mlp(f"{ours}.head", _fully_connected(f"{upstream}.", first_norm=4))
    shared = move.mlp("lift", convolutions("feat")[:1]) + move.mlp("shared", convolutions("feat")[1:])
    *head, classes = move.mlp("head", _fully_connected())
    return TNetPointNet, {"classes": classes, "shared": shared, "head": head}


def _geometric_pointnet2(move: Translation) -> Built:
    move.note_channels("sa1_module.conv.local_nn.0.0.weight")
    levels: list[Level] = []
    for level, (share, radius) in enumerate([(0.5, 0.2), (0.25, 0.4)]):
        widths = move.mlp(f"levels.{level}.scales.0.mlp", move.geometric(f"sa{level + 1}_module.conv.local_nn"))
        levels.append((share, [(radius, 64, widths)]))
    shared = move.mlp("shared", move.geometric("sa3_module.nn"))
    *head, classes = move.mlp("head", [("lin1", None), ("lin2", None), ("lin3", None)])
    settings = {"classes": classes, "levels": levels, "shared": shared, "head": head}
    return PointNet2, {**settings, "norm": "after", "head_norm": "none"}


def _single_scale(move: Translation, name: str, upstream: str) -> list[int]:
    widths = move.mlp(name, move.numbered(upstream + ".mlp_convs.{}", upstream + ".mlp_bns.{}"))
    move.rotate_inputs(name, 3)  # These layers take the coordinates before the features.
    return widths


def _finish_pointnet2(move: Translation, levels: list[Level]) -> Built:
    shared = _single_scale(move, "shared", "sa3")
    *head, classes = move.mlp("head", _fully_connected())
    return PointNet2, {"classes": classes, "levels": levels, "shared": shared, "head": head}


def _ssg(move: Translation) -> Built:
    move.note_channels("sa1.mlp_convs.0.weight")
    levels: list[Level] = [
        (centres, [(radius, neighbours, _single_scale(move, f"levels.{level}.scales.0.mlp", f"sa{level + 1}"))])
        for level, (centres, radius, neighbours) in enumerate([(512, 0.2, 32), (128, 0.4, 64)])
    ]
    return _finish_pointnet2(move, levels)


def _msg(move: Translation) -> Built:
    move.note_channels("sa1.conv_blocks.0.0.weight")
    levels: list[Level] = []
    for level, (centres, smallest, counts) in enumerate([(512, 0.1, (16, 32, 128)), (128, 0.2, (32, 64, 128))]):
        balls = []
        for scale, neighbours in enumerate(counts):
            names = move.numbered(f"sa{level + 1}.conv_blocks.{scale}.{{}}", f"sa{level + 1}.bn_blocks.{scale}.{{}}")
            balls.append((smallest * 2**scale, neighbours, move.mlp(f"levels.{level}.scales.{scale}.mlp", names)))
        levels.append((centres, balls))
    return _finish_pointnet2(move, levels)


def _geometric_dgcnn(move: Translation) -> Built:
    move.note_channels("conv1.nn.0.0.weight", copies=2)
    blocks = [move.mlp(f"blocks.{block}.mlp", move.geometric(f"conv{block + 1}.nn")) for block in range(2)]
    for block, width in enumerate([move.channels, blocks[0][-1]]):
        move.rotate_inputs(f"blocks.{block}.mlp", width)  # The centre comes before the offset.
    [embedding] = move.mlp("shared", [("lin1.0.0", "lin1.0.2")])
    *head, classes = move.mlp("head", [("mlp.0.0.0", "mlp.0.0.2"), ("mlp.2.0.0", "mlp.2.0.2"), ("mlp.4", None)])
    return DGCNN, {
        "classes": classes,
        "blocks": blocks,
        "embedding": embedding,
        "head": head,
        "k": 20,
        "variant": "geometric",
    }


def _dgcnn(move: Translation) -> Built:
    move.note_channels("conv1.0.weight", copies=2)
    for number in range(1, 6):  # Upstream registers each of these batch norms under two names.
        for part in _NORM_TENSORS:
            move.take(f"bn{number}.{part}")
    blocks = [move.mlp(f"blocks.{block}.mlp", _sequential(f"conv{block + 1}")) for block in range(4)]
    [embedding] = move.mlp("shared", _sequential("conv5"))
    *head, classes = move.mlp("head", [("linear1", "bn6"), ("linear2", "bn7"), ("linear3", None)])
    return DGCNN, {"classes": classes, "blocks": blocks, "embedding": embedding, "head": head, "k": 20}


def _curvenet(move: Translation) -> Built:
    move.mlp("lift.mlp", _sequential("lpfa.mlp.0"))
    move.rotate_inputs("lift.mlp", 3)
    long_curves = "cic21.curvegrouping.att.weight" not in move.left  # Upstream's setting "long".
    curves = [(10, 30), None, None, None] if long_curves else [stage[3] for stage in PUBLISHED]
    for position in range(8):
        ours, upstream = f"blocks.{position}", f"cic{position // 2 + 1}{position % 2 + 1}"
        move.mlp(f"{ours}.narrow", _sequential(f"{upstream}.conv1"))
        move.mlp(f"{ours}.local.mlp", _sequential(f"{upstream}.lpfa.xyz2feature", f"{upstream}.lpfa.mlp.0"))
        move.rotate_inputs(f"{ours}.local.mlp", 3)
        move.mlp(f"{ours}.widen", _sequential(f"{upstream}.conv2"))
        if position % 2 == 0:
            move.mlp(f"{ours}.shortcut", _sequential(f"{upstream}.shortcut"))
        if curves[position // 2]:
            move.linear(f"{ours}.walk.attention", f"{upstream}.curvegrouping.att")
            for part in ("agent", "momentum"):
                move.mlp(f"{ours}.walk.{part}", _sequential(f"{upstream}.curvegrouping.walk.{part}_mlp"))
            move.mlp(f"{ours}.curve_attention.merge", _sequential(f"{upstream}.curveaggregation.convd"))
            parts = {"weighting": "line_conv_att", "query": "convc", "keys.0": "conva", "keys.1": "convb"}
            for part, name in {**parts, "values.0": "convn", "values.1": "convl"}.items():
                move.linear(f"{ours}.curve_attention.{part}", f"{upstream}.curveaggregation.{name}")
    move.mlp("shared", _sequential("conv0"))
    classes = move.mlp("head", [("conv1", "bn1"), ("conv2", None)])[-1]
    return CurveNet, {
        "classes": classes,
        "stages": [(*stage[:3], own) for stage, own in zip(PUBLISHED, curves)],
        "k": 20,
    }


class Layout(NamedTuple):
    name: str
    #: A key that only this layout has.
    marker: str
    translate: Callable[[Translation], Built]
    #: How upstream feeds it ModelNet.
    up: str
    normalization: str | None = None
    #: How upstream normalises ScanObjectNN, if it reads that too.
    for_scans: str | None = None


LAYOUTS = [
    Layout("PointNet (3DCertify, 3DeformRS)", "mlp1.0.weight", _pointnet, "z", None, "cube"),
    Layout("PointNet with T-Nets (yanx27)", "feat.stn.conv1.weight", _tnet_pointnet, "y", "sphere"),
    Layout("PointNet++ (3DeformRS)", "sa1_module.conv.local_nn.0.0.weight", _geometric_pointnet2, "z", "cube", "cube"),
    Layout("PointNet++ SSG (yanx27)", "sa1.mlp_convs.0.weight", _ssg, "y", "sphere"),
    Layout("PointNet++ MSG (yanx27)", "sa1.conv_blocks.0.0.weight", _msg, "y", "sphere"),
    Layout("DGCNN (3DeformRS)", "conv1.nn.0.0.weight", _geometric_dgcnn, "z", "cube", "cube"),
    Layout("DGCNN (WangYueFt)", "conv5.0.weight", _dgcnn, "y"),
    Layout("CurveNet (tiangexiang, 3DeformRS)", "lpfa.mlp.0.0.weight", _curvenet, "y", None, "cube"),
]


def translate(state: dict[str, Tensor]) -> tuple[Layout, Built, dict[str, Tensor]]:
    state = under_prefix(state, [[layout.marker] for layout in LAYOUTS])
    layout = next((layout for layout in LAYOUTS if layout.marker in state), None)
    if layout is None:
        raise WarpcertError(
            f"its tensors ({', '.join(list(state)[:3])}, ...) match no known network. "
            "For a network of your own, use --model package.module:factory --weights FILE"
        )
    move = Translation(state)
    with torch.no_grad():
        kind, settings = layout.translate(move)
    if move.left:
        raise WarpcertError(f"it looks like {layout.name}, which has no tensor {next(iter(move.left))}")
    return layout, (kind, settings | {"channels": move.channels}), move.ours
