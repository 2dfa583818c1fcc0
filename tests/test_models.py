import argparse
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import warpcert as wc
from tests.helpers import MODELNET, ROOT, needs_shared, seeded_tensor
from warpcert.models import ARCHITECTURES, model_hash
from warpcert.ops.fused import fuse

#: For each layout: its tensors' shapes, and the log-probabilities that upstream's code gives with seeded weights.
UPSTREAM = json.loads((ROOT / "tests" / "data" / "upstream.json").read_text())


def upstream_state(layout):
    return {name: seeded_tensor(name, shape) for name, shape in UPSTREAM[layout]["shapes"].items()}


def loaded(content, **options):
    torch.save(content, "model.pth")
    return wc.load_model("model.pth", **options)


@pytest.mark.parametrize("layout", UPSTREAM)
@pytest.mark.parametrize("inputs", ["synthetic", pytest.param("modelnet", marks=needs_shared)])
def test_logits_match_upstream(layout, inputs):
    network = loaded(upstream_state(layout), up="z")
    clouds = torch.tensor(np.random.RandomState(0).normal(0, (0.2, 0.35, 0.1), (2, 1024, 3)), dtype=torch.float32)
    if inputs == "modelnet":
        clouds = wc.load_dataset(MODELNET, limit=2).points
    # Rounding can swap a DGCNN's k-th and next neighbours, in upstream's own code too.
    tolerance = 2e-3 if layout.startswith("dgcnn") else 5e-5
    with torch.no_grad():
        for form in (network, fuse(network, torch.float32)):
            logits = torch.cat([form(cloud[None]) for cloud in clouds])
            torch.testing.assert_close(
                logits.log_softmax(1), torch.tensor(UPSTREAM[layout][inputs]), atol=tolerance, rtol=0
            )


@pytest.mark.parametrize("layout", ["pointnet-tnet", "pointnet2-ssg", "pointnet2-msg"])
def test_logits_with_normals_match_upstream(layout):
    upstream = UPSTREAM[layout]["normals"]
    wider = {name: seeded_tensor(name, shape) for name, shape in upstream["shapes"].items()}
    network = loaded(upstream_state(layout) | wider, up="z")
    cloud = torch.tensor(np.random.RandomState(0).normal(0, (0.2, 0.35, 0.1, 0.6, 0.6, 0.6), (1, 1024, 6))).float()
    with torch.no_grad():
        for form in (network, fuse(network, torch.float32)):
            torch.testing.assert_close(form(cloud).log_softmax(1), torch.tensor(upstream["logits"]), atol=5e-5, rtol=0)
    assert network.card.features == ("normals",)


@pytest.mark.parametrize("wrapper", ["model_param", "model_state_dict", "state_dict"])
def test_wrappers_prefixes_and_numpy_scalars(wrapper):
    state = upstream_state("pointnet")
    prefixed = {f"module._orig_mod.{name}": tensor for name, tensor in state.items()}
    content = {wrapper: prefixed, "epoch": np.int64(3), "accuracy": np.float64(0.9), "optimizer": {"state": {}}}
    assert model_hash(loaded(content)) == model_hash(loaded(state))


def test_a_checkpoint_from_a_gpu_and_numpy_1_loads():
    torch.save(
        {"state_dict": upstream_state("pointnet"), "accuracy": np.float64(0.9)},
        "new.pth",
        _use_new_zipfile_serialization=False,
    )
    content = Path("new.pth").read_bytes()
    assert b"numpy._core" in content and b"X\x03\x00\x00\x00cpu" in content
    Path("old.pth").write_bytes(
        content.replace(b"numpy._core", b"numpy.core").replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
    )
    assert model_hash(wc.load_model("old.pth")) == model_hash(wc.load_model("new.pth"))


def test_classes_and_widths_come_from_the_shapes_and_defaults_can_be_overridden():
    shapes = {
        name: [{1024: 96, 2048: 192, 40: 7}.get(size, size) for size in shape]
        for name, shape in UPSTREAM["dgcnn"]["shapes"].items()
    }
    state = {name: seeded_tensor(name, shape) for name, shape in shapes.items()}
    default, changed, clouds = loaded(state), loaded(state, k=5, up="z", points=30), torch.randn(1, 30, 3)
    assert (default.k, default.card.up, default.card.points, default(clouds).shape) == (20, "y", 1024, (1, 7))
    assert (changed.k, changed.card.up, changed.card.points) == (5, "z", 30)
    y_up = torch.stack([clouds[..., 0], clouds[..., 2], -clouds[..., 1]], -1)
    assert torch.equal(default(clouds), loaded(state, up="z")(y_up))


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("pointnet", {"mlp2.0.weight": None}, "mlp2.0.weight is missing"),
        ("pointnet", {"mlp2.0.bias": None}, "bias is missing"),
        ("pointnet", {"extra.weight": torch.ones(1)}, "no tensor extra.weight"),
        ("pointnet", {"mlp3.0.weight": torch.ones(512, 9)}, "does not fit"),
        ("pointnet", {"mlp3.0.bias": torch.full((512,), torch.nan)}, "NaN"),
        ("pointnet", {"mlp1.0.weight": None}, "match no known network"),
        ("pointnet2-ssg", {"sa1.mlp_convs.0.weight": torch.ones(64, 4, 1, 1)}, "takes 4 values .* --features"),
    ],
)
def test_loading_is_strict(layout, change, message):
    with pytest.raises(wc.WarpcertError, match=f"model.pth: .*{message}"):
        loaded({name: tensor for name, tensor in (upstream_state(layout) | change).items() if tensor is not None})


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_loading_never_runs_code_and_names_a_bad_file():
    with pytest.raises(wc.WarpcertError, match="could run code"):
        loaded({"state_dict": upstream_state("pointnet"), "extra": Payload()})
    for content in (pickle.dumps(Payload()), b"", b"hello", Path("model.pth").read_bytes()[:5000]):
        Path("bad.pth").write_bytes(content)
        with pytest.raises(wc.WarpcertError, match="^bad.pth: "):
            wc.load_model("bad.pth")
    assert not Path("ran").exists()
    safetensors.torch.save_file({"a": torch.ones(1)}, "later.safetensors", {"warpcert": '{"format_version": 2}'})
    with pytest.raises(wc.WarpcertError, match="upgrade warpcert"):
        wc.load_model("later.safetensors")
    with pytest.raises(wc.WarpcertError, match="did you mean 'pointnet'"):
        wc.load_model("poitnet")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_saving_keeps_the_function_and_the_card(name, pointnet):
    network, clouds = ARCHITECTURES[name].for_training(40, 32).eval(), torch.randn(2, 32, 3)
    network.card = pointnet.card
    wc.save_model(network, "model.safetensors")
    again = wc.load_model("model.safetensors")
    assert (
        again.card == network.card
        and model_hash(again) == model_hash(network)
        and torch.equal(again(clouds), network(clouds))
    )


@pytest.mark.parametrize("layout", ["pointnet", "curvenet", "pointnet2-geometric", "dgcnn-geometric"])
def test_a_3deformrs_checkpoint_for_scanobjectnn_keeps_its_cube_normalisation(layout):
    shapes = {
        name: [15 if size == 40 else size for size in shape] for name, shape in UPSTREAM[layout]["shapes"].items()
    }
    card = loaded({name: seeded_tensor(name, shape) for name, shape in shapes.items()}).card
    assert (card.normalization, card.up, card.classes[0]) == ("cube", "y", "bag")


@pytest.mark.parametrize(
    "extra",
    [
        {"num_points": 64},
        {"args": argparse.Namespace(num_points=64, out=Path("runs/a"), rate=0.1)},
        {"config": {"num_point": np.int64(64)}},
    ],
)
def test_a_stored_point_count_is_used_unless_another_is_given(extra):
    content = {"model_state_dict": upstream_state("pointnet"), **extra}
    assert (loaded(content).card.points, loaded(content, points=32).card.points) == (64, 32)


def test_saved_arguments_cannot_run_code_either():
    with pytest.raises(wc.WarpcertError, match="could run code"):
        loaded({"state_dict": upstream_state("pointnet"), "args": argparse.Namespace(extra=Payload())})
    assert not Path("ran").exists()


def test_whitening_is_the_inverse_root_of_the_covariance_and_spares_flat_clouds():
    network, seen = ARCHITECTURES["pointnet-whitened"](5).eval(), []
    network.shared.register_forward_pre_hook(lambda module, arguments: seen.append(arguments[0].numpy()))
    clouds = torch.randn(4, 200, 3) @ torch.randn(4, 3, 3) + 5
    clouds[2, :, 2], clouds[3] = 1, 1
    network(clouds)
    for cloud, whitened in zip(clouds[:3].double().numpy(), seen[0]):
        variances, axes = np.linalg.eigh(np.cov(cloud.T, bias=True))
        spreads = np.sqrt((variances + 0.003 * variances.sum()) / 1.003)
        assert whitened == pytest.approx((cloud - cloud.mean(0)) @ (0.4 * axes / spreads) @ axes.T, abs=2e-3)
    assert not seen[0][3].any()
