"""What is printed must mean what was proved."""

import math
import re
import shutil

import numpy as np
import pytest
import torch

import warpcert as wc
from tests.helpers import ROOT, Rule

MODEL = "--model pointnet --points 32"


@pytest.mark.parametrize(
    ("deformation", "radius", "words"),
    [
        ("shearing", "0.15", "any shearing of up to 0.15 (ℓ2 norm)"),
        ("rotation-xyz", "5deg", "any rotation-xyz of up to 5° (about any axis)"),
        ("rotation-xz --protocol paper", "5deg", "of up to 5° (ℓ1 norm)"),
        ("translation", "0.02", "any translation of up to 0.02 object radii (ℓ2 norm)"),
        ("twisting+tapering", "5deg+0.05", "twisting of up to 5° per unit of height and tapering of up to 0.05"),
    ],
)
def test_the_sentence_for_a_radius_has_its_size_unit_and_norm(cli, meshes, deformation, radius, words):
    assert words in cli(f"certify meshes {MODEL} --deformation {deformation} --radius {radius}").out


def test_a_length_is_also_given_in_the_scans_own_units(cli, meshes):
    command = f"certify meshes {MODEL} --deformation translation --radius 0.02"
    scales = [record["frame"]["scale"] for record in cli(f"{command} --json").records]
    out = cli(command).out
    ends = re.search(r"own units, a translation of 0.02 is ([\d.]+) to ([\d.]+)\.", out).groups()
    assert list(map(float, ends)) == pytest.approx([0.02 * min(scales), 0.02 * max(scales)], rel=0.01)
    assert "certified at 0.02 object radii" in out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("certify --deformation translation --sigma 10deg", "is an angle"),
        ("certify --deformation translation --radius 10deg", "is an angle"),
        ("certify --deformation shearing --sigma 0.1 --at 0.1pi", "is an angle"),
        ("certify --deformation twisting+tapering --radius 0.2+20deg", "is an angle"),
        ("verify --deformation shearing --bound 1deg", "is an angle"),
        ("certify --deformation rotation-xyz --radius 10", "573°"),
        ("certify --deformation rotation-x --radius 10", "10deg"),
        ("certify --deformation twisting+rotation-z --radius 0.1+10", "10deg"),
        ("certify --deformation rotation-z --protocol paper --sigma 45", "45deg"),
        ("verify --deformation rotation-x --bound 15", "15deg"),
    ],
)
def test_a_number_in_the_wrong_unit_is_refused(cli, meshes, command, message):
    assert message in cli(f"{command} meshes {MODEL}").error


@pytest.mark.parametrize("name", ["rotation-xyz", "rotation-xz", "rotation-x", "twisting"])
def test_covers_takes_one_size_in_degrees(name):
    smoothed = wc.SmoothedClassifier(Rule(lambda clouds: clouds[:, 0, 0] > 9), wc.smoothing_for(name, 0.1))
    certificate = smoothed.certify(torch.eye(3))
    degrees = math.degrees(certificate.radius)
    assert certificate.covers(f"{degrees - 0.01}deg") and certificate.covers([f"-{degrees - 0.01}deg"])
    assert not certificate.covers(f"{degrees + 0.01}deg")


def test_every_share_is_the_number_that_a_user_types():
    for right in (93, 57, 58, 29):
        data = wc.load_dataset((np.tile(np.eye(3), (100, 1, 1)), [0] * right + [1] * (100 - right)))
        model = Rule(lambda clouds: clouds[:, 0, 0] > 9)
        sweep = wc.sweep(model, data, "shearing", [0.1], samples=12, selection_samples=1, allow_low_accuracy=True)
        assert sweep.envelope(0)[0] == float(f"0.{right}")


def test_a_record_has_the_version_that_wrote_it(cli, meshes):
    old = wc.load_results(shutil.copy(ROOT / "tests" / "data" / "format-1.run", "."))
    new = cli(f"certify meshes {MODEL} --deformation twisting --sigma 0.5 --samples 20 --json").records
    assert {record["warpcert_version"] for record in old.records()} == {"0.1.0"} != {wc.__version__}
    assert {record["warpcert_version"] for record in new} == {wc.__version__}


def test_what_was_assumed_about_an_input_is_said(cli, meshes, objects):
    command = f"certify meshes/cone/cone.off {MODEL} --deformation twisting --sigma 0.5 --samples 20"
    assert "The z axis was taken as up" in cli(command).err and "taken as up" not in cli(f"{command} --up z").err
    np.savez("set.npz", data=objects.points[[0, 1] * 4], label=[40, 1] * 4)
    assert "count from 1" in cli(f"certify set.npz {MODEL} --deformation twisting").error
    np.savez("set.npz", data=objects.points[[0, 1] * 4], label=[9, 34] * 4)
    assert "count from 1" in cli("certify set.npz --model pointnet --points 64 --deformation twisting").error


def test_columns_reach_the_reader_from_the_command_line_a_study_and_python(cli, objects, pointnet, tmp_path):
    points = objects.points[0].numpy()
    np.savetxt("clean.xyz", points)
    np.savetxt("odd.csv", np.column_stack([np.arange(64) * 2, points[:, [1, 0, 2]]]), delimiter=",", header="nr,b,a,c")
    options = f"{MODEL} --deformation twisting --sigma 0.5 --samples 50 --json"
    assert "--columns" in cli(f"certify odd.csv {options}").error
    [expected] = cli(f"certify clean.xyz {options}").records
    (tmp_path / "study.toml").write_text(
        'samples = 50\n[[models]]\nname = "m"\nmodel = "pointnet"\npoints = 32\n[[datasets]]\nname = "d"\n'
        'path = "odd.csv"\ncolumns = [3, 2, 4]\n[[certify]]\ndeformations = ["twisting"]\nsigmas = [0.5]'
    )
    model = wc.load_model("pointnet", points=32)
    for records in (
        cli(f"certify odd.csv {options} --columns a,b,c").records,
        wc.run_study("study.toml").records(),
        wc.sweep(model, "odd.csv", "twisting", [0.5], samples=50, columns="3,2,4").records(),
    ):
        assert [(record["votes"], record["frame"]) for record in records] == [(expected["votes"], expected["frame"])]
