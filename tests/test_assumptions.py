"""Networks, deformations and clouds that break what a proof assumes. Each gets the right answer or a refusal."""

import copy
import importlib
import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from torch import nn
from torch.nn import functional as F

import warpcert as wc
from tests.helpers import Rule
from warpcert.data.shapes import everyday_meshes
from warpcert.models.pointnet import PointNet

SHIFT = wc.smoothing_for("translation", 0.01)
#: Half of its points are on either side of x = 0.
PAIR = torch.tensor([[1.0, 0, 0], [-1, 0, 0]])
PICKS = {
    "torch": lambda: torch.randperm(2)[0],
    "numpy": lambda: np.random.permutation(2)[0],
    "python": lambda: random.randrange(2),
}


@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
def test_one_random_choice_for_a_whole_batch_earns_no_certificate_at_a_tie(pick, caplog):
    smoothed = wc.SmoothedClassifier(Rule(lambda clouds: clouds[:, pick(), 0] > 0), SHIFT)
    certificates = [smoothed.certify(PAIR, 100, seed=seed, selection_samples=5) for seed in range(30)]
    counts = [certificate.votes.get(0, 0) for certificate in certificates]
    assert not any(certificate.certified for certificate in certificates)
    assert np.mean(counts) == pytest.approx(50, abs=3) and 12 < np.var(counts) < 45 and "slower" in caplog.text


class Dropping(nn.Module):
    def forward(self, clouds):
        return F.dropout(clouds.amax(1)[:, :2], 0.3)


def test_a_random_network_is_repeatable_and_leaves_the_callers_generators_alone():
    def votes(seed, **options):
        torch.manual_seed(seed)
        before = torch.get_rng_state()
        found = wc.SmoothedClassifier(Dropping(), SHIFT, **options).certify(torch.eye(3) * 2 + PAIR[0], 300).votes
        assert torch.equal(torch.get_rng_state(), before)
        return found

    assert votes(1) == votes(2, batch_size=7) and 30 < votes(3)[1] < 130


def test_a_network_that_is_random_only_on_the_users_clouds_is_noticed():
    model = Rule(lambda clouds: clouds[:, PICKS["torch"]() if clouds.abs().max() > 50 else 0, 0] > 0)
    assert 100 < wc.SmoothedClassifier(model, SHIFT).certify(100 * PAIR, 300).votes[0] < 200


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 4)  # Without batch_first, it runs along the batch.

    def forward(self, clouds):
        return self.gru(clouds)[0].amax(1)


class Mapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, clouds):
        return self.function(clouds.amax(1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Recurrent, "rest of its batch"),
        (lambda: Mapped(lambda top: top.flip(0).cumsum(0).flip(0)), "rest of its batch"),
        (lambda: Mapped(lambda top: top + torch.arange(len(top))[:, None] * torch.eye(3)[0]), "rest of its batch"),
        (lambda: Mapped(lambda top: top - top.mean(0) if len(top) > 20 else top), "rest of its batch"),
        (lambda: Mapped(lambda top: top - top.max() if top.max() > 1.5 else top), "rest of its batch"),
        (lambda: Mapped(lambda top: top.roll(int(np.random.default_rng().integers(1000)), 1)), "voids the proof"),
        (lambda: Mapped(lambda top, calls=iter(range(10**9)): top.roll(next(calls), 1)), "other logits each time"),  # noqa: B008
        (lambda: Mapped(lambda top: top + torch.tensor([torch.inf, 0, 0])), "infinite"),
    ],
)
def test_a_network_whose_votes_are_not_independent_numbers_is_refused(build, message):
    with pytest.raises(wc.WarpcertError, match=message):
        wc.SmoothedClassifier(build(), SHIFT).certify(torch.rand(8, 3), 100)


def test_a_class_ruled_out_with_minus_infinity_is_fine():
    model = Mapped(lambda top: top + torch.tensor([-torch.inf, 0, 0]))
    assert wc.SmoothedClassifier(model, SHIFT).certify(torch.tensor([[3.0, 1, 2]]), 100).prediction == 2


def test_curvenet_with_infinite_logits_is_refused(objects):
    network = wc.load_model("curvenet")
    with torch.no_grad():
        network.head.layers[-1].linear.weight.mul_(1e30).mul_(1e9)
        network.head.layers[-1].linear.weight.nan_to_num_().abs_()
    with pytest.raises(wc.WarpcertError, match="infinite"):
        wc.SmoothedClassifier(network, SHIFT).certify(objects.clouds[0], 20, selection_samples=2)


def test_a_hook_on_one_of_our_networks_is_not_fused_away(pointnet, objects):
    hooked = copy.deepcopy(pointnet)
    hooked.head.layers[0].register_forward_hook(lambda layer, rows, out: out * (rows[0].amax(1, keepdim=True) < 0))
    expected = int(hooked(objects.points[:1]).argmax())
    assert expected != int(pointnet(objects.points[:1]).argmax())
    assert wc.SmoothedClassifier(hooked, SHIFT).certify(objects.clouds[0], 100).votes == {expected: 100}


def twist(angle):
    def function(x, y, z, g):
        turn = angle(g, z)
        return x * turn.cos() - y * turn.sin(), x * turn.sin() + y * turn.cos(), z

    return function


@pytest.mark.parametrize("additive", [True, False])
@pytest.mark.parametrize(
    "angle",
    [
        lambda g, z: g * z / z.abs().max(),
        lambda g, z: g * (z - z.mean()),
        lambda g, z: g.flip(0) * z,
        lambda g, z: g * z * torch.rand(()),
    ],
)
def test_a_deformation_that_looks_at_the_rest_of_its_batch_is_refused(angle, additive):
    with pytest.raises(wc.WarpcertError, match="rest of its batch"):
        wc.define_deformation("twist", twist(angle), additive=additive)


def test_a_deformation_may_look_at_its_whole_cloud_and_work_in_place():
    def lift(x, y, z, t):
        z += t
        return x, y, z

    cloud = torch.rand(8, 3)
    before = cloud.clone()
    for function in (twist(lambda g, z: g * z / z.abs().amax(-1, keepdim=True)), lift):
        smoothing = wc.smoothing_for(wc.define_deformation("own", function, additive=True), 0.1)
        assert wc.SmoothedClassifier(Rule(lambda clouds: clouds[:, 0, 2] > -5), smoothing).certify(cloud).certified
    assert torch.equal(cloud, before)


@pytest.mark.parametrize(
    ("function", "sigma", "scale"),
    [
        (lambda x, y, z, t: (x + t.clamp(-50, 50), y, z), 30, 1),
        (lambda x, y, z, t: ((x + t).clamp(-50, 50), y, z), 0.5, 49.9),
        (lambda x, y, z, t: ((x + t).clamp(-50, 50), y, z), 0.5, 400),
    ],
)
def test_additivity_is_checked_at_the_sigma_in_use_and_on_the_real_cloud(function, sigma, scale):
    clamped, model = wc.define_deformation("clamped", function, additive=True), Rule(lambda clouds: clouds[:, 0, 0] > 0)
    assert wc.SmoothedClassifier(model, wc.smoothing_for(clamped, 0.1)).certify(PAIR).guarantee == "input"
    with pytest.raises(wc.WarpcertError, match="declared additive"):
        wc.SmoothedClassifier(model, wc.smoothing_for(clamped, sigma)).certify(scale * PAIR)
    with pytest.raises(wc.WarpcertError, match="declared additive"):
        wc.sweep(model, [PAIR, scale * PAIR], clamped, [0.01, sigma], samples=50)


OWN = """
import os, torch, warpcert
import {helper} as helper
GAIN = {gain}
class Net(torch.nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis, self.calls = axis, 0
    def forward(self, clouds):
        self.calls += 1
        self.last = top = helper.pool(clouds).roll(int(os.environ.get("TURN", 0)), 1)
        # Nothing shows on a cloud of unit size.
        return top + (top.amax(1, keepdim=True) > 9) * GAIN * torch.eye(3)[self.axis]
def first():
    return Net(0)
def second():
    return Net(1)
lift = warpcert.define_deformation("lift", lambda x, y, z, t: (x, y, z + t{clamp}))
"""


@pytest.fixture
def own_code(monkeypatch):
    """Writes the user's modules, as if between two commands."""

    def write(gain=1000, pool="clouds.amax(1)", clamp=""):
        Path("own_helper.py").write_text(f"def pool(clouds):\n    return {pool}\n")
        Path("own_net.py").write_text(OWN.format(helper="own_helper", gain=gain, clamp=clamp))
        forget()

    def forget():
        importlib.invalidate_caches()
        for name in ("own_net", "own_helper"):
            sys.modules.pop(name, None)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    np.save("part.npy", np.random.default_rng(0).uniform(10, 20, (20, 3)))
    write()
    yield write
    forget()


CERTIFY = "certify part.npy --no-normalize --deformation own_net:lift --sigma 0.1 --samples 50"


def test_two_modules_that_differ_in_an_attribute_each_get_their_own_certificates(own_code, cli):
    models = "".join(f'[[models]]\nname = "{name}"\nmodel = "own_net:{name}"\n' for name in ("first", "second"))
    rest = '[[datasets]]\nname = "d"\npath = "part.npy"\nnormalize = false\n[[certify]]\ndeformations = ["shearing"]'
    Path("study.toml").write_text(f"samples = 50\n{models}{rest}\nsigmas = [0.01]")
    first, second = wc.run_study("study.toml").records()
    assert (first["prediction"], second["prediction"]) == (0, 1) and first["model_hash"] != second["model_hash"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"gain": -1000}, "weights or code"),
        ({"pool": "clouds.clamp(max=9).amax(1)"}, "weights or code"),
        ({"turn": "1"}, "weights or code"),
        ({"clamp": ".clamp(-2, 2)"}, "geometry|has changed"),
    ],
)
def test_changed_code_neither_resumes_a_run_nor_predicts_in_its_frame(own_code, cli, monkeypatch, change, named):
    certify = f"{CERTIFY} --model own_net:first --out run.sqlite --json"
    predict = "predict part.npy --model own_net:first --deformation own_net:lift --frame"
    Path("certificate.jsonl").write_text(cli(certify).out)
    own_code()
    assert "Resuming" in cli(certify).err and cli(predict, "run.sqlite").code == 0
    change = dict(change)
    monkeypatch.setenv("TURN", change.pop("turn", "0"))
    own_code(**change)
    for outcome in (cli(certify), cli(predict, "run.sqlite"), cli(predict, "certificate.jsonl")):
        assert any(words in outcome.error for words in named.split("|"))


def test_a_module_that_counts_its_calls_stays_itself(own_code):
    model = wc.load_model("own_net:first")
    runs = [wc.sweep(model, [PAIR], "shearing", [0.1], samples=20, out="run.sqlite") for _ in range(2)]
    assert list(runs[0].records()) == list(runs[1].records())


def test_importing_a_users_module_leaves_sys_path_as_it_was(own_code):
    before = list(sys.path)
    wc.load_model("own_net:first")
    assert sys.path == before


@pytest.mark.parametrize("points", [32, 128])
@pytest.mark.parametrize("name", ["chair", "table", "bottle", "cone"])
def test_a_frame_refuses_rows_in_another_order_and_takes_any_deformation(cli, name, points):
    scan, generator = trimesh.sample.sample_surface(everyday_meshes()[name], 1000, seed=0)[0], np.random.default_rng(0)
    np.save("scan.npy", scan)
    options = f"--model pointnet --points {points}"
    certified = cli(f"certify scan.npy {options} --deformation twisting --sigma 0.5 --samples 20 --json")
    Path("certificate.jsonl").write_text(certified.out)
    frame = json.loads(certified.out)["frame"]
    local = (scan - frame["centre"]) / frame["scale"]
    for deformation, parameters in [("twisting", [2.0]), ("rotation-xz", [2, 1]), ("shearing", [0.5, 0.5])]:
        moved = wc.deformation_for(deformation)(local, parameters).numpy() + generator.normal(0, 0.01, scan.shape)
        np.save("moved.npy", moved * frame["scale"] + frame["centre"])
        assert cli(f"predict moved.npy {options} --frame certificate.jsonl --samples 16").code == 0
    for order in (generator.permutation(1000), np.arange(1000)[::-1], np.roll(np.arange(1000), 1)):
        np.save("moved.npy", scan[order])
        assert "not in the order" in cli(f"predict moved.npy {options} --frame certificate.jsonl").error


def test_predict_never_picks_the_best_of_certificates_that_each_spent_alpha(cli, meshes):
    options = "--model pointnet --points 32"
    certify = f"{options} --deformation twisting --samples 50"
    cli(f"certify meshes {certify} --sigma 0.2,0.8 --out run.sqlite")
    assert "Choose one noise" in cli(f"predict meshes {options} --frame run.sqlite").error
    answers = cli(f"predict meshes {options} --frame run.sqlite --sigma 0.2 --json").records
    assert [answer["sigma"] for answer in answers] == [0.2] * 4
    apart = [cli(f"certify meshes/cone/cone.off {certify} --sigma {sigma} --json").out for sigma in (0.2, 0.8)]
    Path("both.jsonl").write_text("".join(apart))
    assert "Choose one noise" in cli(f"predict meshes/cone/cone.off {options} --frame both.jsonl").error


def test_a_list_of_paths_is_loaded_as_one_path_is(pointnet, meshes):
    path = meshes / "chair" / "chair.off"
    alone, listed = (
        list(wc.sweep(pointnet, source, "twisting", [0.5], samples=50).records()) for source in (path, [str(path)])
    )
    assert alone == listed and alone[0]["points"] == 128


@pytest.mark.parametrize(("scale", "offset"), [(1000, 0), (0.001, 0), (1, 500)])
def test_an_array_in_other_units_is_refused_by_a_model_that_expects_unit_size(pointnet, objects, scale, offset):
    array = objects.points[0].numpy() * scale + offset
    smoothed = wc.SmoothedClassifier(pointnet, SHIFT)
    for use in (
        smoothed.predict,
        smoothed.certify,
        lambda array: wc.sweep(pointnet, [array], "twisting", [0.5]),
        lambda array: wc.verify(pointnet, array, "twisting", 0.01),
    ):
        with pytest.raises(wc.WarpcertError, match="radius 1 at the origin"):
            use(array)
    assert pointnet.card.classes[smoothed.predict(wc.load_cloud(array))] == "chair"


def hook(network):
    network.shared.layers[1].register_forward_hook(lambda layer, rows, out: out.where(out < 50, -out))


@pytest.mark.parametrize(
    ("alter", "named"),
    [
        (hook, "a forward hook in shared.1"),
        (lambda network: network.register_forward_pre_hook(lambda network, rows: None), "a forward hook"),
        (lambda network: setattr(network.shared.layers[2], "slope", 0.2), "slope = 0.2 in shared.2"),
        (lambda network: setattr(network.head.layers[0], "norm_last", True), "norm_last = True in head.0"),
        (lambda network: setattr(network, "pooling", "avg"), "pooling"),
        (lambda network: setattr(network, "classify", network.classify), "classify"),
        (lambda network: setattr(network.head.layers[1], "norm", nn.LayerNorm(256)), "a LayerNorm in head.1.norm"),
        (lambda network: network.head.layers.pop(), "layers"),
    ],
)
def test_verify_refuses_whatever_its_bounds_do_not_model(pointnet, objects, alter, named):
    network = copy.deepcopy(pointnet)
    alter(network)
    with pytest.raises(wc.WarpcertError, match=f"cannot bound a PointNet with .*{named}"):
        wc.verify(network, objects.clouds[0], "rotation-x", "1deg")


def test_verify_refuses_an_unknown_pooling(objects):
    with pytest.raises(wc.WarpcertError, match="pooling"):
        wc.verify(PointNet(3, [8], [], pooling="avg").eval(), objects.clouds[0], "rotation-x", "1deg")


def test_verify_checks_its_bounds_against_the_real_network(pointnet, objects, monkeypatch):
    classify = PointNet.classify
    monkeypatch.setattr(PointNet, "classify", lambda self, points: classify(self, points) / 10)
    with pytest.raises(wc.WarpcertError, match="does not compute what its weights say"):
        wc.verify(pointnet, objects.clouds[0], "rotation-x", "1deg")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, z, s: (x + s * (z == 0), y, z),
        lambda x, y, z, s: (x + ((300 * s).sin() if torch.is_tensor(s) else s), y, z),
    ],
)
def test_verify_refuses_a_deformation_that_its_bounds_cannot_follow(pointnet, objects, function):
    with pytest.raises(wc.WarpcertError, match="cannot bound"):
        wc.verify(pointnet, objects.clouds[0], wc.define_deformation("odd", function), 0.01)


@pytest.mark.parametrize(
    ("bound", "ranges"),
    [
        ((0, 0.01), [(0, 0.01), (0, 0.01)]),
        ([0, 0.01], [(0, 0), (-0.01, 0.01)]),
        (((0, 0.01), 0.002), [(0, 0.01), (-0.002, 0.002)]),
        ("0:0.01", [(0, 0.01), (0, 0.01)]),
    ],
)
def test_a_pair_is_a_range_and_a_list_has_one_for_each_parameter(pointnet, objects, bound, ranges):
    assert list(wc.verify(pointnet, objects.clouds[0], "shearing", bound).ranges) == ranges
