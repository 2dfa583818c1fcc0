"""The manual's examples, and the jobs in examples/, on a small stand-in for ModelNet40."""

import csv
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import trimesh

import warpcert as wc
from tests.helpers import ROOT, write_h5
from warpcert.checkpoints import BUNDLED
from warpcert.data.classes import MODELNET40
from warpcert.data.shapes import everyday_meshes, everyday_objects
from warpcert.deformations import DEFORMATIONS
from warpcert.study import schema
from warpcert.study.definition import load_study

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = ROOT / "examples"


def blocks(page):
    return re.findall(r"^```(sh|toml|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_modelnet(folder, test_objects):
    objects = everyday_objects(256)
    labels = [MODELNET40.index(name) for name in objects.classes]
    write_h5(f"{folder}/train.h5", data=objects.points.repeat(10, 1, 1), label=labels * 10)
    write_h5(f"{folder}/test.h5", data=objects.points[:test_objects], label=labels[:test_objects])
    Path(folder, "shape_names.txt").write_text("\n".join(MODELNET40))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_each_example_in_the_manual_runs(page, cli):
    write_modelnet("modelnet40", 4)
    scan = trimesh.PointCloud(trimesh.sample.sample_surface(everyday_meshes()["chair"], 2000, seed=0)[0])
    scan.export("chair.ply")
    everyday_meshes()["chair"].export("chair.off")
    scan.apply_translation((0.01, 0, 0)).export("chair-moved.ply")
    variables = {}
    for language, text in blocks(page):
        if language == "python":
            exec(text, variables)
        elif language == "toml":
            Path("study.toml").write_text(text)
        else:
            for line in text.splitlines():
                outcome = cli(line.partition("#")[0].removeprefix("warpcert "))
                assert outcome.code == 0, f"{line}\n{outcome.err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert linked.exists() and (
            not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
        )


def missing_from(page, names):
    return set(names) - set(re.findall(r"[\w-]+", (ROOT / "docs" / page).read_text()))


def test_the_manual_has_every_public_name_and_study_key():
    tables = [schema.Study, schema.ModelTable, schema.DatasetTable, schema.CertifyBlock, schema.VerifyBlock]
    assert not missing_from("studies.md", [key for table in tables for key in table.model_fields])
    assert not missing_from("reference.md", wc.__all__)
    assert missing_from("deformations.md", DEFORMATIONS) <= {"rotation-y"}  # It shares the row of rotation-x.


def test_the_manual_has_every_json_field(cli):
    everyday_meshes()["chair"].export("chair.off")
    commands = [
        "certify --deformation translation --sigma 0.1 --samples 20",
        "certify --deformation rotation-z+jitter --radius 1deg+0.0001 --whole-scan",
        "predict --deformation twisting --sigma 0.1",
        "verify --deformation rotation-z --bound 0.001",
    ]
    for command in commands:
        [record] = cli(f"{command} chair.off --model pointnet --points 32 --json").records
        assert not missing_from("reference.md", record)


def test_a_network_of_ones_own_is_trained_certified_and_deployed(cli):
    shutil.copytree(EXAMPLES / "own_network", ".", dirs_exist_ok=True)
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.run(["sh", "job.sh"], env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = list(csv.DictReader(Path("safe.csv").read_text().splitlines()))
    assert len(rows) == 24 and printed.splitlines()[-1].startswith("brace (")
    too_far = "certify scans --up y --model network:build --weights robust.safetensors --radius 30deg+1mm"
    assert cli(f"{too_far} --deformation rotation-xyz+jitter --sigma 0.3+90mm --min-accuracy 0.9").code == 1


@pytest.mark.parametrize(("study", "deformation"), [("compare/study.toml", "shearing"), ("laptop.toml", "tapering")])
def test_a_study_gives_a_latex_table_and_pdf_figures(cli, study, deformation):
    write_modelnet("modelnet40", 1)
    shutil.copy(EXAMPLES / study, "study.toml")
    assert cli("study study.toml").code == cli("report study.sqlite").code == 0
    assert Path("report-figures/acr.tex").read_text().count("\nPointNet++ & ") == 1
    assert Path(f"report-figures/envelopes-modelnet40-{deformation}.pdf").read_bytes().startswith(b"%PDF")


def test_the_papers_study_has_its_1200_runs():
    for folder in ("modelnet40", "scanobjectnn"):
        write_modelnet(folder, 1)
    Path("checkpoints").mkdir()
    for model in tomllib.loads((EXAMPLES / "paper.toml").read_text())["models"]:
        for checkpoint in model["checkpoints"]:
            shutil.copy(BUNDLED["pointnet"], checkpoint["model"])
    jobs = load_study(shutil.copy(EXAMPLES / "paper.toml", "."))
    assert sum(len(job.task.levels) for job in jobs if job.data.size == 1024) == 1200
    assert {job.data.size for job in jobs} == {16, 32, 64, 128, 256, 512, 1024}
