import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh

import warpcert as wc
from tests.helpers import json_lines
from warpcert.data.files import read_scan
from warpcert.data.shapes import everyday_meshes

MODEL = "--model pointnet --points 32"
TWIST = f"{MODEL} --deformation twisting --sigma 0.5 --samples 200"


def test_help_does_not_import_the_heavy_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "warpcert", "certify", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--deformation" in result.stdout and "typer" in imported and not imported & {"torch", "numpy", "rich"}


def test_the_demo_certifies_its_four_objects(cli):
    outcome = cli("demo")
    assert "Clean accuracy 100.0%" in outcome.out and "Input guarantee" in outcome.out and "°" in outcome.out
    assert (
        Path("warpcert-demo/demo.png").read_bytes().startswith(b"\x89PNG")
        and "<img" in Path("warpcert-demo/report.html").read_text()
    )


def test_json_has_what_an_audit_needs(cli, meshes, pointnet):
    record = cli(f"certify meshes {TWIST} --seed 3 --json").records[1]
    cloud = wc.load_cloud(meshes / "chair" / "chair.off", 32, seed=3)
    certificate = wc.SmoothedClassifier(pointnet, wc.smoothing_for("twisting", 0.5)).certify(
        cloud, 200, seed=3, index=1
    )
    expected = {
        "index": 1,
        "name": "chair/chair.off",
        "label": 8,
        "prediction": 8,
        "class_name": "chair",
        "sigma": 0.5,
        "radius": certificate.radius,
        "p_lower": certificate.p_lower,
        "deformation": "twisting",
        "guarantee": "input",
        "alpha": 0.001,
        "samples": 200,
        "selection_samples": 100,
        "stopping_rule": "fixed",
        "seed": 3,
        "format_version": 2,
        "smoothing": "gaussian",
        "norm": "abs",
        "unit": "rad",
    }
    assert {name: record[name] for name in expected} == expected
    assert len(record["model_hash"]) == 64 and record["precision"] and sum(record["votes"].values()) == 200
    assert record["frame"] == json.loads(json.dumps(cloud.frame.to_json()))


def test_a_sweep_over_loose_files_divides_alpha_and_the_paper_protocol_says_what_it_proves(cli, meshes):
    command = f"certify meshes/chair/chair.off {MODEL} --deformation Tapering --protocol paper --samples 50"
    records = cli(f"{command} --json").records
    assert [(record["alpha"], record["guarantee"]) for record in records] == [(0.001 / 14, "parameter")] * 14
    assert "does not prove that it holds for a deformed input" in cli(command).out


def test_a_radius_question_and_the_accuracy_gate(cli, meshes):
    ask = f"certify meshes {MODEL} --deformation twisting+tapering --radius"
    records = cli(f"{ask} 5deg+0.05 --json").records
    assert records[1]["certified"] and records[1]["samples"] < 200 and records[1]["stopping_rule"] == "sequential"
    assert records[1]["part_radii"]["tapering"] > 0.05
    assert [cli(f"{ask} {radius} --min-accuracy 0.7").code for radius in ("5deg+0.05", "720deg+0.8")] == [0, 1]
    assert [
        cli(f"certify meshes {TWIST} --at {radius} --min-accuracy 0.5").code for radius in ("5deg", "5deg,90deg")
    ] == [0, 1]


@pytest.mark.parametrize("suffix", [".xyz", ".stl"])
@pytest.mark.parametrize("deformation", ["translation", "rotation-x"])
def test_a_scan_deformed_inside_its_radius_keeps_its_class_in_the_certificates_frame(cli, deformation, suffix):
    """The scan is y up, in millimetres, and far from the origin."""
    chair = everyday_meshes()["chair"]
    source = trimesh.PointCloud(trimesh.sample.sample_surface(chair, 900, seed=0)[0]) if suffix == ".xyz" else chair
    plain = {"write_colors": False} if suffix == ".xyz" else {}
    source.vertices = source.vertices[:, [0, 2, 1]] * [1000, 1000, -1000] + [5000, 0, 300]
    source.export(f"scan{suffix}", **plain)
    certified = cli(f"certify scan{suffix} --model pointnet --up y --deformation {deformation} --sigma 0.1,0.15 --json")
    Path("certificate.jsonl").write_text(certified.out)
    record = max(certified.records, key=lambda record: record["radius"])
    if deformation == "translation":
        parameters = 0.95 * record["radius"] * np.array([0.6, 0, 0.8])
        source.apply_translation(0.95 * record["scan_radius"] * np.array([0.6, 0.8, 0]))
    else:
        parameters = [0.95 * record["radius"]]
        source.apply_transform(
            trimesh.transformations.rotation_matrix(parameters[0], [1, 0, 0], record["frame"]["centre"])
        )
    source.export(f"moved{suffix}", **plain)
    [answer] = cli(f"predict moved{suffix} --model pointnet --frame certificate.jsonl --json").records
    assert (answer["prediction"], answer["sigma"]) == (record["prediction"], record["sigma"]) and record[
        "class_name"
    ] == "chair"
    clean, moved = (
        wc.load_cloud(f"{name}{suffix}", frame=wc.Frame.from_json(record["frame"])).points for name in ("scan", "moved")
    )
    torch.testing.assert_close(moved, wc.deformation_for(deformation)(clean, parameters), atol=1e-5, rtol=0)
    np.save("other.npy", np.eye(3))
    assert "other noise" in cli(f"predict moved{suffix} --model pointnet --frame certificate.jsonl --sigma 0.2").error
    assert "other weights" in cli(f"predict moved{suffix} --model dgcnn --frame certificate.jsonl").error
    assert "the frame was made for" in cli("predict other.npy --model pointnet --frame certificate.jsonl").error


def test_predict_finds_each_objects_frame_in_a_run(cli, meshes):
    certified = cli(f"certify meshes {TWIST} --out run.sqlite --json").records
    answers = cli("predict meshes --model pointnet --frame run.sqlite --json").records
    assert [(a["frame"], a["label"]) for a in answers] == [(c["frame"], c["label"]) for c in certified]
    assert cli(f"predict meshes {TWIST}").out.splitlines()[4].split()[:3] == ["chair/chair.off", "chair", "chair"]


def test_a_users_own_network_and_deformation(cli, meshes):
    Path("mine_for_cli.py").write_text(
        "import warpcert\nfrom torch import nn\n"
        "def build():\n    return nn.Sequential(nn.Conv1d(3, 2, 1), nn.AdaptiveMaxPool1d(1), nn.Flatten())\n"
        "lift = warpcert.define_deformation('lift', lambda x, y, z, t: (x, y, z + t), additive=True)\n"
    )
    torch.save({"0.weight": torch.zeros(2, 3, 1), "0.bias": torch.tensor([0.0, 1.0])}, "weights.pth")
    command = (
        "certify meshes/cone/cone.off --model mine_for_cli:build --deformation mine_for_cli:lift --sigma 0.1 --json"
    )
    [record] = cli(f"{command} --weights weights.pth --classes no,yes --out run.sqlite").records
    assert (record["class_name"], record["guarantee"], record["deformation"]) == ("yes", "input", "lift")
    assert cli("report run.sqlite --alpha 0.01 --page-only").code == 0
    torch.save({"0.weight": torch.zeros(5, 3, 1)}, "weights.pth")
    assert "0.weight has shape (5, 3, 1), not (2, 3, 1)" in cli(f"{command} --weights weights.pth").error


def test_verify_saves_clouds_that_really_change_class(cli, meshes, pointnet):
    outcome = cli(
        f"verify meshes {MODEL} --deformation rotation-x --bound -2deg:90deg --save-counterexamples found --json"
    )
    refuted = [record for record in json_lines(outcome.out) if record["status"] == "refuted"]
    assert len(refuted) == len(list(Path("found").iterdir())) > 0
    for record, path in zip(refuted, sorted(Path("found").iterdir())):
        answer = pointnet(torch.tensor(read_scan(path).vertices).float()[None]).argmax()
        assert answer == record["counterexample_class"] != record["prediction"]
    assert (
        "proved"
        in cli(f"verify meshes/chair/chair.off {MODEL} --deformation shearing --bound 0.01").out.splitlines()[3]
    )


def test_inspect_says_what_it_understood(cli, meshes):
    out = cli("inspect meshes --up y").out
    assert (
        all(text in out for text in ("a folder per class", "bottle, chair, cone, table", "y (change it"))
        and Path("inspect.png").exists()
    )


def test_accuracy_near_chance_stops_the_run_and_names_the_causes(cli, objects):
    np.savez("set.npz", data=objects.points[[1, 2, 3] * 4], label=["table", "bottle", "cone"] * 4)
    assert cli(f"certify set.npz {TWIST}").code == 0
    line = cli(f"certify set.npz {TWIST} --up y --out run.sqlite").error
    assert (
        all(cause in line for cause in ("up axis", "class order", "normalisation")) and not Path("run.sqlite").exists()
    )
    assert cli(f"certify set.npz {TWIST} --up y --allow-low-accuracy").code == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sigma 0", "σ must be positive"),
        ("--sigma abc", "not a finite number"),
        ("--alpha 2", "α must be between 0 and 1"),
        ("--samples 3", "at least 11 are needed"),
        ("--deformation rotation-w", "did you mean 'rotation-"),
        ("--model missing.pth", "missing.pth: no such file"),
        ("--model meshes/cone/cone.off", "not a PyTorch or safetensors checkpoint"),
        ("--model nowhere:build", "cannot import nowhere:build"),
        ("--model dgcnn --points 4", "needs at least 11 points"),
        ("--points 0", "points must be between"),
        ("--points 1000000", "points must be between"),
        ("--limit 0", "limit must be between"),
        ("--up w", "unknown up axis"),
        ("--device tpu", "cannot use device"),
        ("--precision half", "unknown precision"),
        ("--shard 5/4", "a shard is I/N"),
        ("--classes a,b", "no class named"),
        ("--k 5", "no setting k"),
        ("--out meshes/cone/cone.off", "cannot use meshes/cone/cone.off as a run"),
        ("absent.ply", "absent.ply: no such file"),
    ],
)
def test_bad_input_gets_one_line(cli, meshes, options, message):
    assert message in cli(f"certify meshes {TWIST} {options}").error
