"""No command loses a file, and every way of ending has its own exit code and no traceback."""

import os
import resource
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import warpcert as wc
from tests.helpers import ROOT, Rule

TWIST = "--model pointnet --points 16 --deformation twisting --sigma 0.5 --samples 20"
TRAIN = "train set.npz --points 16 --epochs 1"


@pytest.fixture
def files(objects, pointnet):
    np.savez("set.npz", data=objects.points[[0, 1, 2, 3] * 4], label=objects.classes * 4)
    np.savetxt("cloud.csv", objects.points[0], delimiter=",", header="x,y,z", comments="")
    wc.save_model(torch.nn.Linear(2, 2), "other.safetensors")
    shutil.copy(ROOT / "tests" / "data" / "format-1.run", "run.sqlite")
    Path("mine").mkdir()
    for name in ("notes.jsonl", "page.html", "photo.png", "mine/acr.tex", "mine/demo.png", "mine/0-cloud.csv.ply"):
        Path(name).write_text("the only copy")
    Path("one").write_text("1")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        f"{TRAIN} --out set.npz",
        f"{TRAIN} --out page.html",
        f"{TRAIN} --out other.safetensors",
        "report run.sqlite --out other.safetensors",
        "report run.sqlite --out page.html",
        "report run.sqlite --out run.sqlite",
        "report run.sqlite --figures mine",
        "export run.sqlite --out cloud.csv",
        "export run.sqlite --out notes.jsonl",
        "export run.sqlite --out run.sqlite --format csv",
        "inspect cloud.csv --out photo.png",
        "demo --out mine",
        f"certify cloud.csv {TWIST} --out one",
        "verify cloud.csv --model pointnet --deformation rotation-x --bound 90deg --save-counterexamples mine",
        "attack cloud.csv --model pointnet --deformation rotation-x --save mine",
        "attack cloud.csv --model pointnet --deformation rotation-x --out one",
    ],
)
def test_no_command_replaces_a_file_that_is_not_its_own(cli, files, command):
    before = contents()
    assert cli(command).error and contents() == before


@pytest.mark.parametrize(
    "command",
    [
        f"{TRAIN} --out model.safetensors",
        "report run.sqlite",
        "export run.sqlite --out rows.csv",
        "export run.sqlite --out rows.jsonl",
        "export run.sqlite --out theirs --format 3deformrs",
        "inspect cloud.csv --out picture.pdf",
        "verify cloud.csv --model pointnet --deformation rotation-x --bound 90deg --save-counterexamples found",
        "attack cloud.csv --model pointnet --deformation rotation-x --save found",
    ],
)
def test_each_command_replaces_its_own_earlier_output(cli, files, command):
    assert cli(command).code == cli(command).code == 0


def test_an_earlier_output_is_not_replaced_while_it_is_an_input(cli, files):
    cli(f"{TRAIN} --out model.safetensors")
    cli("export run.sqlite --out theirs --format 3deformrs")
    Path("link.safetensors").symlink_to("model.safetensors")
    before = contents()
    assert "is an input" in cli(f"{TRAIN} --model model.safetensors --out link.safetensors").error
    assert "is an input" in cli("export theirs --out theirs --format 3deformrs").error
    assert contents() == before


def command_line(command, **options):
    return subprocess.run([sys.executable, "-m", "warpcert", *command.split()], capture_output=True, **options)


@pytest.mark.parametrize(
    ("command", "name"), [(f"{TRAIN} --out model.bin", "model.bin"), ("report run.sqlite", ".svg")]
)
def test_a_full_disk_is_one_line_that_names_the_users_file_and_leaves_the_old_one(cli, files, command, name):
    cli(command)
    before = contents()
    result = command_line(
        command, text=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    )
    last = result.stderr.splitlines()[-1]
    assert result.returncode == 2 and "Traceback" not in result.stderr and contents() == before
    assert last.startswith("error: cannot write") and name in last and ".warpcert-" not in last


@pytest.mark.parametrize("lost", [1, 1000, 4096, 9000])
def test_a_run_that_is_cut_short_is_called_damaged(cli, files, lost):
    cli(f"certify set.npz {TWIST} --allow-low-accuracy --out new.sqlite")
    for name in ("run.sqlite", "new.sqlite"):
        Path(name).write_bytes(Path(name).read_bytes()[:-lost])
        for command in (f"report {name}", f"export {name} --out rows.csv"):
            assert name in cli(command).error


def test_a_run_is_opened_by_its_plain_path(cli, files, monkeypatch):
    """As a URI, a UNC path has a host, which SQLite refuses."""
    connect, opened = sqlite3.connect, []
    monkeypatch.setattr(sqlite3, "connect", lambda path, **options: opened.append(options) or connect(path, **options))
    assert cli(f"certify cloud.csv {TWIST} --out a?b#c%20.sqlite").code == 0 and Path("a?b#c%20.sqlite").exists()
    assert opened and not any(options.get("uri") for options in opened)


def test_output_under_a_windows_code_page_and_no_home(files):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"PYTHONIOENCODING": "cp1252", "HOME": os.devnull}
    result = command_line(f"certify cloud.csv cloud.csv {TWIST}", env=environment)
    assert result.returncode == 0 and "σ" in result.stdout.decode()


def test_a_closed_pipe_is_not_low_accuracy(files):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "warpcert", *f"certify cloud.csv {TWIST} --json".split()]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert result.returncode == 141 and "rror" not in result.stderr


@pytest.mark.parametrize("fault", [ZeroDivisionError("oops"), SystemExit(1), EOFError()])
def test_a_crash_is_not_low_accuracy(cli, files, monkeypatch, fault):
    def crash(*arguments, **options):
        raise fault

    monkeypatch.setattr(torch, "stack", crash)
    outcome = cli(f"certify cloud.csv {TWIST}")
    assert outcome.code in (2, 3) and "Traceback" not in outcome.err and "error: " in outcome.err


def test_numpys_numbers_serve_as_settings(pointnet, objects):
    options = {"samples": np.int32(50), "selection_samples": np.int64(9), "seed": np.int64(1), "alpha": np.float32(0.5)}
    ours, plain = (
        list(wc.sweep(pointnet, objects, "twisting", np.array([0.5]), **given, out=out).records())
        for given, out in ((options, "run.sqlite"), ({name: value.item() for name, value in options.items()}, None))
    )
    assert ours == plain
    data = wc.load_dataset((objects.points[[0, 1] * 8], [0, 1] * 8), seed=np.int64(1))
    wc.train("pointnet", data, points=np.int64(16), recipe=wc.Recipe(np.int64(1), seed=np.int64(1)), out="model.bin")
    assert wc.load_model("model.bin").card.training["seed"] == 1


def test_predict_all_takes_clouds_of_mixed_sizes():
    smoothed = wc.SmoothedClassifier(Rule(lambda clouds: clouds[:, 0, 0] > 0), wc.smoothing_for("shearing", 0.01))
    clouds = [sign * torch.ones(size, 3) for sign, size in [(1, 4), (-1, 9), (-1, 9), (1, 4)]]
    assert list(smoothed.predict_all(clouds)) == [1, 0, 0, 1]
