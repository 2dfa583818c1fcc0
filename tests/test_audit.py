"""Three kinds of tampering: a plain edit; one with its digests made anew; and one whose votes are forged too."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import warpcert as wc
from tests import released
from tests.helpers import ROOT
from warpcert.cli import main
from warpcert.data.shapes import everyday_objects
from warpcert.runs import store
from warpcert.runs.seals import seal

STUDY = """
samples = 100
selection_samples = 10
[[models]]
name = "net"
model = "pointnet"
points = 24
[[datasets]]
name = "things"
path = "things.npz"
[[certify]]
deformations = ["tapering"]
sigmas = [0.1, 0.3]
[[certify]]
deformations = ["rotation-x"]
radius = "2deg"
[[certify]]
deformations = ["rotation-xyz+jitter"]
sigmas = ["0.02+0.01"]
whole_scan = true
deleted = 1
[[verify]]
deformations = ["rotation-x"]
bounds = ["1deg", "90deg"]
[[verify]]
jitter = 0.2
"""
MODEL = "--model pointnet"


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    folder, objects = tmp_path_factory.mktemp("audit"), everyday_objects(256).subset([0, 1])
    np.savez(folder / "things.npz", data=objects.points, label=objects.classes[:2])
    (folder / "study.toml").write_text(STUDY)
    wc.run_study(folder / "study.toml", folder / "run.sqlite")
    return folder / "run.sqlite"


@pytest.fixture(scope="module")
def attacked(honest):
    out = honest.with_name("attacks.sqlite")
    with pytest.raises(SystemExit, match="0"):
        main(f"attack {MODEL} --run {honest} --deformation rotation-x --limit 1 --samples 200 --out {out}".split())
    wc.progress.enable(False)
    return out


def edit(source, statement, forge=False):
    """A forger makes the digests anew."""
    shutil.copy(source, "run.sqlite")
    with closing(sqlite3.connect("run.sqlite")) as database, database:
        assert database.execute(statement).rowcount
        database.create_function("seal", -1, seal)
        for table, names in columns(database).items() if forge else ():
            database.execute(f"UPDATE {table} SET seal = seal({', '.join(names[:-1])})")


def columns(database):
    tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
    return {table: [row[1] for row in database.execute(f"PRAGMA table_info({table})")] for table in tables}


def each_edit(run):
    """A small change to each column of each table that has rows."""
    with closing(sqlite3.connect(run)) as database:
        for table, names in columns(database).items():
            for name in names:
                row = database.execute(f"SELECT seal, {name} FROM {table} ORDER BY {name} DESC").fetchone()
                if row:
                    changed = {str: f"{name} || ' '", bytes: f"zeroblob(length({name}))", float: f"{name} + 1e-6"}
                    value = changed.get(type(row[1]), f"coalesce({name}, 0) + 1")
                    yield table, f"UPDATE {table} SET {name} = {value} WHERE seal = '{row[0]}'"


def test_an_honest_run_passes_and_is_left_as_it_was(honest, cli):
    before = honest.read_bytes()
    [findings] = cli(f"audit {MODEL} --json", honest).records
    assert not findings["mismatches"] and not findings["unchecked"] and honest.read_bytes() == before
    assert sum("2 of 2 objects repeated" in line for line in findings["checked"]) == 6
    outcome = cli("audit", honest)
    assert outcome.code == 0 and "8 certificates" in outcome.out and "give --model" in outcome.out


def test_an_edit_to_any_stored_column_is_caught_and_never_shown(honest, attacked, cli):
    edits = [(honest, *own) for own in each_edit(honest)]
    edits += [(attacked, *own) for own in each_edit(attacked) if own[0] == "attacks"]
    with closing(sqlite3.connect(honest)) as database:
        assert len(edits) == sum(map(len, columns(database).values())) > 50
    for source, table, statement in edits:
        edit(source, statement)
        outcome = cli("audit run.sqlite")
        assert outcome.code == 4 and f"table {table}" in outcome.out, statement
        with pytest.raises(wc.WarpcertError):
            wc.load_results("run.sqlite")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        *((f"certificates SET radius = radius * 1.001 WHERE job = {job}", "radius is") for job in range(3)),
        ("certificates SET p_lower = 0.999", "p_lower is 0.999"),
        ("certificates SET p_rival = 0", "p_rival is 0"),
        ("certificates SET votes = votes + 1", "votes is"),
        ("certificates SET rival_votes = 50", "rival_votes is 50"),
        ("certificates SET samples = 99", "samples is 99"),
        ("certificates SET candidate = 0", "votes is"),
        ("certificates SET level = level - 2", "level is -2"),
        ("certificates SET evaluations = 111", "evaluations is 111"),
        ("certificates SET clean_prediction = 40", "no class"),
        ("certificates SET radius = 'far'", "no sense"),
        ("""certificates SET counts = '{"8":1000}', votes = 1000, samples = 1000""", "the run drew 100"),
        ("""certificates SET counts = '{"8":150,"1":-50}'""", "not counts"),
        ("jobs SET settings = replace(settings, '\"alpha\": 0.001', '\"alpha\": 1e-9')", "p_lower is"),
        ("jobs SET settings = replace(settings, '[0.3]', '[0.2]')", "radius is"),
        ("jobs SET settings = replace(settings, '\"input\"', '\"parameter\"')", "guarantee"),
        ("objects SET label = 3", "not those of its hash"),
        ("objects SET name = 'other'", "not those of its hash"),
        ("verdicts SET status = 'proved'", "status is proved"),
        ("verdicts SET proved_bound = 3", "proved_bound is 3"),
        ("verdicts SET counterexample = '[2.0]' WHERE job = 4", "outside the range"),
        ("verdicts SET counterexample_class = prediction", "not another class"),
        ("verdicts SET counterexample_moves = '[[1, 0, 0]]' WHERE job = 5", "farther than the jitter"),
    ],
)
def test_forged_digests_do_not_hide_what_the_evidence_contradicts(honest, change, named):
    edit(honest, f"UPDATE {change}", forge=True)
    assert any(named in line for line in wc.audit("run.sqlite").mismatches)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            "certificates SET candidate = 0, counts = json_object('0', votes, '1', samples - votes) "
            "WHERE job = 0 AND votes + rival_votes = samples",
            "but the model votes",
        ),
        ("certificates SET clean_prediction = 0", "clean_prediction is 0"),
        ("verdicts SET prediction = 0 WHERE job = 3", "prediction is 0"),
        (
            "verdicts SET status = 'proved', counterexample = 'null', proved_bound = 1.5707963267948966 WHERE job = 4",
            "a repeat ends",
        ),
        (
            "verdicts SET status = 'unknown', counterexample = 'null', proved_bound = 1.5 WHERE job = 4",
            "a repeat proves",
        ),
        ("verdicts SET counterexample = '[0.0]' WHERE job = 4", "counterexample_class is"),
    ],
)
def test_only_the_model_shows_a_forgery_that_is_of_one_piece(honest, pointnet, change, named):
    edit(honest, f"UPDATE {change}", forge=True)
    assert not wc.audit("run.sqlite").mismatches
    assert any(named in line for line in wc.audit("run.sqlite", pointnet).mismatches)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("size = size / 2", "the stored change has size"),
        ("attacked_class = prediction", "not another class"),
        ("certified_radius = 3", "inside is not set"),
        ("counts = '{}'", "do not confirm"),
        ("inside = 1", "inside the certified set"),
        ("parameters = '[0.0]'", "its parameters have size 0"),
        ("parameters = '[0.0]', part_sizes = '[0]', size = 0, certified_radius = 0", "but the model gives"),
    ],
)
def test_a_forged_attack_is_caught(attacked, pointnet, change, named):
    edit(attacked, f"UPDATE attacks SET {change}", forge=True)
    assert any(named in line for line in wc.audit("run.sqlite", pointnet).mismatches)


def test_no_command_shows_an_unearned_radius(honest, cli):
    for source, forge in ((honest, True), (ROOT / "tests" / "data" / "format-1.run", False)):
        edit(source, "UPDATE certificates SET radius = 3.0", forge)
        for command in ("report run.sqlite", "export run.sqlite --out rows.csv", "audit run.sqlite"):
            outcome = cli(command)
            assert outcome.code == 4 and "radius is 3, but the stored votes give" in outcome.err
    edit(honest, "UPDATE certificates SET radius = 3.0")
    resumed = cli("study --out run.sqlite", honest.with_name("study.toml"))
    assert (resumed.code, resumed.out) == (4, "") and [path.name for path in Path().iterdir()] == ["run.sqlite"]


def test_a_deleted_result_is_named(honest):
    edit(honest, "DELETE FROM certificates WHERE object = 1 AND level = 1")
    assert "object 1: it has 1 results, not 2" in wc.audit("run.sqlite").mismatches[0]
    edit(honest, "DELETE FROM certificates WHERE object = 1")
    assert "1 of 2 objects are missing" in wc.audit("run.sqlite").unchecked[0]


@pytest.mark.parametrize("name", ["", *(f"-{name}" for name in released.JOBS)])
def test_runs_of_format_1_pass(name, monkeypatch):
    monkeypatch.setattr(wc, "sweep", lambda model, *arguments, **options: model)
    findings = wc.audit(ROOT / "tests" / "data" / f"format-1{name}.run", released.run(None) if name else None)
    assert not findings.mismatches and "format 1" in findings.unchecked[0]
    assert ("objects repeated" if name else "against their hash") in findings.checked[-1]


def test_the_sample_is_seeded_and_another_model_is_refused(honest, cli):
    edit(honest, "UPDATE certificates SET clean_prediction = 0 WHERE object = 1 AND job = 0", forge=True)
    codes = [cli(f"audit run.sqlite {MODEL} --sample 1 --seed {seed}").code for seed in (0, 3, 0)]
    assert codes[0] == codes[2] and set(codes) == {0, 4}
    assert "other weights" in cli("audit run.sqlite --model robust-twisting").error


def test_scans_too_large_to_keep_are_asked_for_and_checked(cli, monkeypatch, objects):
    monkeypatch.setattr(store, "KEPT_SCANS", 100)
    np.save("a.npy", objects.points[0]), np.save("b.npy", objects.points[1])
    cli(f"certify a.npy {MODEL} --points 16 --whole-scan --deformation twisting --sigma 0.3 --samples 50 --out run.db")
    assert "give them as INPUT" in cli(f"audit run.db {MODEL}").error
    assert "not the scans" in cli(f"audit run.db b.npy {MODEL}").error
    assert "1 of 1 objects repeated" in cli(f"audit run.db a.npy {MODEL}").out


def test_a_deformation_of_ones_own_must_be_given_to_be_repeated(pointnet, objects):
    stretch = wc.define_deformation("stretch", lambda x, y, z, s: (x, y, z * (1 + s)))
    wc.sweep(pointnet, objects, stretch, [0.1], samples=50, out="own.sqlite")
    assert not wc.audit("own.sqlite", pointnet, deformation=stretch).mismatches
    with pytest.raises(wc.WarpcertError, match="say where stretch is defined"):
        wc.audit("own.sqlite", pointnet)
    edit("own.sqlite", f"UPDATE jobs SET settings = replace(settings, '{json.dumps('parameter')}', '\"input\"')", True)
    assert "guarantee" in wc.audit("run.sqlite", deformation=stretch).mismatches[0]
