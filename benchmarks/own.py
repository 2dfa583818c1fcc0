"""Networks that users bring: a PointNet in their own code, two that are no PointNet, and a proof under jitter."""

import torch
from torch import nn

import warpcert as wc
from benchmarks.baseline import gather, nearest_neighbours
from benchmarks.common import timed
from benchmarks.networks import baseline_rate, certificate_rate
from warpcert.inference import Classifier
from warpcert.verification import Question, Verifier


def _mlp(*widths):
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in zip(widths, widths[1:])]
    return nn.Sequential(*(module for layer in layers for module in layer))[:-1]


def _convolution(inputs, outputs):
    return nn.Sequential(nn.Conv1d(inputs, outputs, 1), nn.BatchNorm1d(outputs))


class SmallTransformer(nn.Module):
    """Two blocks of vector attention over each point's 8 neighbours."""

    def __init__(self, width=64):
        super().__init__()
        self.embed, self.head = _mlp(3, width, width), _mlp(width, 128, 40)
        parts = {"qkv": (width, 3 * width), "position": (3, width, width), "weigh": (width,) * 3, "out": (width,) * 2}
        self.blocks = nn.ModuleList(
            nn.ModuleDict({name: _mlp(*widths) for name, widths in parts.items()} | {"norm": nn.LayerNorm(width)})
            for _ in range(2)
        )

    def forward(self, clouds):
        x, near = self.embed(clouds), nearest_neighbours(clouds, 8)
        offsets = clouds[:, :, None] - gather(clouds, near)
        for block in self.blocks:
            (query, key, value), position = block.qkv(block.norm(x)).chunk(3, -1), block.position(offsets)
            weights = block.weigh(query[:, :, None] - gather(key, near) + position).softmax(2)
            x = x + block.out((weights * (gather(value, near) + position)).sum(2))
        return self.head(x.mean(1))


class SmallPointMLP(nn.Module):
    """Two stages that halve the points, normalise each group of 8, and pool it after a residual block."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = _convolution(3, 32), _mlp(128, 128, 40)
        self.stages = nn.ModuleList(nn.ModuleList(_convolution(width, width) for _ in range(3)) for width in (64, 128))

    def forward(self, clouds):
        x = self.embed(clouds.mT).relu().mT
        for transfer, first, second in self.stages:
            near, clouds, centres = nearest_neighbours(clouds, 8)[:, ::2], clouds[:, ::2], x[:, ::2, None]
            groups = gather(x, near) - centres
            groups = groups / (groups.std((1, 2, 3), keepdim=True) + 1e-5)
            groups = transfer(torch.cat([groups, centres.expand_as(groups)], -1).flatten(0, 1).mT).relu()
            x = (groups + second(first(groups).relu())).relu().amax(2).unflatten(0, near.shape[:2])
        return self.head(x.amax(1))


def _rewritten(network):
    """A PointNet's weights in PyTorch's own layers, channels first."""
    layers = []
    for layer in network.shared.layers:
        convolution = nn.Conv1d(layer.linear.in_features, layer.linear.out_features, 1)
        convolution.load_state_dict({"weight": layer.linear.weight[..., None], "bias": layer.linear.bias})
        layers += [convolution, layer.norm, nn.ReLU()]
    layers += [nn.AdaptiveMaxPool1d(1), nn.Flatten()]
    for layer in network.head.layers:
        linear = nn.Linear(layer.linear.in_features, layer.linear.out_features)
        linear.load_state_dict(layer.linear.state_dict())
        layers += [linear, layer.norm, nn.ReLU()] if layer.norm else [linear]
    return nn.Sequential(*layers).eval()


def own_pointnet(inputs):
    """The published weights as a checkpoint, and in a module of the user's."""
    question = Question.of("rotation-x", "5deg")
    yield "points", "checkpoint/s", "own module/s", "ratio", "same verdicts"
    for points, objects in ((64, 40), (1024, 4)):
        data, network = inputs.data(points, objects), inputs.published(points)
        models = network, _rewritten(network)
        classifiers = [Classifier(model, inputs.device) for model in models]
        rates = [certificate_rate(classifier, data) for classifier in classifiers * 2]
        stored, own = max(rates[::2]), max(rates[1::2])
        verdicts = (Verifier(model, question, inputs.device).run(data.points) for model in models)
        same = sum((a.status, a.prediction) == (b.status, b.prediction) for a, b in zip(*verdicts))
        yield points, f"{stored:,.0f}", f"{own:,.0f}", f"{own / stored:.2f}", f"{same} of {objects}"


def own_others(inputs):
    data = inputs.data(256, 1)
    yield "network, at 256 points", "plain loop/s", "warpcert/s", "ratio"
    for kind in (SmallTransformer, SmallPointMLP):
        torch.manual_seed(0)
        network = kind().eval()
        slow = baseline_rate(network, data[0][0], inputs.device)
        fast = certificate_rate(Classifier(network, inputs.device), data)
        yield kind.__name__, f"{slow:,.0f}", f"{fast:,.0f}", f"{fast / slow:.1f}×"


def jitter(inputs):
    data = inputs.data(64, 100)
    yield "64 points, jitter 0.01", "correct", "and proved", "refuted", "unknown", "seconds"
    for name, deformation, bound in (("ibp", None, None), ("ibp", "rotation-z", "3deg"), ("natural", None, None)):
        network = wc.load_model(inputs.checkpoints / f"64p_{name}.pth", points=64)
        verifier = Verifier(network, Question.of(deformation, bound, jitter=0.01), inputs.device)
        seconds, verdicts = timed(lambda: list(verifier.run(data.points)))  # noqa: B023
        right = [verdict.status for verdict, label in zip(verdicts, data.labels) if verdict.prediction == label]
        title = f"`64p_{name}.pth`" + (f", after {deformation} ±{bound}" if deformation else "")
        yield title, len(right), *map(right.count, ("proved", "refuted", "unknown")), f"{seconds:.1f}"
