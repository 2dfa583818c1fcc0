"""A user's network is taken for a PointNet exactly when it computes one, however it is written."""

import copy
import random
import subprocess
import sys
from contextlib import suppress
from functools import partial, reduce

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import warpcert as wc
from tests.helpers import randomised
from warpcert.checkpoints.graph import Unreadable
from warpcert.checkpoints.graph.watching import watch
from warpcert.inference import Classifier
from warpcert.inference.backends import Fused
from warpcert.models import Card
from warpcert.models.pointnet import PointNet
from warpcert.verification.boxes import Boxes
from warpcert.verification.margins import Margins, Objects

POINTS = 24
CLOUDS = torch.randn(6, POINTS, 3, generator=torch.Generator().manual_seed(1)) / 2
TWIST = wc.smoothing_for("twisting", 1.0)


class Written(nn.Module):
    """One set of weights, and any function of them."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.c, self.d = nn.Linear(3, 24), nn.Linear(24, 24), nn.Linear(24, 12), nn.Linear(12, 4)
        self.an, self.bn, self.cn = nn.BatchNorm1d(24), nn.BatchNorm1d(24), nn.BatchNorm1d(12)
        randomised(self)

    def forward(self, clouds):
        return self.function(self, clouds)

    def features(self, x, act=F.relu):
        """(batch, points, channels)."""
        for linear, norm in ((self.a, self.an), (self.b, self.bn)):
            x = act(norm(linear(x).transpose(1, 2)).transpose(1, 2))
        return x

    def head(self, x, act=F.relu):
        return self.d(act(self.cn(self.c(x))))


def original():
    network, own = PointNet(4, [24, 24], [12]).eval(), Written(None)
    for layer, name in zip(network.shared.layers + network.head.layers, "abcd"):
        layer.linear.load_state_dict(getattr(own, name).state_dict())
        if layer.norm:
            layer.norm.load_state_dict(getattr(own, f"{name}n").state_dict())
    return network


def plain(m, x):
    return m.head(m.features(x).amax(1))


def convolutions(m, x):
    x = x.transpose(1, 2)
    for linear, norm in ((m.a, m.an), (m.b, m.bn)):
        x = norm(F.conv1d(x, linear.weight[..., None], linear.bias)).relu_()
    return F.log_softmax(m.head(torch.max(x, 2, keepdim=True)[0].view(-1, 24)), 1), x


def images(m, x):
    x = F.conv2d(x[:, None], m.a.weight[:, None, None], m.a.bias)
    x = F.relu(F.batch_norm(x, m.an.running_mean, m.an.running_var, m.an.weight, m.an.bias))
    x = F.relu(m.bn(F.conv2d(x, m.b.weight[..., None, None], m.b.bias)[..., 0]))
    return {"logits": m.head(F.max_pool2d(x[..., None], (POINTS, 1)).squeeze())}


def rows(m, x):
    features = m.bn(m.b(m.an(m.a(x.reshape(-1, 3))).relu())).clamp(min=0)
    return m.head(features.view(len(x), 4, -1, 24).amax(2).max(1).values).softmax(-1)


def two_steps(m, x):
    pooled = F.adaptive_max_pool1d(F.max_pool1d(m.features(x).mT, 4), 1)
    return m.head(F.dropout(pooled.flatten(1), 0.5, m.training)).softmax(1).log()


def by_hand(m, x):
    x = torch.einsum("bnc,oc->bon", x, m.a.weight) + m.a.bias[:, None]
    x = m.bn(m.b.weight @ m.an(x).relu() + m.b.bias[:, None])
    x = m.c(torch.max(x.amax(-1), torch.zeros(24)))
    return m.d(((x - m.cn.running_mean) / (m.cn.running_var + m.cn.eps).sqrt() * m.cn.weight + m.cn.bias).relu())


@pytest.mark.parametrize("function", [plain, convolutions, images, rows, two_steps, by_hand])
def test_differently_written_pointnets_verify_and_vote_like_the_original(function):
    model, network = Written(function).train(), original()
    before = copy.deepcopy(model.state_dict())
    statuses = set()
    for cloud, bound in zip(CLOUDS, (0.02, 0.3, 1.0, 3.0)):
        own, expected = (wc.verify(each, cloud, "rotation-x", bound) for each in (model, network))
        assert (own.status, own.prediction) == (expected.status, expected.prediction)
        assert own.counterexample == pytest.approx(expected.counterexample, abs=1e-3)
        statuses.add(own.status)
    assert statuses == {"proved", "refuted"}
    smoothed = wc.SmoothedClassifier(model, TWIST, precision="bfloat16")
    certificate = smoothed.certify(CLOUDS[0], 300)
    assert certificate.votes == wc.SmoothedClassifier(model, TWIST, precision="float32").certify(CLOUDS[0], 300).votes
    assert certificate.precision == "bfloat16" and isinstance(smoothed.classifier.backends(POINTS)[0], Fused)
    assert model.training and all(map(torch.equal, before.values(), model.state_dict().values()))


LEAKY = partial(F.leaky_relu, negative_slope=0.3)
VARIANTS = {
    "leaky max": lambda m, x: m.head(m.features(x, LEAKY).amax(1), LEAKY),
    "leaky mean": lambda m, x: m.head(F.avg_pool1d(m.features(x, LEAKY).mT, 6).mean(2), LEAKY),
    "no norm": lambda m, x: m.d(LEAKY(m.c(F.adaptive_avg_pool1d(m.b(LEAKY(m.a(x))).mT, 1)[..., 0]))),
    "norm last": lambda m, x: m.d(m.cn(LEAKY(m.c(m.bn(LEAKY(m.b(m.an(m.a(x).relu().mT).mT)).mT).amax(2))))),
    "pool first": lambda m, x: m.head(m.bn(m.b(m.a(1 - 2 * x)).amax(1)).relu()).relu(),
    "sum": lambda m, x: m.features(x).sum(1) / 7,
    "minimum": lambda m, x: m.head(-F.max_pool1d(-m.features(x).mT, 2).amax(2)),
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("exact", [False, True])
def test_bounds_on_what_was_read_enclose_dense_samples_of_the_real_module(name, exact):
    model, shear, generator = Written(VARIANTS[name]), wc.deformation_for("shearing"), np.random.default_rng(0)
    margins = Margins(Classifier(model).pointnet(POINTS), shear, torch.device("cpu"), None)
    real, zero = copy.deepcopy(model).double().requires_grad_(False), np.zeros(1, np.int64)
    for cloud, width, jitter in zip(CLOUDS.double(), (0, 1e-3, 0.03, 0.5, 0, 0.02), (0, 0, 0, 0, 0.002, 0.05)):
        low = generator.uniform(-1, 1, (1, 2))
        shares = np.concatenate([generator.random((500, 2)), generator.integers(2, size=(100, 2))])
        moves = jitter * torch.from_numpy(generator.choice([-1.0, 1], (600, POINTS, 3)))
        logits = real(shear(cloud, low + width * shares) + moves)
        box = Boxes(low, low + width, np.arange(logits.shape[1])[None] > 0, np.array([exact]))
        bounds = margins.over(Objects(cloud[None], torch.from_numpy(zero)), zero, box, jitter).margins[0, 1:]
        slack = (logits[:, :1] - logits[:, 1:]).amin(0).numpy() - bounds
        assert slack.min() >= -1e-7  # In float64 the module's slope is 0.3 itself, not the float32 nearest to it.
        assert width or jitter or slack.max() < (1e-6 if exact else 0.01)


def hooked():
    model = Written(plain)
    model.b.register_forward_hook(lambda *_: None)
    return model


def without_statistics():
    model = Written(plain)
    model.an = nn.InstanceNorm1d(24)
    return model


def counting(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return plain(m, x if m.calls < 10**6 else -x)


def through_a_view(m, x):
    features = m.features(x)
    features[:, :, :].mul_(2)
    return m.head(features.amax(1))


def swallowing(m, x):
    with suppress(BaseException):
        x = -x if x.tolist()[0][0][0] > 99 else x
    return plain(m, x)


NEAR_MISSES = [
    (lambda m, x: m.head((m.features(x) + m.a(x)).amax(1)), "add on two values"),
    (lambda m, x: m.head(m.features(x, F.gelu).amax(1)), "gelu"),
    (lambda m, x: m.head(m.features(x, F.relu6).amax(1)), "hardtanh"),
    (lambda m, x: m.head(m.features(x, partial(F.leaky_relu, negative_slope=-0.5)).amax(1)), "slope of -0.5"),
    (lambda m, x: m.head(m.features(x).maximum(torch.arange(24) * -1e-9).amax(1)), "maximum that is not a ReLU"),
    (lambda m, x: m.head(m.features(x).amax(2)), "amax over the channels"),
    (lambda m, x: m.head(m.b(m.a(x).mT).amax(2)), "other than the channels"),
    (lambda m, x: plain(m, x.reshape(len(x), 3, -1).mT), "other than the channels|mixes"),
    (
        lambda m, x: m.head(m.features(x).reshape(POINTS, -1, 24).amax(0) if len(x) > 99 else m.features(x).amax(1)),
        "clouds",
    ),
    (lambda m, x: plain(m, x[:, 1:]), "slice that drops"),
    (lambda m, x: plain(m, x + torch.arange(POINTS)[:, None] * 1e-9), "differs between points"),
    (lambda m, x: plain(m, x - x.mean(1, keepdim=True)), "sub on two values"),
    (lambda m, x: m.head(F.max_pool1d(m.features(x).mT, 5).amax(2)), "windows"),
    (lambda m, x: m.head(F.max_pool1d(m.features(x).mT, 2).mean(2)), "after a max"),
    (lambda m, x: m.head(m.b(F.max_pool1d(m.features(x).mT, 2).mT).amax(1)), "between two steps"),
    (lambda m, x: m.head((-F.max_pool1d(-m.features(x).mT, 2)).amax(2)), "changes a sign"),
    (lambda m, x: m.head(m.features(x).amax(1).softmax(1)), "after a softmax"),
    (lambda m, x: m.head(m.features(x).max(1).indices.float()), "position"),
    (lambda m, x: plain(m, x.half().float()), "float16"),
    (lambda m, x: plain(m, -x if x.max() > 99 else x), "max over the clouds"),
    (lambda m, x: plain(m, -x if (x > 99).any() else x), "operation gt"),
    (lambda m, x: plain(m, -x if x.numpy().max() > 99 else x), "reads the clouds"),
    (swallowing, "reads the clouds"),
    (lambda m, x: m.head(F.dropout(m.features(x).amax(1), 1e-9)), "random"),
    (lambda m, x: plain(m, -x if random.random() < 1e-9 else x), "random"),
    (lambda m, x: plain(m, x * (1 + 1e-6 * len(x))), "from call to call"),
    (counting, "from call to call"),
    (through_a_view, "changed in place"),
    (hooked(), "hook in b"),
    (without_statistics(), "batch_norm on the statistics"),
]


@pytest.mark.parametrize(("model", "named"), NEAR_MISSES, ids=[named for _, named in NEAR_MISSES])
def test_a_near_miss_is_never_taken_for_a_pointnet(model, named):
    model = model if isinstance(model, nn.Module) else Written(model)
    with pytest.raises(wc.WarpcertError, match=f"verify cannot bound a network with .*({named})"):
        wc.verify(model, CLOUDS[0], "rotation-x", 0.01)
    classifier = Classifier(model)
    assert classifier.backends(POINTS) == [classifier.reference] and len(classifier(CLOUDS)) == len(CLOUDS)


def random_step(generator):
    """Every axis has 4 elements or a divisor, so that an operation on the wrong one still runs."""
    a, b, slope = *generator.choice([-1, -1, -2, 1], 2).tolist(), generator.choice([0, 0.25])
    weight, vector = torch.from_numpy(generator.normal(size=(4, 4))), torch.from_numpy(generator.normal(size=4))
    steps = [
        lambda x: F.linear(x, weight, vector),
        lambda x: F.conv1d(x, weight[..., None], vector),
        lambda x: weight @ x,
        lambda x: F.batch_norm(x, vector, weight[0].abs(), weight[1], weight[2]),
        lambda x: F.leaky_relu(x, slope),
        lambda x: x.relu_(),
        lambda x: vector - x,
        lambda x: x * vector[:, None],
        lambda x: x / vector,
        lambda x: -x,
        lambda x: x.transpose(a, b),
        lambda x: x.transpose(-1, -2),
        lambda x: x.reshape(4, -1, 4),
        lambda x: F.max_pool1d(x, 2),
        lambda x: F.max_pool1d(x.mT, 2).mT,
        lambda x: F.avg_pool1d(x.mT, 2).mT,
        lambda x: x.amax(a, keepdim=True),
        lambda x: x.sum(a),
    ]
    return steps[generator.integers(len(steps))]


def test_whatever_is_read_from_a_random_program_computes_what_the_program_does():
    """Without the comparison of logits that would catch a wrong reading."""
    generator, clouds, read = np.random.default_rng(0), torch.randn(4, 4, 3, dtype=torch.float64), 0
    lift = torch.randn(3, 4, dtype=torch.float64)
    for trial in range(1500):
        pool = (partial(torch.amax, dim=1), partial(torch.mean, dim=1))[trial % 3 == 0]
        steps = [random_step(generator) for _ in range(generator.integers(7))]
        steps.insert(generator.integers(len(steps) // 2, len(steps) + 1), pool)

        def program(x, steps=steps):
            return reduce(lambda value, step: step(value), steps, x @ lift).reshape(4, -1)

        try:
            expected, pointnet = program(clouds), watch(program, clouds).finished(Card())
        except (Unreadable, RuntimeError, IndexError, ValueError):
            continue
        x, read = clouds, read + 1
        for layer in pointnet.shared:
            x = F.leaky_relu(F.linear(x, layer.weight, layer.bias), layer.slope)
        x = x.amax(1) if pointnet.pooling == "max" else x.mean(1)
        for layer in pointnet.head:
            x = F.leaky_relu(F.linear(x, layer.weight, layer.bias), layer.slope)
        torch.testing.assert_close(x, expected)
    assert read > 300


def test_verify_compares_what_it_read_with_the_real_network_on_each_object():
    def unseen(m, x):
        with torch._C.DisableTorchFunction():
            return plain(m, -x if np.abs(x.tolist()).max() > 5 else x)

    assert wc.verify(Written(unseen), CLOUDS[0], "rotation-x", 0.001).status == "proved"
    with pytest.raises(wc.WarpcertError, match="logits other than"):
        wc.verify(Written(unseen), 9 * CLOUDS[0], "rotation-x", 0.001)
    far = 30 * CLOUDS.repeat(20, 1, 1)
    votes = Classifier(Written(unseen))(far)
    assert (votes == Written(unseen)(far).argmax(1).numpy()).all() and (votes != Classifier(original())(far)).any()


def test_probabilities_that_underflow_keep_the_fast_path_and_the_proofs():
    model = Written(lambda m, x: (500 * plain(m, x)).softmax(1))
    assert (model(CLOUDS) == 0).any()
    fast, exact = (wc.SmoothedClassifier(model, TWIST, precision=own) for own in ("bfloat16", "float32"))
    certificate = fast.certify(CLOUDS[0], 500)
    assert certificate.precision == "bfloat16" and certificate.votes == exact.certify(CLOUDS[0], 500).votes
    own, expected = (wc.verify(each, CLOUDS[0], "rotation-x") for each in (model, original()))
    assert own.proved_bound == pytest.approx(expected.proved_bound, abs=0.002)


def test_being_recognised_changes_no_hash():
    model = Written(plain)
    read, unread = Classifier(model), Classifier(model, precision="float32")
    read(CLOUDS)
    assert read.identity(POINTS) == unread.identity(POINTS)


def test_reading_is_silent_and_imports_no_compiler():
    script = """
import sys, torch, warpcert
from torch import nn
model = nn.Sequential(nn.Conv1d(3, 5, 1), nn.BatchNorm1d(5), nn.ReLU(), nn.MaxPool1d(8), nn.Flatten(), nn.Linear(5, 2))
warpcert.verify(model, torch.rand(8, 3), jitter=0.01)
assert not {"torch._dynamo", "sympy"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
