"""The forms in which a user's network arrives: ONNX, programs, Lightning's checkpoints, PyTorch Geometric."""

import copy
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import warpcert as wc
from benchmarks.own import SmallTransformer
from tests.helpers import MODELNET, SHARED, needs_shared
from tests.test_graph import CLOUDS, POINTS, TWIST, Written, by_hand, convolutions, images, original, plain, rows
from warpcert.inference import Classifier
from warpcert.study.definition import load_study

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def behaves_like_the_original(model):
    own, expected = (wc.verify(each, CLOUDS[1], "rotation-x") for each in (model, original()))
    assert own.status == expected.status == "refuted"
    assert own.proved_bound == pytest.approx(expected.proved_bound, abs=0.002)
    own, expected = (wc.SmoothedClassifier(each, TWIST).certify(CLOUDS[1], 200) for each in (model, original()))
    assert (own.prediction, own.votes, own.radius) == (expected.prediction, expected.votes, expected.radius)


def to_onnx(function, batch=None, path="model.onnx"):
    free = None if batch else {"points": {0: "batch"}}
    torch.onnx.export(
        Written(function), CLOUDS[: batch or 2], path, input_names=["points"], dynamic_axes=free, dynamo=False
    )
    return path


@pytest.mark.parametrize(
    ("function", "batch"), [(plain, 1), (convolutions, None), (images, 4), (rows, 1), (by_hand, 2)]
)
def test_an_onnx_pointnet_is_one(function, batch):
    model = wc.load_model(to_onnx(function, batch))
    assert model.card.points == POINTS
    behaves_like_the_original(model)
    assert pickle.loads(pickle.dumps(model))(CLOUDS).equal(model(CLOUDS))


def test_any_other_onnx_model_certifies_as_it_is(cli):
    def smooth(m, x):
        return m.head(m.features(x, torch.tanh).amax(1))

    np.save("cloud.npy", CLOUDS[0].numpy())
    model = wc.load_model(to_onnx(smooth, 1))
    own, expected = (wc.SmoothedClassifier(each, TWIST).certify(CLOUDS[0], 200) for each in (model, Written(smooth)))
    assert own == expected
    assert cli("certify cloud.npy --model model.onnx --deformation twisting --sigma 0.1 --json").records
    assert "the operation Tanh" in cli("verify cloud.npy --model model.onnx --jitter 0.01").error
    assert "exactly 24 points" in cli("verify cloud.npy --model model.onnx --points 9 --jitter 0.01").error


def test_onnx_weights_may_lie_beside_the_file_and_nowhere_else():
    Path("inner").mkdir()
    model = onnx.load(to_onnx(plain))
    onnx.save(model, "inner/split.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    assert wc.load_model("inner/split.onnx")(CLOUDS).equal(wc.load_model("model.onnx")(CLOUDS))
    Path("inner/weights").rename("weights")
    with pytest.raises(wc.WarpcertError, match="missing"):
        wc.load_model("inner/split.onnx")
    Path("inner/weights").symlink_to("../weights")
    with pytest.raises(wc.WarpcertError, match="outside its own folder"):
        wc.load_model("inner/split.onnx")


def test_a_faulty_onnx_file_is_refused():
    model = onnx.load(to_onnx(plain))
    model.graph.node[0].domain = "elsewhere"
    onnx.save(model, "custom.onnx")
    Path("cut.onnx").write_bytes(Path("model.onnx").read_bytes()[:999])
    for name, message in (("custom", "custom operator elsewhere"), ("cut", "cut.onnx: ")):
        with pytest.raises(wc.WarpcertError, match=message):
            wc.load_model(f"{name}.onnx")


@needs_shared
def test_a_real_onnx_file_agrees_with_its_checkpoint():
    data = wc.load_dataset(MODELNET, "test", 64, limit=6)
    models = [
        wc.load_model(SHARED / "checkpoints" / f"lidar_pointnet_64p.{kind}", points=64) for kind in ("onnx", "pth")
    ]
    for cloud in data.points:
        own, expected = (wc.verify(model, cloud, "rotation-x", "4deg") for model in models)
        assert (own.status, own.prediction) == (expected.status, expected.prediction)
    own, expected = (wc.SmoothedClassifier(model, TWIST, precision="float32").certify(cloud, 200) for model in models)
    assert own == expected


@pytest.fixture(scope="module")
def exported():
    return torch.export.export(Written(convolutions), (CLOUDS[:1],))


def test_an_exported_program_or_its_module_is_a_model(exported):
    behaves_like_the_original(exported)
    behaves_like_the_original(exported.module())


@pytest.mark.parametrize(("name", "kind"), [("model.pt", "TorchScript"), ("model.pt2", "torch.export")])
def test_a_program_is_named_and_loaded_only_with_trust(name, kind, exported, cli):
    if kind == "TorchScript":
        torch.jit.trace(Written(rows), CLOUDS[:1]).save(name)
    else:
        torch.export.save(exported, name)
    np.save("cloud.npy", CLOUDS[0].numpy())
    command = f"verify cloud.npy --model {name} --points {POINTS} --jitter 1e-5 --json"
    assert kind in cli(command).error and "--trust-model" in cli(command).error
    assert cli(command, "--trust-model").records[0]["status"] == "proved"
    study = f"""models = [{{name = "own", model = "{name}", points = {POINTS}}}]
        datasets = [{{name = "one", path = "cloud.npy"}}]
        verify = [{{jitter = 0.01}}]"""
    Path("study.toml").write_text(study)
    Path("bold.toml").write_text(study.replace("points =", "trust = true, points ="))
    for file, message in (("study.toml", "--trust-model"), ("bold.toml", "trust: unknown key")):
        with pytest.raises(wc.WarpcertError, match=message):
            load_study(file)
    assert "jitter 0.01" in cli("study study.toml --trust-model").out
    [job] = load_study("study.toml", trust=True)
    # Workers get their network by pickle.
    behaves_like_the_original(pickle.loads(pickle.dumps(copy.deepcopy(job.network))))


class Peeking(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 4)

    def forward(self, clouds):
        values: list[list[list[float]]] = clouds.tolist()
        return self.layer(-clouds if values[0][0][0] > 99 else clouds).amax(1)


def test_a_script_that_reads_the_values_is_no_pointnet():
    with pytest.raises(wc.WarpcertError, match="reads the clouds' values"):
        wc.verify(torch.jit.script(Peeking()), CLOUDS[0], "rotation-x", 0.1)


def test_weights_are_found_under_any_one_prefix(caplog, monkeypatch):
    home = "lightning.fabric.utilities.data"
    settings = type("AttributeDict", (dict,), {"__module__": home})
    for name in ("lightning", home):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(AttributeDict=settings))
    Path("mine.py").write_text("from tests.test_graph import *\nbuild = lambda: Written(plain).requires_grad_(False)")
    trained = Written(plain)
    nn.init.normal_(trained.d.weight)
    state = {f"net.backbone.{name}": value for name, value in trained.state_dict().items()}
    saved = {"state_dict": state | {"loss.weight": torch.ones(4)}, "hyper_parameters": settings(num_points=POINTS)}
    torch.save(saved, "last.ckpt")
    model = wc.load_model("mine:build", "last.ckpt")
    assert model(CLOUDS).equal(trained(CLOUDS)) and model.card.points == POINTS and "loss.weight" in caplog.text
    torch.save(state | {f"ema.{name}": value for name, value in state.items()}, "two.ckpt")
    with pytest.raises(wc.WarpcertError, match="several networks"):
        wc.load_model("mine:build", "two.ckpt")


@needs_shared
def test_a_published_layout_is_found_under_a_prefix():
    path = SHARED / "checkpoints" / "64p_natural.pth"
    state = torch.load(path, "cpu")
    torch.save({"state_dict": {f"model.{name}": value for name, value in state.items()}}, "last.ckpt")
    assert wc.load_model("last.ckpt")(CLOUDS).equal(wc.load_model(path)(CLOUDS))


def geometric_pointnet(m, pos, batch):
    from torch_geometric.nn import global_max_pool

    return m.head(global_max_pool(m.bn(m.b(m.an(m.a(pos)).relu())).relu(), batch))


class OnPositions(Written):
    def forward(self, pos, batch):
        return self.function(self, pos, batch)


class OnFeatures(Written):
    def forward(self, x, pos, batch):
        assert x is None
        return self.function(self, pos, batch)


class OnData(Written):
    def forward(self, data):
        return F.log_softmax(self.function(self, data.pos, data.batch), -1)


@pytest.mark.parametrize("kind", [OnPositions, OnFeatures, OnData])
def test_a_geometric_pointnet_is_one(kind):
    pytest.importorskip("torch_geometric")
    behaves_like_the_original(kind(geometric_pointnet))


def test_a_message_passing_network_gets_the_batch_that_its_own_loader_makes():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import MLP, PointNetConv, global_mean_pool

    class Passing(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.head = PointNetConv(MLP([3, 16, 16])), MLP([16, 8, 4])

        def forward(self, data):
            near = (torch.cdist(data.pos, data.pos) < 0.7) & (data.batch == data.batch[:, None])
            features = self.convolution(None, data.pos, near.nonzero().T)
            return self.head(global_mean_pool(features, data.batch, data.num_graphs))

    model = Passing().eval()
    classifier, expected = Classifier(model), model(Batch.from_data_list([Data(pos=cloud) for cloud in CLOUDS]))
    assert classifier.plain_logits(CLOUDS) == pytest.approx(expected.detach().numpy(), abs=1e-5)
    assert classifier.identity(POINTS) == Classifier(copy.deepcopy(model)).identity(POINTS)
    assert wc.SmoothedClassifier(model, TWIST).certify(CLOUDS[0], 100).radius > 0
    with pytest.raises(wc.WarpcertError, match="cannot bound a network with the operation"):
        wc.verify(model, CLOUDS[0], "rotation-x", 0.1)


def test_faster_products_change_a_modules_logits_by_rounding_only():
    model, clouds = SmallTransformer().eval(), torch.randn(4, 64, 3)
    assert Classifier(model).plain_logits(clouds) == pytest.approx(model(clouds).detach().numpy(), abs=1e-5)
